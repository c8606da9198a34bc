"""Run for a long time, and see that nothing grows but the record.

python -m benchmarks.soak [STEPS]
"""

import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from asyncrl.protocol.group import Episode, Group, Turn
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem
from benchmarks.processes import new_project, processes
from tests.runs import Project, wait_until
from tests.scraping import free_port, scrape

BYTES_A_STEP, BYTES_A_PROBLEM, BYTES_AN_EPISODE = 3000, 200, 20  # as docs/service.md states them
GROWTH = 1.05
REWARD = "def reward(completion): return sum(map(ord, completion)) % 7 / 7"


def soak(project: Project, steps: int) -> str:
    """A learner and two workers, with evaluations. The first fifth is the warm-up."""
    project.write_code(REWARD)
    settings = (
        f"steps={steps + 50}",
        "eval.every=20",
        "keep.groups_mb=0",
        f"learner.metrics_port={(port := free_port())}",
    )
    with processes(project, *settings, project.with_eval) as start:
        running = [start.learner(), start.worker(), start.worker()]
        before, after = (_measure(project, running, start.log, port, step) for step in (steps // 5, steps))
        wait_until(lambda: not any(process.is_alive() for process in running))
        assert [process.exitcode for process in running] == [0, 0, 0]
    cost = (after.pop("disk") - before.pop("disk")) / (after.pop("step") - before.pop("step"))
    stated = BYTES_A_STEP + 2 * (BYTES_A_PROBLEM + 4 * BYTES_AN_EPISODE)
    report = [f"{name}: {before[name]:.1f} -> {after[name]:.1f}" for name in before]
    report.append(f"disk: {cost:.0f} bytes a step, where {stated} are stated")
    assert cost <= stated and all(after[name] < GROWTH * before[name] for name in before), report
    return "\n".join(report)


def _measure(project: Project, running: list, log: Path, port: int, step: int) -> dict[str, float]:
    """With child processes. Open files and the disk come and go with a checkpoint: theirs is the least of 20 steps."""
    files, disk = [], []
    wait_until(lambda: f"step {step}/" in log.read_text(), 600 + step)
    families = [[parent, *parent.children(recursive=True)] for parent in (psutil.Process(p.pid) for p in running)]
    while f"step {step + 20}/" not in log.read_text():
        files.append([sum(process.num_fds() for process in family) for family in families])
        with suppress(FileNotFoundError):
            disk.append(sum(file.stat().st_size for file in project.run.rglob("*") if _is_lasting(file)))
        time.sleep(0.01)
    figures = {"step": step, "disk": min(disk), "metric series": len(scrape(port))}
    for name, family, count in zip(("learner", "worker 1", "worker 2"), families, np.min(files, 0), strict=True):
        figures |= {f"{name} MB": sum(each.memory_info().rss for each in family) / 1e6, f"{name} open files": count}
    return figures


def _is_lasting(file: Path) -> bool:
    return file.is_file() and not file.name.endswith("-journal")


def long_replies(folder: Path, steps: int, budget: int) -> str:
    """The store alone, with steps of 8 groups of 16 replies of 8,192 random tokens."""
    chance, sizes, storing = np.random.default_rng(0), [], 0.0
    with Ledger.open(folder / "ledger.sqlite") as ledger:
        for step in range(1, steps + 1):
            groups = {Problem("env", 0, 8 * step + index, "{}"): _long_group(chance) for index in range(8)}
            began = time.monotonic()
            ledger.add_problems(list(groups))
            for problem, group in groups.items():
                ledger.add_group(problem.id, "worker", group)
            ledger.record_step(step, [problem.id for problem in groups], "{}")
            read = [entry.group for entry in ledger.recorded_step(step)[0]]
            ledger.finish_step(step, {problem.id: "trained" for problem in groups}, {})
            ledger.trim(budget, step - 1)
            storing += time.monotonic() - began
            assert [group.model_dump() for group in read] == [group.model_dump() for group in groups.values()]
            sizes.append((folder / "ledger.sqlite").stat().st_size)
        assert ledger.fates() == {"trained": 8 * steps}
    assert max(sizes) < budget * GROWTH < steps * sizes[0]
    return (
        f"8k-token replies: {sizes[0] / (8 * 16 * 8192):.1f} bytes a token; {storing / steps:.2f} s a step to store, "
        f"read and trim; at most {max(sizes) / 1e6:.0f} MB with keep.groups_mb = {budget / 1e6:.0f}"
    )


def _long_group(chance: np.random.Generator) -> Group:
    def turn() -> Turn:
        return Turn(
            kept=0,
            observed=np.arange(200),
            tokens=chance.integers(0, 150_000, 8192),
            logprobs=-chance.exponential(size=8192),
            versions=np.ones(8192),
            truncated=True,
            text=chance.bytes(2 * 8192).hex(),
        )

    return Group(episodes=[Episode(turns=[turn()], reward=chance.random()) for _ in range(16)], temperature=1.0)


def main(steps: int = 2000) -> None:
    print(soak(new_project("soak"), steps))
    with tempfile.TemporaryDirectory() as folder:
        print(long_replies(Path(folder), 100, 200 * 10**6))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
