"""The `asyncrl` command with one thing changed for which there is no setting.

python -m benchmarks.speed.variants NAME train ...
"""

import sys

from asyncrl.cli import app as cli
from asyncrl.cli import launch


def no_packing() -> None:
    from asyncrl.training import packing, trainer

    trainer.choose_packing = lambda network: packing.pack_rows


def no_skipping() -> None:
    from asyncrl.algorithms import update

    update.is_live = lambda advantages_G: True


def full_lag() -> None:
    """A step waits until the whole window has been sampled, so its groups are `max_lag` steps old."""
    from asyncrl.learner.scheduler import LeaseScheduler

    has_batch = LeaseScheduler.has_batch
    LeaseScheduler.has_batch = lambda self, more: has_batch(self, more) and not (self.room or self._open_for_training)


if __name__ == "__main__":
    name = sys.argv.pop(1)
    launch.COMMAND = sys.executable, "-m", "benchmarks.speed.variants", name
    if sys.argv[1] == "learner":
        {each.__name__: each for each in (no_packing, no_skipping, full_lag)}[name]()
    cli.main()
