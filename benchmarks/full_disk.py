"""Fills a run's disk at random moments, and checks that the run waits, says so, goes on, and loses nothing.

    python -m benchmarks.full_disk [TIMES] [SEED]

The disk is a small tmpfs, in this command's own user namespace.
"""

import random
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.harness.audit import audit
from benchmarks.harness.cluster import Cluster, local_cluster
from benchmarks.harness.namespaces import enter_namespaces, mount_tmpfs
from benchmarks.harness.runs import Project, new_project, wait_until

PROBLEMS_PER_FILL = 120
SETTINGS = ["steps=", "epochs=1", "learner.checkpoint_every=3", "eval.every=4"]


def fill_disk(file: Path, free_bytes: int) -> None:
    """Writes `file` until only `free_bytes` are left. The amount decides which of the run's writes fails."""
    with file.open("wb", buffering=0) as filler:
        with suppress(OSError):
            while filler.write(bytes(1 << 20)):
                pass
        filler.truncate(filler.tell() - free_bytes)


def wait_for_steps(project: Project, count: int) -> None:
    goal = len(project.metrics()) + count
    wait_until(lambda: len(project.metrics()) >= goal)


def count_warnings(cluster: Cluster) -> int:
    return cluster.log.read_text().count("is full (")


def wait_for_warnings(cluster: Cluster, total: int) -> None:
    wait_until(lambda: count_warnings(cluster) >= total)


def main(times: int = 20, seed: int = 0) -> None:
    enter_namespaces()
    rng = random.Random(seed)
    problems = times * PROBLEMS_PER_FILL
    project = new_project("full-disk")
    project.run.mkdir()
    mount_tmpfs(project.run, "-o", "size=32m")
    project.write_code("def reward(completion): return sum(map(ord, completion)) % 7")
    project.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(problems)])
    filler = project.run / "filler"

    with local_cluster(project, *SETTINGS, project.with_eval) as cluster:
        learner = cluster.start_learner()
        workers = [cluster.start_worker(), cluster.start_worker()]
        for number in range(1, times + 1):
            wait_for_steps(project, 4)
            time.sleep(rng.uniform(0, 0.3))
            warnings = count_warnings(cluster)
            fill_disk(filler, rng.choice([0, 0, 8192, 50_000]))
            wait_for_warnings(cluster, warnings + 1)
            stored = project.rollouts(), project.metrics()
            if number % 4 == 2:  # A learner that starts on a full disk must wait too.
                learner.kill()
                learner.join()
                learner = cluster.start_learner()
                wait_for_warnings(cluster, warnings + 2)
            else:
                time.sleep(2)
                assert (project.rollouts(), project.metrics()) == stored
            filler.unlink()
        processes = [learner, *workers]
        wait_until(lambda: not any(process.is_alive() for process in processes), 600)
        assert [process.exitcode for process in processes] == [0, 0, 0]

    assert "The learner has paused" in cluster.log.read_text()
    print(audit(project, problems))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
