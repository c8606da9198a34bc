"""The client that samples from one fixed set of weights."""

import asyncio
import logging
import math
import random
import secrets
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from typing import Any, TypeVar

from asyncrl.client.engines import Engines, Served
from asyncrl.client.futures import APIFuture, SelfFuture, finished
from asyncrl.config.schema import Lora
from asyncrl.engines import Engine, PromptAlternatives
from asyncrl.model_input import as_model_input
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import gather
from asyncrl.session.start import load_matching_adapter
from asyncrl.types import BASE_VERSION, Completion, ModelInput, SamplingParams, StopReason, Truncation
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class SampledSequence:
    """One completion. Its tokens include the stop token."""

    tokens: list[int]
    logprobs: list[float]
    stop_reason: StopReason
    sequence_id: str = field(default_factory=lambda: secrets.token_hex(16), compare=False)


@dataclass(frozen=True)
class SampleResponse:
    """The completions of one prompt, and the prompt's own logprobs if they were asked for."""

    sequences: list[SampledSequence]
    prompt_logprobs: list[float | None] | None = None


class SamplingClient(SelfFuture):
    """Samples from one adapter, or from the base model if `weights` is None.

    Any number of these may exist at once. The adapter is loaded into an engine at the first call, and unloaded when
    the client is garbage-collected. A client gives the engine at most one full batch at a time, so that one with
    thousands of calls does not keep the others waiting for them all.
    """

    def __init__(self, engines: Engines, files: ModelFiles, lora: Lora | None, weights: Future[Adapter] | None) -> None:
        self._engines = engines
        self._files = files
        self._lora = lora
        self._weights = weights
        self._loading: asyncio.Task[tuple[Served, int]] | None = None
        self._sequence_slots = asyncio.Semaphore(engines.max_sequences)

    def sample(
        self,
        prompt: ModelInput,
        num_samples: int,
        sampling_params: SamplingParams,
        include_prompt_logprobs: bool = False,
    ) -> APIFuture[SampleResponse]:
        """Samples completions of a prompt. Each gets its own seed, which is drawn from `sampling_params.seed`."""
        if num_samples < 1:
            raise UserError("num_samples must be at least 1.")
        if not isinstance(sampling_params, SamplingParams):  # It is Tinker's own class.
            sampling_params = SamplingParams(*(getattr(sampling_params, each.name) for each in fields(SamplingParams)))
        if Truncation.of(sampling_params):
            _warn_of_truncation()
        prompt = as_model_input(prompt)
        seeds = random.Random(sampling_params.seed)
        params_G = [replace(sampling_params, seed=seeds.getrandbits(56)) for _ in range(num_samples)]

        async def sample_one(engine: Engine, params: SamplingParams, version: int) -> Completion:
            async with self._sequence_slots:
                return await engine.sample(prompt, params, version)

        async def sample_on(engine: Engine, version: int) -> SampleResponse:
            completions = await gather(sample_one(engine, params, version) for params in params_G)
            if not all(math.isfinite(sum(each.logprobs)) for each in completions):
                raise UserError("The logprobs are not finite: the weights have diverged, or the temperature is tiny.")
            sequences = [SampledSequence(each.tokens, each.logprobs, each.stop_reason) for each in completions]
            if not include_prompt_logprobs:
                return SampleResponse(sequences)
            return SampleResponse(sequences, await self._prompt_logprobs(prompt, engine, version))

        return self._submit(sample_on)

    def compute_logprobs(self, prompt: ModelInput) -> APIFuture[list[float | None]]:
        """Computes each token's logprob given those before it. The first token, and an image's tokens, get None."""
        return self._submit(partial(self._prompt_logprobs, as_model_input(prompt)))

    async def sample_async(
        self,
        prompt: ModelInput,
        num_samples: int,
        sampling_params: SamplingParams,
        include_prompt_logprobs: bool = False,
    ) -> SampleResponse:
        """Returns the result of `sample`. Cancelling this also cancels the sampling."""
        response = self.sample(prompt, num_samples, sampling_params, include_prompt_logprobs)
        return await asyncio.wrap_future(response._future)

    async def compute_logprobs_async(self, prompt: ModelInput) -> list[float | None]:
        """Returns the result of `compute_logprobs`."""
        return await self.compute_logprobs(prompt)

    def get_tokenizer(self) -> Any:
        return self._files.tokenizer

    async def _prompt_logprobs(self, prompt: ModelInput, engine: Engine, version: int) -> list[float | None]:
        prompt = await self._files.images.measure_async(prompt)
        async with self._sequence_slots:
            logprobs = [None, *await engine.logprobs(prompt, version)]
        # An image's tokens are negative.
        return [logprob if token >= 0 else None for token, logprob in zip(prompt.to_ints(), logprobs, strict=True)]

    def _submit(self, action: Callable[[Engine, int], Awaitable[T]]) -> APIFuture[T]:
        """Runs `action(engine, version)` on the engines' event loop, once this client's weights are loaded."""

        # This coroutine refers to `self`, so the weights cannot be unloaded while it runs.
        async def call() -> T:
            if self._loading is None:
                self._loading = asyncio.create_task(self._load())
            served, version = await asyncio.shield(self._loading)
            return await served.call(lambda engine: action(engine, version))

        return APIFuture(self._engines.submit(call()))

    async def _load(self) -> tuple[Served, int]:
        """Loads this client's weights, and returns the engine that holds them and their version there."""
        served = self._engines.served(self._files, self._lora)
        if self._weights is None:
            return served, BASE_VERSION
        adapter = await asyncio.wrap_future(self._weights)
        version = next(served.versions)
        await served.call(lambda engine: engine.load(version, adapter, self._lora))
        finalizer = weakref.finalize(self, _unload, self._engines, served, version)
        finalizer.atexit = False
        self._weights = None  # The engine has its own copy, so this one can be freed.
        return served, version


def open_sampling_client(engines: Engines, files: ModelFiles, path: str) -> SamplingClient:
    """Returns a client that samples from the adapter at `path`."""
    stored = load_matching_adapter(path, files).without_reward_head()
    return SamplingClient(engines, files, stored.lora(files), finished(stored.adapter))


async def prompt_alternatives(
    client: SamplingClient, prompt: ModelInput, top_k: int, watched: Sequence[int]
) -> PromptAlternatives:
    """Returns `Engine.alternatives` under the client's weights. It is no method, since only the server offers it."""

    async def compute(engine: Engine, version: int) -> PromptAlternatives:
        async with client._sequence_slots:
            return await engine.alternatives(prompt, version, top_k, watched)

    return await client._submit(compute)


@cache  # It warns only once.
def _warn_of_truncation() -> None:
    log.warning(
        "With top_k or top_p, logprobs are renormalised over the kept tokens, while a training client scores the whole "
        "vocabulary. Use them to evaluate, and sample without them to train."
    )


def _unload(engines: Engines, served: Served, version: int) -> None:
    with suppress(UserError):  # The engines have been closed already.
        engines.submit(served.call(lambda engine: engine.unload(version)))
