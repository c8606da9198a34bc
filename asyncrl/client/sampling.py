"""Sampling from one fixed set of weights."""

import asyncio
import random
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from asyncrl.client.engines import Engines, Served
from asyncrl.client.futures import APIFuture, Ready
from asyncrl.config.schema import Lora
from asyncrl.engines import Engine
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import gather
from asyncrl.types import BASE_VERSION, ModelInput, SamplingParams, StopReason, as_model_input
from asyncrl.weights.adapter import Adapter

T = TypeVar("T")


@dataclass(frozen=True)
class SampledSequence:
    tokens: list[int]  # with the stop token
    logprobs: list[float]
    stop_reason: StopReason


@dataclass(frozen=True)
class SampleResponse:
    sequences: list[SampledSequence]
    prompt_logprobs: list[float | None] | None = None


class SamplingClient(Ready):
    """Any number may be alive. Its weights leave the engine when nothing refers to it any more."""

    def __init__(self, engines: Engines, files: ModelFiles, lora: Lora | None, weights: Future[Adapter] | None) -> None:
        self._engines, self._files, self._lora, self._weights = engines, files, lora, weights
        self._loading: asyncio.Task[tuple[Served, int]] | None = None

    def sample(
        self,
        prompt: ModelInput,
        num_samples: int,
        sampling_params: SamplingParams,
        include_prompt_logprobs: bool = False,
    ) -> APIFuture[SampleResponse]:
        if num_samples < 1:
            raise UserError("num_samples must be at least 1.")
        prompt, seeds = as_model_input(prompt), random.Random(sampling_params.seed)
        params_G = [replace(sampling_params, seed=seeds.getrandbits(56)) for _ in range(num_samples)]

        async def sample(engine: Engine, version: int) -> SampleResponse:
            replies = await gather(engine.sample(prompt, params, version) for params in params_G)
            read = await self._logprobs(prompt, engine, version) if include_prompt_logprobs else None
            return SampleResponse([SampledSequence(r.tokens, r.logprobs, r.stop_reason) for r in replies], read)

        return self._submit(sample)

    def compute_logprobs(self, prompt: ModelInput) -> APIFuture[list[float | None]]:
        """Of each token after those before it: None for the first, and for an image's."""
        return self._submit(partial(self._logprobs, as_model_input(prompt)))

    async def sample_async(
        self,
        prompt: ModelInput,
        num_samples: int,
        sampling_params: SamplingParams,
        include_prompt_logprobs: bool = False,
    ) -> SampleResponse:
        return await asyncio.wrap_future(
            self.sample(prompt, num_samples, sampling_params, include_prompt_logprobs)._future
        )

    async def compute_logprobs_async(self, prompt: ModelInput) -> list[float | None]:
        return await self.compute_logprobs(prompt)

    def get_tokenizer(self) -> Any:
        return self._files.tokenizer

    async def _logprobs(self, prompt: ModelInput, engine: Engine, version: int) -> list[float | None]:
        prompt = await self._files.images.measuring(prompt)
        found = zip(prompt.to_ints(), [None, *await engine.logprobs(prompt, version)], strict=True)
        return [logprob if token >= 0 else None for token, logprob in found]

    def _submit(self, action: Callable[[Engine, int], Awaitable[T]]) -> APIFuture[T]:
        async def call() -> T:  # it refers to the client, whose weights so outlast it
            self._loading = self._loading or asyncio.create_task(self._load())
            served, version = await asyncio.shield(self._loading)
            return await served.call(lambda engine: action(engine, version))

        return APIFuture(self._engines.submit(call()))

    async def _load(self) -> tuple[Served, int]:
        served = self._engines.served(self._files, self._lora)
        if self._weights is None:
            return served, BASE_VERSION
        adapter, version = await asyncio.wrap_future(self._weights), next(served.versions)
        await served.call(lambda engine: engine.load(version, adapter))
        weakref.finalize(self, _unload, self._engines, served, version).atexit = False
        self._weights = None
        return served, version


def _unload(engines: Engines, served: Served, version: int) -> None:
    with suppress(UserError):  # they are closed
        engines.submit(served.call(lambda engine: engine.unload(version)))
