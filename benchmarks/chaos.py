"""Kills, freezes and cuts off a learner and its workers at random, and checks that nothing was lost or doubled.

    python -m benchmarks.chaos [EVENTS] [SEED] [--only-kills]

The run has an agent behind the gateway and a teacher, and its learning rate is changed live while the faults arrive.
"""

import argparse
import asyncio
import itertools
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from asyncrl.runtime.errors import UserError
from benchmarks.harness.audit import audit
from benchmarks.harness.cluster import Cluster, local_cluster
from benchmarks.harness.mixed_run import set_learning_rate, write_mixed_rows
from benchmarks.harness.proxy import FaultyProxy
from benchmarks.harness.runs import Project, new_project, read_jsonl, until

EVENTS = [
    "kill learner",
    "kill learner in a checkpoint",
    "stop learner",
    "freeze learner",
    "kill worker",
    "stop worker",
    "freeze worker",
    "cut link",
    "stall link",
    "half-open link",
]
KILLS = [event for event in EVENTS if event.startswith("kill")]
PROBLEMS_PER_EVENT = 10
SECONDS_PER_CHANGE = 3
SETTINGS = [
    "steps=",
    "epochs=1",
    "dtype=float32",
    "env.letters.shuffle=false",
    "learner.checkpoint_every=3",
    "learner.lease_timeout=3",
]
# The last problem waits for the file `calm`, so the run cannot end before the last event.
REWARD = """
import asyncio, pathlib
async def reward(completion, problem):
    await asyncio.sleep(0.2)
    while problem["last"] and not pathlib.Path(__file__).with_name("calm").exists():
        await asyncio.sleep(0.1)
    return sum(map(ord, completion)) % 7
"""


def die_in_checkpoint_if(marker: Path) -> None:
    """Makes this process corrupt its next checkpoint and die before renaming it, once the file `marker` exists."""

    def hook(event: str, details: tuple) -> None:
        if event == "os.rename" and "checkpoints" in str(details[0]) and marker.exists():
            os.truncate(details[0], 100)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


class FaultInjector:
    """Starts a learner and two workers, applies events to them, and starts again each one that an event ends."""

    def __init__(self, project: Project, cluster: Cluster, proxy: FaultyProxy, proxy_address: str) -> None:
        self._cluster = cluster
        self._proxy = proxy
        self._proxy_address = proxy_address
        self._marker = project.folder / "die in a checkpoint"
        self.processes = {name: self._start(name) for name in ("learner", "worker 1", "worker 2")}

    async def apply(self, event: str, target: str, seconds: float) -> None:
        """Applies one event to the process `target`, or to the newest link. A freeze or a stall lasts `seconds`."""
        process = self.processes[target]
        match event.split():
            case ["kill", _]:
                process.kill()
                await self._restart(target)
            case ["kill", *_]:
                self._marker.touch()
                await self._restart(target)
            case ["stop", _]:
                process.terminate()
                await self._restart(target)
            case ["freeze", _]:
                os.kill(process.pid, signal.SIGSTOP)
                await asyncio.sleep(seconds)
                os.kill(process.pid, signal.SIGCONT)
            case ["stall", _]:
                self._proxy.flowing.clear()
                await asyncio.sleep(seconds)
                self._proxy.flowing.set()
            case ["cut", _]:
                links = await until(lambda: self._proxy.links, 120)
                for writer in links[-1]:
                    writer.transport.abort()
            case ["half-open", _]:
                links = await until(lambda: self._proxy.links, 120)
                self._proxy.muted.update(links[-1])

    async def _restart(self, name: str) -> None:
        await until(lambda: not self.processes[name].is_alive(), 120)
        self._marker.unlink(missing_ok=True)
        self.processes[name] = self._start(name)

    def _start(self, name: str) -> BaseProcess:
        if name == "learner":
            return self._cluster.start_learner(partial(die_in_checkpoint_if, self._marker))
        return self._cluster.start_worker(self._proxy_address)


async def keep_changing(project: Project, confirmed: list[float]) -> None:
    """Sets one new learning rate after another, and notes each that the learner confirms."""
    for number in itertools.count(1):
        rate = round(0.001 + number * 1e-7, 7)
        with suppress(UserError):  # The learner is down, or was killed before it answered.
            await set_learning_rate(project, rate)
            confirmed.append(rate)
        await asyncio.sleep(SECONDS_PER_CHANGE)


async def train_through_faults(project: Project, count: int, seed: int, events: Sequence[str] = EVENTS) -> Counter[str]:
    """Trains for an epoch through `count` events, and returns how often each happened.

    Every kind of event comes once before any comes again.
    """
    rng = random.Random(seed)
    problems = count * PROBLEMS_PER_EVENT
    last_reachable = problems // 2 - 12  # The steps after it may be waiting for the last problem.
    project.write_code(REWARD)
    write_mixed_rows(project, [{"prompt": f"Say {n}.", "n": n, "last": n == problems - 1} for n in range(problems)])

    async def wait_for_a_step() -> None:
        reached = min(project.last_step(), last_reachable)
        await until(lambda: project.last_step() > reached, 120)

    with local_cluster(project, *SETTINGS) as cluster:
        proxy = FaultyProxy(cluster.port)
        server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
        injector = FaultInjector(project, cluster, proxy, f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        await until((project.run / "learner.key").exists, 120)

        confirmed_rates: list[float] = []
        changing = asyncio.create_task(keep_changing(project, confirmed_rates))
        happened = Counter[str]()
        upcoming: list[str] = []
        for _ in range(count):
            upcoming = upcoming or rng.sample(events, len(events))
            event = upcoming.pop()
            happened[event] += 1
            if rng.random() < 0.5:  # Otherwise it comes during the recovery from the event before.
                await wait_for_a_step()
            await asyncio.sleep(rng.uniform(0, 1))
            target = "learner" if "learner" in event else rng.choice(["worker 1", "worker 2"])
            await injector.apply(event, target, rng.uniform(0.5, 4))
        print(f"The last fault came after step {project.last_step()}.", flush=True)

        await until(lambda: confirmed_rates, 120)
        changing.cancel()
        await wait_for_a_step()
        await until(lambda: proxy.joined_workers() == 2, 120)  # A worker that is away when the run ends is not told.
        (project.folder / "calm").touch()
        processes = injector.processes
        await until(lambda: not processes["learner"].is_alive(), 60 + 5 * count)
        await until(lambda: not any(process.is_alive() for process in processes.values()), 15)
        assert [process.exitcode for process in processes.values()] == [0, 0, 0]
        server.close()

    changes = [change["settings"] for change in read_jsonl(project.run / "changes.jsonl") if change["live"]]
    assert set(confirmed_rates) <= {change["optimizer.learning_rate"][1] for change in changes}
    happened["confirmed change"] = len(confirmed_rates)
    return happened


def main(count: int, seed: int, only_kills: bool) -> None:
    project = new_project("chaos", num_hidden_layers=1)
    began = time.monotonic()
    happened = asyncio.run(train_through_faults(project, count, seed, KILLS if only_kills else EVENTS))
    print(dict(happened))
    print(audit(project, count * PROBLEMS_PER_EVENT), f"It took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=100)
    parser.add_argument("seed", nargs="?", type=int, default=0)
    parser.add_argument("--only-kills", action="store_true")
    main(**vars(parser.parse_args()))
