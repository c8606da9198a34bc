"""Runs for a long time, and checks that nothing grows but the run's record on disk.

The run has evaluations, an agent behind the gateway, a teacher and live changes.

python -m benchmarks.soak [STEPS]
"""

import asyncio
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from asyncrl.protocol.group import Episode, Group, Turn
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem
from benchmarks.harness.cluster import Cluster, local_cluster
from benchmarks.harness.mixed_run import set_learning_rate, write_mixed_rows
from benchmarks.harness.runs import Project, new_project, wait_until
from benchmarks.harness.scraping import free_port, scrape

# The cost on disk, as docs/service.md states it.
BYTES_PER_STEP = 3500
BYTES_PER_METRIC = 100
BYTES_PER_PROBLEM = 200
BYTES_PER_EPISODE = 20
AGENT_METRICS = 5

MAX_GROWTH = 1.05
MAX_SLOWDOWN = 1.25
MEASURED_STEPS = 20
PARTS = 10
STEPS_PER_CHANGE = 100
SETTINGS = ["eval.every=20", "keep.groups_mb=0", "sampling.max_tokens=2", 'lora.targets=["v_proj", "down_proj"]']
REWARD = "def reward(completion): return sum(map(ord, completion)) % 7 / 7"


@dataclass(frozen=True)
class Usage:
    """The resources that a run holds at one step, and the processor time that it has used until then."""

    step: int
    cpu_seconds: float
    disk_bytes: int
    bounded: dict[str, float]  # those that must not grow, by name


def soak(project: Project, steps: int) -> tuple[str, float]:
    """Runs a learner and two workers, and compares each later tenth of the run with the second one.

    Returns a report, and the processor time of a step in the last tenth as a multiple of that in the second.
    """
    project.write_code(REWARD)
    write_mixed_rows(project, [{"prompt": f"Say {n}."} for n in range(24)])
    port = free_port()
    settings = [*SETTINGS, f"steps={steps + 100}", f"learner.metrics_port={port}"]
    with local_cluster(project, *settings, project.with_eval) as cluster:
        processes = [cluster.start_learner(), cluster.start_worker(), cluster.start_worker()]
        usages = []
        for part in range(1, PARTS + 1):
            _steer_until(project, part * steps // PARTS)
            usages.append(_measure(project, cluster, port))
            print(usages[-1], flush=True)
        wait_until(lambda: not any(process.is_alive() for process in processes))
        assert [process.exitcode for process in processes] == [0, 0, 0]

    before, after = usages[1], usages[-1]
    cost = (after.disk_bytes - before.disk_bytes) / (after.step - before.step)
    stated = BYTES_PER_STEP + AGENT_METRICS * BYTES_PER_METRIC + 2 * (BYTES_PER_PROBLEM + 4 * BYTES_PER_EPISODE)
    early_ms = _cpu_ms_per_step(*usages[:2])
    late_ms = _cpu_ms_per_step(*usages[-2:])
    report = [f"{name}: {value:.1f} -> {after.bounded[name]:.1f}" for name, value in before.bounded.items()]
    report.append(f"disk: {cost:.0f} bytes a step, where {stated} are stated")
    report.append(f"processor time: {early_ms:.1f} -> {late_ms:.1f} ms a step")
    assert cost <= stated, report
    for name, value in before.bounded.items():
        assert max(usage.bounded[name] for usage in usages[1:]) < MAX_GROWTH * value, report
    return "\n".join(report), late_ms / early_ms


def _cpu_ms_per_step(start: Usage, end: Usage) -> float:
    return 1000 * (end.cpu_seconds - start.cpu_seconds) / (end.step - start.step)


def _steer_until(project: Project, step: int) -> None:
    """Waits for a step, and changes the learning rate at every hundredth on the way."""
    while (reached := project.last_step()) < step:
        changes = reached // STEPS_PER_CHANGE + 1
        wanted = min(step, changes * STEPS_PER_CHANGE)
        wait_until(lambda wanted=wanted: project.last_step() >= wanted, 1800)
        if wanted % STEPS_PER_CHANGE == 0:
            asyncio.run(set_learning_rate(project, 0.001 * (1 + changes % 2)))


def _measure(project: Project, cluster: Cluster, port: int) -> Usage:
    """Measures each process together with its children.

    Open files and disk use come and go with a checkpoint, so their figure is the lowest over several steps.
    """
    parents = [psutil.Process(process.pid) for process in cluster.processes]
    families = [[parent, *parent.children(recursive=True)] for parent in parents]
    step = project.last_step()
    cpu_seconds = sum(sum(process.cpu_times()[:2]) for family in families for process in family)
    open_files = []
    disk_bytes = []
    while not disk_bytes or project.last_step() < step + MEASURED_STEPS:
        open_files.append([sum(process.num_fds() for process in family) for family in families])
        with suppress(FileNotFoundError):
            disk_bytes.append(sum(file.stat().st_size for file in project.run.rglob("*") if _is_lasting(file)))
        time.sleep(0.01)

    bounded = {"metric series": len(scrape(port))}
    names = ("learner", "worker 1", "worker 2")
    for name, family, fewest_files in zip(names, families, np.min(open_files, 0).tolist(), strict=True):
        bounded[f"{name} MB"] = sum(process.memory_info().rss for process in family) / 1e6
        bounded[f"{name} open files"] = fewest_files
    return Usage(step, cpu_seconds, min(disk_bytes), bounded)


def _is_lasting(file: Path) -> bool:
    return file.is_file() and not file.name.endswith("-journal")


def store_long_replies(folder: Path, steps: int, budget: int) -> str:
    """Checks that the ledger stays within `budget` bytes, on steps of 8 groups of 16 replies of 8,192 random tokens."""
    rng = np.random.default_rng(0)
    sizes = []
    seconds = 0.0
    with Ledger.open(folder / "ledger.sqlite") as ledger:
        for step in range(1, steps + 1):
            groups = {Problem("env", 0, 8 * step + index, "{}"): _long_group(rng) for index in range(8)}
            began = time.monotonic()
            ledger.add_problems(list(groups))
            for problem, group in groups.items():
                ledger.add_group(problem.id, "worker", group)
            ledger.record_step(step, [problem.id for problem in groups], "{}")
            entries, _ = ledger.recorded_step(step)
            read = [entry.group for entry in entries]
            ledger.finish_step(step, {problem.id: "trained" for problem in groups}, {})
            ledger.trim(budget, step - 1)
            seconds += time.monotonic() - began
            assert [group.model_dump() for group in read] == [group.model_dump() for group in groups.values()]
            sizes.append((folder / "ledger.sqlite").stat().st_size)
        assert ledger.fates() == {"trained": 8 * steps}
    assert max(sizes) < budget * MAX_GROWTH < steps * sizes[0]
    return (
        f"8k-token replies: {sizes[0] / (8 * 16 * 8192):.1f} bytes a token; {seconds / steps:.2f} s a step to store, "
        f"read and trim; at most {max(sizes) / 1e6:.0f} MB with keep.groups_mb = {budget / 1e6:.0f}"
    )


def _long_group(rng: np.random.Generator) -> Group:
    episodes = []
    for _ in range(16):
        turn = Turn(
            kept=0,
            observed=np.arange(200),
            tokens=rng.integers(0, 150_000, 8192),
            logprobs=-rng.exponential(size=8192),
            versions=np.ones(8192),
            truncated=True,
            text=rng.bytes(2 * 8192).hex(),
        )
        episodes.append(Episode(turns=[turn], reward=rng.random()))
    return Group(episodes=episodes, temperature=1.0)


def main(steps: int = 2000) -> None:
    report, slowdown = soak(new_project("soak", num_hidden_layers=1), steps)
    print(report)
    assert slowdown < MAX_SLOWDOWN
    with tempfile.TemporaryDirectory() as folder:
        print(store_long_replies(Path(folder), 100, 200 * 10**6))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
