"""Continuous batching: between two decode steps requests join, finished ones leave, and weights change.

The step runs in a thread and touches only what it is handed. All else happens on the event loop.
"""

import asyncio
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch

from asyncrl.config.schema import Lora
from asyncrl.engines.embedded.caches import choose_cache
from asyncrl.engines.embedded.decoding import draw
from asyncrl.engines.embedded.lora import Factors, LoraSwitch
from asyncrl.engines.generation import Generation
from asyncrl.engines.idling import IdleClock, saturation
from asyncrl.images.chunks import images_in
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.base import BaseModel
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import BASE_VERSION, Completion, ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter

_READ_ROWS = 128  # of logits at once


class EmbeddedEngine:
    def __init__(
        self, files: ModelFiles, dtype: str, device: torch.device, lora: Lora | None, max_sequences: int
    ) -> None:
        """Without `lora` it has only the base model."""
        self._files, self._max_sequences, self.context = files, max_sequences, files.context
        self._network = BaseModel(files, dtype, device)
        self._network.pack_for_sampling()
        self._cache = choose_cache(self._network)
        self._lora = LoraSwitch(self._network, AdapterSpec(files, lora) if lora else None)
        self._versions: dict[int, Factors] = {BASE_VERSION: {}}
        self._requests: dict[Generation, asyncio.Future[Completion]] = {}  # oldest first
        self._has_work, self._encoding = asyncio.Event(), asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "engine")  # its own, so that slow graders cannot take every thread
        self._idle, self.retries = IdleClock(), 0
        self.saturation = saturation(device.type == "cpu", max_sequences)

    @property
    def idle_seconds(self) -> float:
        return self._idle.seconds

    async def ready(self, context: int) -> None:
        """It is once it is made, and it has all of the model's context."""

    async def load(self, version: int, adapter: Adapter) -> None:
        """A version names the same weights for as long as the engine lives: the cache outlasts requests."""
        self._versions[version] = await asyncio.to_thread(self._lora.prepare, adapter)

    async def unload(self, version: int) -> None:
        del self._versions[version]

    async def sample(self, prompt: ModelInput, params: SamplingParams, version: int | None = None) -> Completion:
        if version is not None and version not in self._versions:
            raise LookupError(f"version {version} is not loaded")
        with self._idle.busy():
            prompt = await self._files.images.measuring(prompt)
            generation = Generation(prompt, params, version, self._files, self.context)
            await self._encode_images(generation.prompt)
            self._requests[generation] = asyncio.get_running_loop().create_future()
            self._has_work.set()
            return await self._requests[generation]

    async def logprobs(self, tokens: ModelInput, version: int) -> list[float]:
        ints = (await self._files.images.measuring(tokens)).to_ints()
        if fault := self._files.prompt_fault(ints, self.context + 1):
            raise ProblemError(fault)
        return await asyncio.wrap_future(self._thread.submit(self._read, ints, self._versions[version]))

    async def run(self) -> None:
        with self._thread as thread:
            while True:
                self._retire()
                if not self._requests:
                    self._has_work.clear()
                    await self._has_work.wait()
                    continue
                batches: dict[int, list[Generation]] = {}
                for generation in islice(self._requests, self._max_sequences):
                    version = max(self._versions) if generation.pinned is None else generation.pinned
                    batches.setdefault(version, []).append(generation)
                await asyncio.wrap_future(thread.submit(self._step, batches, dict(self._versions)))

    async def _encode_images(self, prompt: list[int]) -> None:
        """One at a time between decode steps, so that replies go on. A fault is the request's, and not the engine's."""
        for image in images_in(prompt):
            if not self._network.vision.has(image):
                async with self._encoding:
                    if not self._network.vision.has(image):
                        await asyncio.wrap_future(self._thread.submit(self._network.vision.encoded, image))

    @torch.inference_mode()
    def _step(self, batches: dict[int, list[Generation]], versions: dict[int, Factors]) -> None:
        for version, generations in batches.items():
            unread: dict[Hashable, list[int]] = {each: each.tokens[-1:] or each.prompt for each in generations}
            with self._lora.using(versions[version]):
                hidden, rows = self._cache.extend(unread, version)
                drawn = draw(self._network.head(hidden), rows, generations)
            for generation, (token, logprob) in zip(generations, drawn, strict=True):
                generation.append(token, logprob, version)

    @torch.inference_mode()
    def _read(self, tokens: list[int], factors: Factors) -> list[float]:
        tokens_T, found = torch.tensor(tokens, device=self._network.device), list[float]()
        with self._lora.using(factors):
            hidden_T_H = self._network.hidden(tokens_T[None], self._network.vision.of(tokens))[0, :-1]
        for hidden, targets in zip(hidden_T_H.split(_READ_ROWS), tokens_T[1:].split(_READ_ROWS), strict=True):
            found += self._network.head(hidden).log_softmax(1).gather(1, targets[:, None].clamp(min=0))[:, 0].tolist()
        return found

    def _retire(self) -> None:
        for generation, future in list(self._requests.items()):
            if generation.stop_reason and not future.done():
                future.set_result(generation.completion())
            if future.done():  # or cancelled
                self._cache.release(generation)
                del self._requests[generation]
