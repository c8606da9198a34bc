"""Fills the disk at each write of a run, one point at a time, and checks that the run ends whole once there is room.

    python -m benchmarks.full_disk_points [--sample HOW_MANY] [--seed SEED] [POINT ...]

The run is that of `crash_points`, with checkpoints, evaluations and a live change. Its threads do not always write in
the same order, so a point is a count of calls. By default every count is tried.
"""

import argparse
import asyncio
import io
import logging
import random
import shutil
import time
from collections import Counter
from contextlib import redirect_stdout, suppress

from asyncrl.learner import sampler
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import first_of
from asyncrl.session import disk_full
from benchmarks.crash_points import CHANGED_RATE, assert_whole, settings_of, write_project
from benchmarks.harness.filling_disk import NEVER, FillingDisk, preload
from benchmarks.harness.mixed_run import set_learning_rate
from benchmarks.harness.runs import Project, new_project, until

FULL_SECONDS = 0.1
MAX_RUN_SECONDS = 120


async def make_room_soon(disk: FillingDisk) -> None:
    await until(lambda: disk.is_full, None)
    await asyncio.sleep(FULL_SECONDS)
    disk.make_room()


async def change_after_a_step(project: Project) -> None:
    """Repeats the command until the learner confirms it, as an operator would. It then waits to be cancelled."""
    await until(project.last_step, None)
    while not (project.folder / "changed").exists():
        with suppress(UserError):
            await set_learning_rate(project, CHANGED_RATE)
            (project.folder / "changed").touch()
        await asyncio.sleep(0.02)
    await asyncio.Future()


async def train(project: Project) -> list[dict]:
    async with asyncio.timeout(MAX_RUN_SECONDS):
        return await first_of(project.train(*settings_of(project)), change_after_a_step(project))


async def train_until_whole(project: Project, limit: int) -> tuple[str, int]:
    """Returns how the run met the full disk, and how many calls it made."""
    shutil.rmtree(project.run, ignore_errors=True)
    (project.folder / "changed").unlink(missing_ok=True)
    disk = FillingDisk(project.run, limit)
    room = asyncio.create_task(make_room_soon(disk))
    try:
        lines = await train(project)
        outcome = "went on" if disk.calls > limit else "ended first"
    except UserError as error:
        assert "space" in str(error) or "full" in str(error), error
        assert not (project.run / "ledger.sqlite").exists(), f"A run that had begun did not wait: {error}"
        await room
        lines = await train(project)
        outcome = "refused to start"
    finally:
        room.cancel()
        disk.make_room()
    calls = disk.calls
    assert_whole(project, lines, is_change_confirmed=True)
    return outcome, calls


def main(points: list[int], sample: int, seed: int) -> None:
    preload()
    logging.disable(logging.ERROR)
    # The run's own waits would take most of the time.
    disk_full._FIRST_PAUSE_SECONDS = FULL_SECONDS / 4
    disk_full._POLL_SECONDS = FULL_SECONDS / 4
    sampler._GRACE_SECONDS = FULL_SECONDS
    began = time.monotonic()
    project = new_project("full-disk-points", num_hidden_layers=1)
    write_project(project)

    def attempt(limit: int) -> tuple[str, int]:
        with redirect_stdout(io.StringIO()):
            return asyncio.run(train_until_whole(project, limit))

    _, calls = attempt(NEVER)
    chosen = points + random.Random(seed).sample(range(calls), sample)
    outcomes = Counter[str]()
    for limit in chosen or range(calls):
        try:
            outcome, _ = attempt(limit)
        except Exception as error:
            outcome = "failed"
            print(f"After call {limit}: {error!r}", flush=True)
        outcomes[outcome] += 1
    assert not outcomes["failed"], outcomes
    seconds = time.monotonic() - began
    print(f"A run makes {calls} calls. Each try ended intact: {dict(outcomes)}. It took {seconds:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("points", nargs="*", type=int)
    parser.add_argument("--sample", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
