"""Measures what asynchrony gains when episodes also wait a lognormal time, whose median is one step's compute.

    python -m benchmarks.speed.asynchrony STEPS

The slowest of 64 such waits is some 40 times the median, so the model is a tiny one. Each run is timed to its end, with
its last stragglers.
"""

import sys

from benchmarks.harness.cluster import local_cluster
from benchmarks.harness.runs import new_project, wait_until

CODE = """
import asyncio, random

rng = random.Random(0)

async def reward(completion):
    await asyncio.sleep({median_wait} * rng.lognormvariate(0, 1.5))
    return random.random()
"""


def step_seconds(median_wait: float, max_lag: int, steps: int) -> float:
    project = new_project("asynchrony")
    project.write_code(CODE.format(median_wait=median_wait))
    project.write_rows([{"prompt": f"Say {n}."} for n in range(8 * steps)])
    settings = [f"steps={steps}", f"max_lag={max_lag}", "groups_per_step=8", "group_size=8", "sampling.max_tokens=16"]
    with local_cluster(project, *settings) as cluster:
        learner = cluster.start_learner()
        cluster.start_worker()
        wait_until(lambda: not learner.is_alive(), 3600)
    lines = project.metrics()
    assert sum(line["trained"] for line in lines) == 8 * steps
    return lines[-1]["elapsed"] / steps


def main(steps: int) -> None:
    compute = step_seconds(median_wait=0, max_lag=0, steps=steps)
    synchronous = step_seconds(median_wait=compute, max_lag=0, steps=steps)
    overlapped = step_seconds(median_wait=compute, max_lag=4, steps=steps)
    print(
        f"Seconds a step: {compute:.3f} without waits, {synchronous:.2f} at max_lag 0, {overlapped:.2f} at max_lag 4."
    )
    print(f"Throughput: {synchronous / overlapped:.1f}×")


if __name__ == "__main__":
    main(int(sys.argv[1]))
