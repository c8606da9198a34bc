"""Crashes a run after each of its writes, one point at a time, and resumes it from what each crash leaves.

    python -m benchmarks.crash_points [HOW_MANY] [SEED]

A short run with checkpoints, evaluations and a live change is recorded once. Each point leaves up to three folders: one
after a kill, and two after a loss of power. Without a number, every distinct folder is resumed.
"""

import asyncio
import io
import logging
import random
import shutil
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch

from asyncrl.learner import sampler
from asyncrl.store.ledger import Ledger
from benchmarks.harness.audit import replay
from benchmarks.harness.crash_images import CRASHES, Disk, read_image, record, write_image
from benchmarks.harness.runs import ASYNCRL, Project, new_project, until

PROBLEMS = 8
SETTINGS = ["steps=", "epochs=1", "dtype=float32", "max_lag=1", "learner.checkpoint_every=2", "learner.metrics_port=0"]
CHANGED_RATE = 0.02
CHANGE = f"optimizer.learning_rate={CHANGED_RATE}"
CONFIRMED = "confirmed"  # The recording makes this file in the run folder once `asyncrl control` has returned.
# The last problems wait for the change, so that a step is taken on each side of it.
REWARD = """
import asyncio, pathlib
async def reward(completion, problem):
    while problem["n"] >= 4 and not pathlib.Path(__file__).with_name("changed").exists():
        await asyncio.sleep(0.02)
    return sum(map(ord, completion)) % 7
"""


@dataclass
class Crash:
    """A folder that a crash leaves, and the most that the user had been shown at any crash that leaves it."""

    image: dict
    description: str
    steps_shown: int
    is_change_confirmed: bool


def write_project(project: Project) -> None:
    project.write_code(REWARD)
    project.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(PROBLEMS)])


def settings_of(project: Project) -> list[str]:
    return [*SETTINGS, project.with_eval, "eval.every=2", "eval.limit=1", "env.letters.shuffle=false"]


async def train_with_a_change(project: Project) -> None:
    """This is the program that is recorded."""
    async with project.learner(*settings_of(project)) as learner:
        learner.add_worker()
        await until(lambda: any(line["step"] for line in project.metrics()), 120)
        control = await asyncio.create_subprocess_exec(*ASYNCRL, "control", project.run, "set", CHANGE)
        assert await control.wait() == 0
        (project.run / CONFIRMED).touch()
        (project.folder / "changed").touch()
        await learner.finished


def record_crashes(project: Project) -> tuple[int, list[Crash]]:
    """Returns the number of crash points, and the distinct folders that they leave."""
    write_project(project)
    project.run.mkdir()
    command = [sys.executable, "-m", "benchmarks.crash_points", "record", project.folder]
    lines = record(command, project.folder / "trace", cwd=Path(__file__).parent.parent)

    disk = Disk(project.run)
    points = 0
    crashes = {}
    for write in filter(None, map(disk.apply, lines)):
        points += 1
        seen = disk.image()
        steps_shown = max(0, seen.get("metrics.jsonl", b"").count(b"\n") - 1)  # Its first line is of step 0.
        for kind, losses in CRASHES.items():
            image = disk.image(*losses)
            description = f"{kind} after write {points}, {write}"
            crashes[frozenset(image.items())] = Crash(image, description, steps_shown, CONFIRMED in seen)
    assert disk.image() == read_image(project.run), "The model of the disk has missed a write."
    return points, list(crashes.values())


def groups_by_step(project: Project) -> list[list[bytes]]:
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        steps = range(1, ledger.last_recorded_step() + 1)
        return [[entry.stored for entry in ledger.recorded_step(step)[0]] for step in steps]


async def resume_from(project: Project, crash: Crash, original_groups: list[list[bytes]]) -> None:
    """Asserts that the run finishes whole, and takes back nothing that the user had been shown."""
    shutil.rmtree(project.run)
    write_image(project.run, crash.image)
    lines = await project.train(*settings_of(project))
    assert groups_by_step(project)[: crash.steps_shown] == original_groups[: crash.steps_shown]
    assert_whole(project, lines, crash.is_change_confirmed)


def assert_whole(project: Project, lines: list[dict], is_change_confirmed: bool) -> None:
    """Asserts that a finished run, with these lines of metrics, has lost and doubled nothing."""
    assert sorted(rollout["problem"]["n"] for rollout in project.rollouts()) == list(range(PROBLEMS))
    assert [line["step"] for line in lines if line["step"]] == list(range(1, PROBLEMS // 2 + 1))
    assert not is_change_confirmed or lines[-1]["learning_rate"] == CHANGED_RATE
    assert (project.run / "best/adapter_model.safetensors").stat().st_size
    assert replay(project) == project.weights()


def crash_and_resume(project: Project, count: int | None = None, seed: int = 0) -> str:
    points, crashes = record_crashes(project)
    original_groups = groups_by_step(project)
    chosen = crashes if count is None else random.Random(seed).sample(crashes, count)
    failures = []
    for crash in chosen:
        try:
            with redirect_stdout(io.StringIO()):
                asyncio.run(resume_from(project, crash, original_groups))
        except Exception as error:
            failures.append(f"{crash.description}: {error!r}")
            print(failures[-1], flush=True)
    assert not failures, f"{len(failures)} of {len(chosen)} failed. The first: {failures[0]}"
    return (
        f"{points} crash points leave {len(crashes)} distinct folders. {len(chosen)} were resumed, and each is intact."
    )


def main(*arguments: str) -> None:
    logging.disable(logging.WARNING)
    if arguments[:1] == ("record",):
        torch.set_num_threads(1)
        asyncio.run(train_with_a_change(Project(Path(arguments[1]))))
        return
    sampler._GRACE_SECONDS = 0.1  # No worker outlives these crashes, so none will claim its leases.
    began = time.monotonic()
    print(
        crash_and_resume(new_project("crash-points"), *map(int, arguments)),
        f"It took {time.monotonic() - began:.0f} s.",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
