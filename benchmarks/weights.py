"""Measures what an update of the weights costs on its way to a worker, in bfloat16.

python -m benchmarks.weights RUN    sizes, from a run with learner.checkpoint_every=1 and keep.checkpoints=all
python -m benchmarks.weights        times, through real sockets, for an adapter of Llama 3 8B's size at rank 32
"""

import asyncio
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import safetensors.torch
import torch

from asyncrl.learner.versions import PolicyVersion, VersionStore
from asyncrl.learner.weight_server import WeightServer
from asyncrl.monitoring.metrics_sink import NullSink
from asyncrl.protocol.keys import WorkerKey, issue_key
from asyncrl.protocol.learner_socket import listen
from asyncrl.protocol.worker_socket import connect
from asyncrl.rollout.weights import WeightReceiver
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.weights import delta, quantised
from asyncrl.weights.adapter import Adapter, adapter_of_checkpoint

LAYERS = 32
RANK = 32
WEIGHTS_PER_LAYER = RANK * (2 * 8192 + 2 * 5120 + 3 * 18432)  # q and o, k and v, and the MLP's three matrices


class EncodingTimer(NullSink):
    """Keeps the time that the last delta took to encode."""

    seconds = 0.0

    def observe(self, name: str, value: float, *labels: str) -> None:
        if name == "weights_encode_seconds":
            self.seconds = value


def as_published(tensors: dict[str, torch.Tensor]) -> Adapter:
    return Adapter(safetensors.torch.save({name: tensor.bfloat16() for name, tensor in tensors.items()}))


def print_sizes(run: Path) -> None:
    checkpoints = Checkpoints(run / "checkpoints")
    versions = []
    for step in checkpoints.steps():
        adapter = adapter_of_checkpoint(checkpoints.read(step))
        versions.append(as_published(safetensors.torch.load(adapter.data)))

    sizes = {"lossless": [], "quantised": []}
    held = versions[0]  # what a worker holds after the quantised deltas so far
    for before, after in pairwise(versions):
        if before != after:
            payload, held = quantised.toward(after, held)
            sizes["quantised"].append(len(payload))
            sizes["lossless"].append(len(delta.encode(after, before)))
    whole = len(held.data)
    for mode, deltas in sizes.items():
        print(
            f"{mode}: {whole / fmean(deltas):.2f}× smaller over {len(deltas)} steps; "
            f"{whole / max(deltas):.2f}× at worst"
        )


@asynccontextmanager
async def connected_receiver(server: WeightServer, keys: Path) -> AsyncIterator[WeightReceiver]:
    """Yields a worker's receiver that is joined to the server by real sockets."""

    async def answer_fetches() -> None:
        while True:
            worker, fetch = await router.receive()
            router.send(worker, await server.answer(fetch))

    async def receive_chunks() -> None:
        while True:
            receiver.handle(await dealer.receive())

    with (
        listen("tcp://127.0.0.1:*", keys / "learner.key") as router,
        connect(router.address, WorkerKey.read(keys / "worker.key")) as dealer,
    ):
        receiver = WeightReceiver(SimpleNamespace(), dealer.send, NullSink())
        await anext(dealer.handshakes())
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(answer_fetches()), group.create_task(receive_chunks())]
            yield receiver
            for task in tasks:
                task.cancel()


async def record_loop_delays(delays: list[float]) -> None:
    while True:
        began = time.monotonic()
        await asyncio.sleep(0.01)
        delays.append(time.monotonic() - began - 0.01)


async def print_times(mode: str, keys: Path) -> None:
    """Times one update. Both ends share this process, so its event loop's delay is that of both."""
    versions = VersionStore()
    timer = EncodingTimer()
    tensors = {str(layer): 0.01 * torch.randn(WEIGHTS_PER_LAYER) for layer in range(LAYERS)}
    async with connected_receiver(WeightServer(versions, timer), keys) as receiver:
        base = as_published(tensors)
        first = PolicyVersion.exact(1, 0, base)
        versions.add(first)
        await receiver._download(1, None)
        tensors = {name: tensor + 3e-5 * torch.randn(WEIGHTS_PER_LAYER) for name, tensor in tensors.items()}

        began = time.monotonic()
        adapter = as_published(tensors)
        second = PolicyVersion.exact(2, 1, adapter)  # This computes the checksum.
        copying = time.monotonic() - began

        delays: list[float] = []
        recording = asyncio.create_task(record_loop_delays(delays))
        began = time.monotonic()
        versions.add(await second.quantise(first, timer) if mode == "quantised" else second)
        last_chunk, payload = await receiver._download(2, 1)
        downloading = time.monotonic() - began

        began = time.monotonic()
        await asyncio.to_thread(delta.decode, payload, last_chunk.checksum, base)
        applying = time.monotonic() - began
        recording.cancel()

    encoding = timer.seconds
    print(
        f"{mode}: {len(adapter.data) / 1e6:.0f} MB as {len(payload) / 1e6:.0f} MB. Copy and checksum {copying:.2f} s, "
        f"encode {encoding:.2f} s, send {downloading - encoding:.2f} s, apply {applying:.2f} s. "
        f"The loop was late by at most {max(delays):.2f} s."
    )


def main(run: str = "") -> None:
    if run:
        print_sizes(Path(run))
        return
    with tempfile.TemporaryDirectory() as keys:
        issue_key(Path(keys))
        for mode in ("lossless", "quantised"):
            asyncio.run(print_times(mode, Path(keys)))


if __name__ == "__main__":
    main(*sys.argv[1:])
