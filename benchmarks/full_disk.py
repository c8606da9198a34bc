"""Fill a run's disk at random moments, and see that it waits, says so, goes on, and has lost nothing.

    python -m benchmarks.full_disk [TIMES] [SEED]

The disk is a small tmpfs, within a user namespace of this command's own.
"""

import random
import subprocess
import sys
import time
from contextlib import suppress

from benchmarks.processes import new_project, processes
from tests.audit import audit
from tests.runs import enter_namespaces, wait_until

PROBLEMS_A_TIME = 120


def main(times: int = 20, seed: int = 0) -> None:
    enter_namespaces()
    project, chance, problems = new_project("full-disk"), random.Random(seed), times * PROBLEMS_A_TIME
    project.run.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", project.run], check=True)
    project.write_code("def reward(completion): return sum(map(ord, completion)) % 7")
    project.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(problems)])
    settings = "steps=", "epochs=1", "learner.checkpoint_every=3", "eval.every=4", project.with_eval
    with processes(project, *settings) as start:
        running = [start.learner(), start.worker(), start.worker()]
        for time_ in range(1, times + 1):
            reached = len(project.metrics())
            wait_until(lambda reached=reached: len(project.metrics()) > reached + 3)
            time.sleep(chance.uniform(0, 0.3))
            said = start.log.read_text().count("is full (")
            with (project.run / "filler").open("wb", buffering=0) as filler:
                with suppress(OSError):
                    while filler.write(bytes(1 << 20)):
                        pass
                filler.truncate(filler.tell() - chance.choice([0, 0, 8192, 50_000]))  # so that another write fails
            wait_until(lambda said=said: start.log.read_text().count("is full (") > said)
            stored = project.rollouts(), project.metrics()
            if time_ % 4 == 2:
                running[0].kill()
                running[0].join()
                running[0] = start.learner()
                wait_until(lambda said=said: start.log.read_text().count("is full (") > said + 1)
            else:
                time.sleep(2)
                assert (project.rollouts(), project.metrics()) == stored
            (project.run / "filler").unlink()
        wait_until(lambda: not any(process.is_alive() for process in running), 600)
        assert [process.exitcode for process in running] == [0, 0, 0]
    assert "The learner has paused" in start.log.read_text()
    print(audit(project, problems))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
