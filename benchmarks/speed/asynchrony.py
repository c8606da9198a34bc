"""Episodes that also wait a lognormal time, whose median is one synchronous step's compute.

    python -m benchmarks.speed.asynchrony STEPS

The slowest of 64 such waits is some 40 times the median, so the model is a tiny one. Each run is timed to its end, with
its last stragglers.
"""

import sys

from benchmarks.processes import new_project, processes
from tests.runs import wait_until

CODE = """
import asyncio, random

chance = random.Random(0)

async def reward(completion):
    await asyncio.sleep({median} * chance.lognormvariate(0, 1.5))
    return random.random()
"""


def pace(median: float, max_lag: int, steps: int) -> float:
    project = new_project("asynchrony")
    project.write_code(CODE.format(median=median))
    project.write_rows([{"prompt": f"Say {n}."} for n in range(8 * steps)])
    settings = f"steps={steps}", f"max_lag={max_lag}", "groups_per_step=8", "group_size=8", "sampling.max_tokens=16"
    with processes(project, *settings) as start:
        learner, _ = start.learner(), start.worker()
        wait_until(lambda: not learner.is_alive(), 3600)
    lines = project.metrics()
    assert sum(line["trained"] for line in lines) == 8 * steps
    return lines[-1]["elapsed"] / steps


if __name__ == "__main__":
    steps = int(sys.argv[1])
    compute = pace(0, 0, steps)
    synchronous, overlapped = pace(compute, 0, steps), pace(compute, 4, steps)
    print(
        f"Seconds a step: {compute:.3f} without waits, {synchronous:.2f} at max_lag 0, {overlapped:.2f} at max_lag 4."
    )
    print(f"Throughput: {synchronous / overlapped:.1f}×")
