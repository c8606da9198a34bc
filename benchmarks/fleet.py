"""Serves many scripted workers with a real learner. Each sends groups of 8 replies of 8,192 random tokens.

    python -m benchmarks.fleet WORKERS SECONDS [TOKENS_A_SECOND]

Without a rate they send as fast as they get leases. Rewards are equal, so the learner stores and steps but computes no
gradient. The model gives every token the same probability, so a script can pass its probes. One more worker is slow: it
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
from functools import lru_cache
from pathlib import Path

import numpy as np
import safetensors.torch

from asyncrl.protocol import messages
from asyncrl.protocol.group import Episode, Group, Turn
from asyncrl.protocol.keys import WorkerKey
from asyncrl.protocol.worker_socket import connect
from asyncrl.store.ledger import Ledger
from benchmarks.harness.cluster import local_cluster
from benchmarks.harness.groups import make_turn
from benchmarks.harness.runs import Project, new_project, until
from benchmarks.harness.tiny import save_model

REPLIES = 8
REPLY_TOKENS = 8192
GROUP_TOKENS = REPLIES * REPLY_TOKENS
VOCAB_SIZE = 32_000
NEVER = 1e9  # seconds

_TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(REPLIES, REPLY_TOKENS))
_LOGPROBS = -np.random.default_rng(1).exponential(size=(REPLIES, REPLY_TOKENS))


@dataclass
class Measurement:
    """What the workers have seen, all together. They send groups once `started` is set."""

    started: asyncio.Event = field(default_factory=asyncio.Event)
    ready_workers: int = 0
    acknowledged_groups: int = 0
    heartbeat_seconds: list[float] = field(default_factory=list)  # how long each heartbeat waited for its answer


class ScriptedWorker:
    """Speaks the real protocol, and answers a lease with a ready-made group every `interval` seconds."""

    def __init__(self, measurement: Measurement, interval: float) -> None:
        self._measurement = measurement
        self._interval = interval
        self._held: set[str] = set()
        self._leases = asyncio.Queue[messages.Lease]()
        self._heartbeats_sent = deque[float]()
        self._version = 0

    async def run(self, address: str, key: WorkerKey) -> None:
        with connect(address, key) as self._socket:
            await anext(self._socket.handshakes())
            await self._socket.send(messages.Hello(release=messages.RELEASE))
            async with asyncio.TaskGroup() as self._tasks:
                self._tasks.create_task(self._send_groups())
                while True:
                    await self._handle(await self._socket.receive())

    async def _handle(self, message: object) -> None:
        match message:
            case messages.Published() if message.version > self._version:  # It follows a step, not a heartbeat.
                if not self._version:
                    self._tasks.create_task(self._send_heartbeats())
                self._version = message.version
            case messages.Published():
                waited = time.monotonic() - self._heartbeats_sent.popleft() if self._heartbeats_sent else 0
                if self._measurement.started.is_set():
                    self._measurement.heartbeat_seconds.append(waited)
            case messages.Welcome():
                await self._socket.send(messages.Heartbeat(capacity=0, holding=[], clock=messages.Clock()))
            case messages.Probe():
                await self._socket.send(messages.ProbeResult(version=message.version, group=probe_group(message)))
            case messages.Lease() if message.id not in self._held:
                self._held.add(message.id)
                self._leases.put_nowait(message)
            case messages.Ack():
                self._held.remove(message.lease)
                self._measurement.acknowledged_groups += 1
            case messages.Dismissed() | messages.Rejoin():
                raise RuntimeError(f"The learner gave a worker up: {message}")

    async def _send_heartbeats(self) -> None:
        await asyncio.sleep(random.random())
        while True:
            self._heartbeats_sent.append(time.monotonic())
            await self._socket.send(messages.Heartbeat(capacity=1, holding=list(self._held), clock=messages.Clock()))
            await asyncio.sleep(messages.HEARTBEAT_SECONDS)

    async def _send_groups(self) -> None:
        lease = await self._leases.get()
        self._measurement.ready_workers += 1
        await self._measurement.started.wait()
        due = time.monotonic() + random.random() * self._interval
        while True:
            await asyncio.sleep(due - time.monotonic())
            group = long_group(self._version)
            result = messages.Result(lease=lease.id, attempt=lease.attempt, outcome=group, clock=messages.Clock())
            await self._socket.send(result)
            lease = await self._leases.get()
            due += self._interval


def probe_group(probe: messages.Probe) -> Group:
    """Returns a reply with the logprobs of the uniform model."""
    logprobs = [-math.log(VOCAB_SIZE)] * 8
    return _group([make_turn(probe.prompt, [7] * 8, version=probe.version, logprobs=logprobs)])


@lru_cache(maxsize=16)
def long_group(version: int) -> Group:
    replies = zip(_TOKENS, _LOGPROBS, strict=True)
    return _group([make_turn(tokens=tokens, version=version, logprobs=logprobs) for tokens, logprobs in replies])


def _group(turns: list[Turn]) -> Group:
    return Group(episodes=[Episode(turns=[turn], reward=0.0) for turn in turns], temperature=1.0)


def save_uniform_model(folder: Path) -> Path:
    """Saves a model that gives every token the same probability."""
    save_model(folder, vocab_size=VOCAB_SIZE, max_position_embeddings=2 * REPLY_TOKENS)
    file = folder / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    tensors["lm_head.weight"] = tensors["lm_head.weight"] * 0
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    return folder


async def serve_workers(project: Project, workers: int, seconds: float, tokens_per_second: float = math.inf) -> str:
    """Asserts that every acknowledged group is on disk and that no lease was lost, and returns a summary."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    project.write_rows([{"prompt": f"Say {n}."} for n in range(1000)])
    settings = [
        f"model={save_uniform_model(project.folder / 'uniform')}",
        "steps=",
        f"groups_per_step={max(1, workers // 8)}",
        "max_lag=11",
        "keep.groups_mb=all",
    ]
    intervals = [NEVER] + [workers * GROUP_TOKENS / tokens_per_second] * workers
    measurement = Measurement()

    with local_cluster(project, *settings) as cluster:
        learner = cluster.start_learner()
        await until(lambda: "Workers join" in cluster.log.read_text(), 120)
        key = WorkerKey.read(project.run / "worker.key")
        async with asyncio.TaskGroup() as tasks:
            scripted = [ScriptedWorker(measurement, interval) for interval in intervals]
            running = [tasks.create_task(worker.run(cluster.address, key)) for worker in scripted]
            await until(lambda: measurement.ready_workers == len(running), 120)
            measurement.started.set()
            await asyncio.sleep(seconds)
            acknowledged_tokens = measurement.acknowledged_groups * GROUP_TOKENS
            learner.kill()
            for task in running:
                task.cancel()
        learner.join()

    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        stored_tokens = sum(entry.group.sampled_tokens for entry in ledger.entries() if entry.stored)
        lines = list(ledger.step_metrics(0))
    assert stored_tokens >= acknowledged_tokens > 0
    assert lines
    assert not any(line["lost"] or line["stale"] or line["rejected"] for line in lines)
    median, worst = np.percentile(measurement.heartbeat_seconds, [50, 100])
    return (
        f"{workers} workers: {acknowledged_tokens / seconds:,.0f} tokens/s acknowledged, and all on disk after a "
        f"SIGKILL. {len(lines)} steps. {len(measurement.heartbeat_seconds)} heartbeats were answered, in a median of "
        f"{median:.2f} s and at most {worst:.2f} s. No lease was lost."
    )


def main(workers: str, *numbers: str) -> None:
    print(asyncio.run(serve_workers(new_project("fleet"), int(workers), *map(float, numbers))))


if __name__ == "__main__":
    main(*sys.argv[1:])
