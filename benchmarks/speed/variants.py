"""Runs the `asyncrl` command with one change to the learner for which there is no setting.

python -m benchmarks.speed.variants NAME train ...
"""

import math
import sys

from asyncrl.cli import app, launch


def no_packing() -> None:
    """Gives each sequence its own row, so a group's prompt is computed once for each reply."""
    from asyncrl.training import packing, trainer

    replace(trainer, "choose_packing", lambda model: packing.pack_rows)


def no_skipping() -> None:
    """Trains on groups whose advantages are all zero too."""
    from asyncrl.algorithms import update

    replace(update, "has_advantages", lambda sequences: True)


def full_lag() -> None:
    """Makes a step wait until the whole window has been sampled, so its groups are `max_lag` steps old."""
    from asyncrl.learner.scheduler import LeaseScheduler

    has_batch = LeaseScheduler.has_batch

    def has_full_window(self: LeaseScheduler, has_more_data: bool) -> bool:
        is_sampling = self.free_slots or self.open_for_training
        return has_batch(self, has_more_data) and not is_sampling

    replace(LeaseScheduler, "has_batch", has_full_window)


def full_lag_with_ess_rate() -> None:
    """Does what `full_lag` does, and multiplies each update's learning rate by the square root of `sequence_ess`."""
    from asyncrl.algorithms import update
    from asyncrl.training.trainer import Trainer

    full_lag()
    masked_forward_backward = update.masked_forward_backward
    optim_step = Trainer.optim_step
    pending_ess = []

    def record_ess(trainer, data_D, *arguments):
        backward, masked_tokens = masked_forward_backward(trainer, data_D, *arguments)
        pending_ess.append(update.sequence_ess(data_D, backward.logprobs_D))
        return backward, masked_tokens

    def scaled_step(self: Trainer, settings, learning_rate: float) -> float:
        return optim_step(self, settings, learning_rate * math.sqrt(pending_ess.pop()))

    replace(update, "masked_forward_backward", record_ess)
    replace(Trainer, "optim_step", scaled_step)


VARIANTS = {variant.__name__: variant for variant in (no_packing, no_skipping, full_lag, full_lag_with_ess_rate)}


def replace(owner: object, name: str, value: object) -> None:
    """Replaces an attribute that must exist. After a rename, a plain assignment would measure the unchanged code."""
    getattr(owner, name)
    setattr(owner, name, value)


def main() -> None:
    name = sys.argv.pop(1)
    replace(launch, "COMMAND", (sys.executable, "-m", "benchmarks.speed.variants", name))
    if sys.argv[1] == "learner":
        VARIANTS[name]()
    app.main()


if __name__ == "__main__":
    main()
