"""Takes a stopped run back to an earlier checkpoint, for `asyncrl rollback`."""

from pathlib import Path

from asyncrl.monitoring.terminal import say
from asyncrl.runtime.errors import UserError, first_line
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.disk_space import is_disk_full
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.rollback import roll_back_to

_RL_METRICS = ("reward", "eval_reward")
_STAGE_METRICS = ("loss", "eval_loss", "eval_accuracy")


def list_checkpoints(run: Path) -> None:
    """Prints each sound checkpoint's step, with the metrics that help to choose one."""
    folder = RunFolder.existing(run)
    checkpoints = Checkpoints(folder.checkpoints)
    steps = [step for step in checkpoints.steps() if checkpoints.read(step)]
    with Ledger.open(folder.ledger) as ledger:
        evaluations = ledger.evaluations()
        for step in steps:
            metrics = next(ledger.step_metrics(after=step - 1), {}) | (evaluations.get(step) or {})
            names = _RL_METRICS if "reward" in metrics else _STAGE_METRICS
            figures = [f"{name} {metrics[name]:.3f}" for name in names if metrics.get(name) is not None]
            say("  ".join([f"step {step}", *figures]))
    say("Name one of these steps to go back to it." if steps else f"{folder.checkpoints} has no sound checkpoint.")


def roll_back(run: Path, step: int) -> None:
    """Takes the run back to the checkpoint of `step`.

    Wherever it is interrupted, it leaves the run either as it was or rolled back.
    """
    folder = RunFolder.existing(run)
    with folder.claim("Stop it first. Its workers may stay."), Ledger.open(folder.ledger) as ledger:
        try:
            result = roll_back_to(step, folder, ledger)
        except Exception as error:
            if is_disk_full(error):
                raise UserError(f"The disk of {run} is full. Make room, and run this command again.") from None
            if isinstance(error, OSError):
                raise UserError(
                    f"Cannot write in {run}: {first_line(error)}. Make room, and run this command again."
                ) from None
            raise
    if result is None:
        say(f"The run is at step {step} already.")
        return
    from_step, aside, best_step = result
    say(f"Rolled back from step {from_step} to step {step}. The metrics and the adapter that it had are in {aside}.")
    if best_step is not None:
        say(f"So is its best adapter. best/ now has step {best_step}, the best of those that still have a checkpoint.")
    say("Start the run again, with any settings changed. The later steps are taken anew.")
