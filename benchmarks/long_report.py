"""The report of a long run: how long the whole command takes, and how large the page is.

    python -m benchmarks.long_report [STEPS]

The run is made up, from the first step of a real one: 8 groups a step of 8 replies of 256 random tokens, all kept.
"""

import asyncio
import json
import sys
import time

import numpy as np

from asyncrl.protocol.group import Episode, Group, Turn
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem
from benchmarks.processes import new_project
from tests.runs import Project, command


async def lengthen(project: Project, steps: int, groups_a_step: int = 8) -> None:
    line, chance = (await project.train("steps=1"))[0], np.random.default_rng(0)
    groups = [_group(chance) for _ in range(50)]
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        ledger._db.execute("PRAGMA synchronous = OFF")
        for step in range(2, steps + 1):
            problems = [Problem("letters", step, index, json.dumps({"n": index})) for index in range(groups_a_step)]
            ledger.add_problems(problems)
            for problem in problems:
                ledger.add_group(problem.id, "worker", groups[chance.integers(len(groups))])
            ledger.record_step(step, [problem.id for problem in problems], "{}")
            noisy = {name: value * chance.uniform(0.5, 1.5) for name, value in line.items() if type(value) is float}
            times = {"sampling_began": step - 2.5, "sampling_ended": step - 1.2, "training_began": step - 0.9}
            fates = {problem.id: "trained" for problem in problems}
            ledger.finish_step(step, fates, line | noisy | times | {"step": step, "elapsed": float(step)})


def _group(chance: np.random.Generator) -> Group:
    def turn() -> Turn:
        tokens = chance.integers(35, 90, 256)
        arrays = {"observed": np.arange(35, 135), "tokens": tokens, "logprobs": -np.ones(256), "versions": np.ones(256)}
        return Turn(kept=0, **arrays, truncated=True, text=chance.bytes(512).hex())

    return Group(episodes=[Episode(turns=[turn()], reward=chance.random()) for _ in range(8)], temperature=1.0)


def main(steps: int = 10_000) -> None:
    asyncio.run(lengthen(project := new_project("long-report"), steps))
    began = time.monotonic()
    done = command("report", project.run)
    seconds, sizes = (
        time.monotonic() - began,
        [(project.run / each).stat().st_size for each in ("report.html", "ledger.sqlite")],
    )
    print(
        done.stdout
        + done.stderr
        + f"It took {seconds:.1f} s, and has {sizes[0] / 1e6:.1f} MB of the ledger's {sizes[1] / 1e6:.0f}."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
