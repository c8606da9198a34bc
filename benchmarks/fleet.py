"""A real learner and a fleet of scripted workers, which send groups of 8 replies of 8,192 random tokens.

python -m benchmarks.fleet WORKERS SECONDS [TOKENS_A_SECOND]

Without a rate they send as fast as they get leases. Rewards are equal, so the learner stores and steps and computes no
gradient. The model gives every token the same chance, so a script can pass its probes. One more worker is slow: it
takes leases, and returns none.
"""

import asyncio
import math
import random
import resource
import sys
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import safetensors.torch

from asyncrl.protocol import messages as m
from asyncrl.protocol.group import Episode, Group
from asyncrl.protocol.keys import WorkerKey
from asyncrl.protocol.sockets import connect
from asyncrl.store.ledger import Ledger
from benchmarks.processes import new_project, processes
from tests.groups import make_turn
from tests.runs import Project, until
from tests.tiny import save_model

REPLIES, LENGTH, VOCABULARY = 8, 8192, 32_000
_TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(REPLIES, LENGTH))
_LOGPROBS = -np.random.default_rng(1).exponential(size=(REPLIES, LENGTH))


@dataclass
class Seen:
    ready: int = 0
    acknowledged: list[float] = field(default_factory=list)
    answers: list[float] = field(default_factory=list)  # the seconds that each heartbeat waited


def group(version: int, probe: m.Probe | None = None) -> Group:
    if probe:
        turns = [make_turn(probe.prompt, [7] * 8, version=version, logprobs=[-math.log(VOCABULARY)] * 8)]
    else:
        turns = [make_turn(tokens=t, version=version, logprobs=q) for t, q in zip(_TOKENS, _LOGPROBS, strict=True)]
    return Group(episodes=[Episode(turns=[turn], reward=0.0) for turn in turns], temperature=1.0)


async def work(address: str, key: WorkerKey, seen: Seen, go: asyncio.Event, pause: float) -> None:
    held, beats, leases, latest = set[str](), deque[float](), asyncio.Queue[m.Lease](), 0

    async def beat() -> None:
        await asyncio.sleep(random.random())
        while True:
            beats.append(time.monotonic())
            await socket.send(m.Heartbeat(capacity=1, holding=list(held), clock=m.Clock()))
            await asyncio.sleep(m.HEARTBEAT_SECONDS)

    async def play() -> None:
        lease = await leases.get()
        seen.ready += 1
        await go.wait()
        due = time.monotonic() + random.random() * pause
        while True:
            await asyncio.sleep(due - time.monotonic())
            await socket.send(m.Result(lease=lease.id, attempt=lease.attempt, outcome=group(latest), clock=m.Clock()))
            lease, due = await leases.get(), due + pause

    with connect(address, key) as socket:
        await anext(socket.handshakes())
        await socket.send(m.Hello())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(play())
            while True:
                match message := await socket.receive():
                    case m.Published() if message.version > latest:  # after a step, and no answer
                        if not latest:
                            tasks.create_task(beat())
                        latest = message.version
                    case m.Published():
                        waited = time.monotonic() - beats.popleft() if beats else 0
                        seen.answers += [waited] * go.is_set()
                    case m.Welcome():
                        await socket.send(m.Heartbeat(capacity=0, holding=[], clock=m.Clock()))
                    case m.Probe():
                        await socket.send(m.ProbeResult(version=message.version, group=group(message.version, message)))
                    case m.Lease() if message.id not in held:
                        held.add(message.id)
                        leases.put_nowait(message)
                    case m.Ack():
                        held.remove(message.lease)
                        seen.acknowledged.append(time.monotonic())
                    case m.Dismissed() | m.Rejoin():
                        raise RuntimeError(f"The learner gave a worker up: {message}")


async def trial(project: Project, workers: int, seconds: float, rate: float = math.inf) -> str:
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    model = save_model(project.folder / "flat", vocab_size=VOCABULARY, max_position_embeddings=2 * LENGTH)
    tensors = safetensors.torch.load((file := model / "model.safetensors").read_bytes())
    safetensors.torch.save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"] * 0}, file, {"format": "pt"})
    project.write_rows([{"prompt": f"Say {n}."} for n in range(1000)])
    settings = f"model={model}", "steps=", f"groups_per_step={max(1, workers // 8)}", "max_lag=11", "keep.groups_mb=all"
    seen, go, pause = Seen(), asyncio.Event(), workers * REPLIES * LENGTH / rate
    with processes(project, *settings) as start:
        learner = start.learner()
        await until(lambda: "Workers join" in start.log.read_text(), 120)
        key = WorkerKey.read(project.run / "worker.key")
        async with asyncio.TaskGroup() as tasks:
            fleet = [tasks.create_task(work(start.address, key, seen, go, each)) for each in [1e9, *[pause] * workers]]
            await until(lambda: seen.ready == workers + 1, 120)
            go.set()
            await asyncio.sleep(seconds)
            taken = len(seen.acknowledged)
            learner.kill()
            for each in fleet:
                each.cancel()
        learner.join()
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        stored = sum(entry.group.sampled_tokens for entry in ledger.entries() if entry.stored)
        lines = list(ledger.step_metrics(0))
    assert stored >= taken * REPLIES * LENGTH > 0
    assert lines and not any(line["lost"] or line["stale"] or line["rejected"] for line in lines)
    median, worst = np.percentile(seen.answers, [50, 100])
    return (
        f"{workers} workers: {taken * REPLIES * LENGTH / seconds:,.0f} tokens/s acknowledged, and all on disk after a "
        f"SIGKILL. {len(lines)} steps. {len(seen.answers)} heartbeats were answered, in a median of {median:.2f} s and "
        f"at most {worst:.2f} s. No lease was lost."
    )


if __name__ == "__main__":
    print(asyncio.run(trial(new_project("fleet"), int(sys.argv[1]), *map(float, sys.argv[2:]))))
