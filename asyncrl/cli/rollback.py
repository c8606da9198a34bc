"""`asyncrl rollback`: take a run back to an earlier checkpoint."""

import shutil
from pathlib import Path

from asyncrl.monitoring.terminal import say
from asyncrl.runtime.errors import UserError, first_line
from asyncrl.store.best import Best, eval_score
from asyncrl.store.checkpoints import Checkpoints, StepFiles
from asyncrl.store.disk_space import is_disk_full
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.metrics import MetricsFile, write_changes
from asyncrl.weights.adapter import adapter_of_checkpoint, read_peft_folder, write_peft_folder


def list_checkpoints(run: Path) -> None:
    folder = RunFolder.existing(run)
    steps = Checkpoints(folder.checkpoints).steps()
    with Ledger.open(folder.ledger) as ledger:
        evaluations = ledger.evaluations()
        for step in steps:
            line = next(ledger.step_metrics(step - 1), {}) | (evaluations.get(step) or {})
            names = ("reward", "eval_reward") if "reward" in line else ("loss", "eval_loss", "eval_accuracy")
            figures = (f"  {name} {line[name]:.3f}" for name in names if line.get(name) is not None)
            say(f"step {step}{''.join(figures)}")
    say("Name one of these steps to go back to it." if steps else "This run has no checkpoint yet.")


def roll_back(run: Path, step: int) -> None:
    """Cut short anywhere, it leaves the run either as it was or rolled back."""
    folder = RunFolder.existing(run)
    checkpoints = Checkpoints(folder.checkpoints)
    with folder.claim("Stop it first. Its workers may stay."), Ledger.open(folder.ledger) as ledger:
        last = ledger.last_recorded_step()
        if step > last or (state := checkpoints.read(step)) is None:
            others = ", ".join(str(each) for each in checkpoints.steps() if each != step and each <= last)
            raise UserError(f"There is no sound checkpoint of step {step}. {f'Choose from: {others}.' * bool(others)}")
        if step == last and read_peft_folder(folder.adapter) == adapter_of_checkpoint(state):
            return say(f"The run is at step {step} already.")
        try:
            aside = _set_aside(folder, step, last)
            ledger.roll_back(step)
            MetricsFile(folder.metrics, ledger).rebuild()
            write_changes(folder.changes, ledger)
            write_peft_folder(folder.adapter, adapter_of_checkpoint(state))
            best = _restore_best(folder, ledger)
        except Exception as error:
            if is_disk_full(error):
                raise UserError(f"The disk of {run} is full. Make room, and run this command again.") from None
            raise
    say(f"Rolled back from step {last} to step {step}. The metrics and the adapter that it had are in {aside}.")
    if best is not None:
        say(f"So is its best adapter. best/ now has step {best}, the best of those that still have a checkpoint.")
    say("Start the run again, with any settings changed. The later steps are taken anew.")


def _set_aside(folder: RunFolder, step: int, last: int) -> Path:
    (aside := folder.place_aside(f"step-{last}")).mkdir()
    try:
        if folder.metrics.exists():
            shutil.copy(folder.metrics, aside)
        if folder.adapter.exists():
            shutil.copytree(folder.adapter, aside / folder.adapter.name)
    except OSError as error:
        shutil.rmtree(aside)
        raise UserError(
            f"Cannot write in {aside}: {first_line(error)}. Make room, and run this command again."
        ) from None
    if (record := Best(folder).record()) and record["step"] > step:
        folder.best.rename(aside / folder.best.name)
    for files in (Checkpoints(folder.checkpoints), StepFiles(folder.evaluating)):
        for later in (each for each in files.steps() if each > step):
            files.remove(later)
    return aside


def _restore_best(folder: RunFolder, ledger: Ledger) -> int | None:
    """If it was set aside: or else the next evaluation would win, however poor."""
    best, checkpoints = Best(folder), Checkpoints(folder.checkpoints)
    scored = {step: each for step, each in ledger.evaluations().items() if each and eval_score(each) is not None}
    if best.record() is None:
        for step, metrics in scored.items():
            if metrics["eval_test"] == scored[max(scored)]["eval_test"] and (state := checkpoints.read(step)):
                peft_config = (folder.adapter / "adapter_config.json").read_text()
                best.offer(step, metrics, adapter_of_checkpoint(state), peft_config)
        return (best.record() or {}).get("step")
    return None
