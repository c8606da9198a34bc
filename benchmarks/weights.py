"""What an update costs on its way to a worker, in bfloat16.

python -m benchmarks.weights RUN    sizes, from a run with learner.checkpoint_every=1 and keep.checkpoints=all
python -m benchmarks.weights        times, through real sockets, for an adapter of Llama 3 8B's size at rank 32
"""

import asyncio
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import safetensors.torch
import torch

from asyncrl.learner.publisher import Publisher
from asyncrl.protocol.keys import WorkerKey, issue_key
from asyncrl.protocol.sockets import connect, listen
from asyncrl.rollout.monitor import Observer
from asyncrl.rollout.weights import WeightReceiver
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.weights import delta, quantised
from asyncrl.weights.adapter import Adapter, adapter_of_checkpoint

LAYERS, NUMBERS = 32, 32 * (2 * 8192 + 2 * 5120 + 3 * 18432)  # of a layer


def published(tensors: dict[str, torch.Tensor]) -> Adapter:
    return Adapter(safetensors.torch.save({name: each.bfloat16() for name, each in tensors.items()}))


def sizes(run: Path) -> None:
    files = Checkpoints(run / "checkpoints")
    versions = [published(safetensors.torch.load(adapter_of_checkpoint(files.read(n)).data)) for n in files.steps()]
    pairs = [(before, now) for before, now in pairwise(versions) if before != now]
    held, lossy = versions[0], []
    for _, now in pairs:
        payload, held = quantised.toward(now, held)
        lossy.append(len(payload))
    for name, each in (("lossless", [len(delta.encode(now, before)) for before, now in pairs]), ("quantised", lossy)):
        whole = len(held.data)
        print(f"{name}: {whole / fmean(each):.2f}× smaller over {len(each)} steps; {whole / max(each):.2f}× at worst")


async def times(mode: str, folder: Path) -> None:
    """Both ends share this process, so its loop's delay is that of both."""
    publisher, late = Publisher((lambda *_: None) if mode == "quantised" else None), [0.0]
    tensors = {str(layer): 0.01 * torch.randn(NUMBERS) for layer in range(LAYERS)}

    async def serve() -> None:
        while True:
            worker, fetch = await router.receive()
            router.send(worker, await publisher.answer(fetch))

    async def hear() -> None:
        while True:
            replica.hear(await dealer.receive())

    async def tick() -> None:
        while True:
            began = time.monotonic()
            await asyncio.sleep(0.01)
            late.append(time.monotonic() - began - 0.01)

    with listen("tcp://127.0.0.1:*", folder / "learner.key") as router:  # noqa: SIM117
        with connect(router.address, WorkerKey.read(folder / "worker.key")) as dealer:
            replica = WeightReceiver(SimpleNamespace(), dealer.send, Observer())
            await anext(dealer.handshakes())
            async with asyncio.TaskGroup() as tasks:
                duties = [tasks.create_task(each) for each in (serve(), hear(), tick())]
                publisher.add(1, base := published(tensors), ())
                await replica._download(1, None)
                tensors = {name: each + 3e-5 * torch.randn(NUMBERS) for name, each in tensors.items()}
                began = time.monotonic()
                publisher.add(2, adapter := published(tensors), ())
                _, copying = adapter.checksum, time.monotonic() - began
                await asyncio.sleep(0.1)
                late[:], began = [], time.monotonic()
                last, payload = await replica._download(2, 1)
                arrived = time.monotonic()
                await asyncio.to_thread(delta.decode, payload, last.checksum, base)
                for duty in duties:
                    duty.cancel()
            encoding = publisher.encodings[-1]
            print(
                f"{mode}: {len(adapter.data) / 1e6:.0f} MB as {len(payload) / 1e6:.0f} MB. Copy and checksum "
                f"{copying:.2f} s, encode {encoding:.2f} s, send {arrived - began - encoding:.2f} s, "
                f"apply {time.monotonic() - arrived:.2f} s. The loop was late by at most {max(late):.2f} s."
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        sizes(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as keys:
            issue_key(Path(keys))
            for each in ("lossless", "quantised"):
                asyncio.run(times(each, Path(keys)))
