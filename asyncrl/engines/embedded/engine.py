"""Continuous batching: between two decode steps requests join, finished ones leave, and weights change.

The step runs in a thread and touches only what it is handed. All else happens on the event loop.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import torch

from asyncrl.engines.embedded.caches import choose_cache
from asyncrl.engines.embedded.decoding import Generation, draw
from asyncrl.engines.embedded.lora import Factors, LoraSwitch
from asyncrl.errors import ProblemError
from asyncrl.models.files import ModelFiles
from asyncrl.models.network import Network
from asyncrl.types import BASE_VERSION, Completion, ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter


class EmbeddedEngine:
    def __init__(
        self, files: ModelFiles, dtype: str, device: torch.device, lora_scale: float, max_sequences: int
    ) -> None:
        self._files, self._max_sequences = files, max_sequences
        self._network = Network(files, dtype, device)
        self._cache = choose_cache(self._network)
        self._lora = LoraSwitch(self._network, lora_scale)
        self._versions: dict[int, Factors] = {BASE_VERSION: {}}
        self._requests: dict[Generation, asyncio.Future[Completion]] = {}  # oldest first
        self._has_work = asyncio.Event()
        self._idle_before = 0.0
        self._idle_since: float | None = None

    @property
    def idle_seconds(self) -> float:
        return self._idle_before + (0.0 if self._idle_since is None else time.monotonic() - self._idle_since)

    async def load(self, version: int, adapter: Adapter) -> None:
        self._versions[version] = await asyncio.to_thread(self._lora.prepare, adapter)

    async def unload(self, version: int) -> None:
        del self._versions[version]

    async def sample(self, prompt: ModelInput, params: SamplingParams, version: int | None = None) -> Completion:
        tokens, files = prompt.to_ints(), self._files
        if version is not None and version not in self._versions:
            raise LookupError(f"version {version} is not loaded")
        if fault := files.prompt_fault(tokens):
            raise ProblemError(fault)
        params = replace(params, max_tokens=min(params.max_tokens, files.context - len(tokens)))
        generation = Generation(tokens, params, version, files.end_tokens, files.tokenizer)
        self._requests[generation] = asyncio.get_running_loop().create_future()
        self._has_work.set()
        return await self._requests[generation]

    async def run(self) -> None:
        with ThreadPoolExecutor(1, "engine") as thread:  # its own, so that slow graders cannot take every thread
            while True:
                self._retire()
                if not self._requests:
                    await self._idle()
                    continue
                batches: dict[int, list[Generation]] = {}
                for generation in islice(self._requests, self._max_sequences):
                    version = max(self._versions) if generation.pinned is None else generation.pinned
                    batches.setdefault(version, []).append(generation)
                await asyncio.wrap_future(thread.submit(self._step, batches, dict(self._versions)))

    @torch.inference_mode()
    def _step(self, batches: dict[int, list[Generation]], versions: dict[int, Factors]) -> None:
        for version, generations in batches.items():
            with self._lora.using(versions[version]):
                hidden, rows = self._cache.extend({each: each.unread for each in generations}, version)
                drawn = draw(self._network.head(hidden), rows, generations)
            for generation, (token, logprob) in zip(generations, drawn, strict=True):
                generation.append(token, logprob, version)

    def _retire(self) -> None:
        for generation, future in list(self._requests.items()):
            if generation.stop_reason and not future.done():
                future.set_result(generation.completion())
            if future.done():  # or cancelled
                self._cache.release(generation)
                del self._requests[generation]

    async def _idle(self) -> None:
        self._has_work.clear()
        self._idle_since = time.monotonic()
        await self._has_work.wait()
        self._idle_before, self._idle_since = self.idle_seconds, None
