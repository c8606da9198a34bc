"""Sampling outside a training run: one model, with or without an adapter, on an engine of its own."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from asyncrl.config.schema import Lora
from asyncrl.config.services import Rollout
from asyncrl.engines import Engine
from asyncrl.engines.choice import open_engine
from asyncrl.models.device import pick_device, pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import first_cause
from asyncrl.types import BASE_VERSION, Completion, ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)

_ADAPTER_VERSION = 1


@dataclass(frozen=True)
class Policy:
    """A running engine, and the version under which it holds the policy's weights."""

    engine: Engine
    version: int

    async def sample(self, prompt: ModelInput, params: SamplingParams) -> Completion:
        """Samples a completion from the model with its adapter, if it has one."""
        return await self.engine.sample(prompt, params, self.version)

    async def sample_base(self, prompt: ModelInput, params: SamplingParams) -> Completion:
        """Samples a completion from the model without its adapter."""
        return await self.engine.sample(prompt, params, BASE_VERSION)


@dataclass(frozen=True)
class _EngineConfig:
    """The `EngineSettings` that a worker would read from its run's `Config`."""

    model: str
    dtype: str
    lora: Lora
    rollout: Rollout
    max_lag: int
    longest_timeout: float


@asynccontextmanager
async def open_policy(
    model: ModelFiles,
    adapter: Adapter | None = None,
    *,
    rollout: Rollout,
    lora: Lora | None = None,
    dtype: str = "auto",
    context: int = 1,
    max_lag: int = 1,
    longest_timeout: float = 0.0,
    log_level: int = logging.INFO,
) -> AsyncIterator[Policy]:
    """Starts an engine for `model`, loads `adapter`, and stops the engine when the block ends.

    If the engine fails, the block is cancelled and the engine's error is raised. No error comes in an `ExceptionGroup`.

    Args:
        rollout: Which engine to use, and on which device.
        lora: The shape of the adapters that will be loaded. Leave it out to sample only from the base model.
        context: The number of tokens that a sequence needs. An engine that takes fewer is refused.
        max_lag: As in a run's config. It only sets how many adapters SGLang holds at once.
        longest_timeout: The longest that an episode may take, in seconds. SGLang is given that long for a request.
        log_level: The level at which the engine's messages are logged.
    """
    if adapter is not None and lora is None:
        raise ValueError("an adapter needs the `lora` settings that it was trained with")
    if dtype == "auto":
        dtype = pick_dtype(dtype, pick_device(rollout), model.config)
    config = _EngineConfig(model.name, dtype, lora or Lora(), rollout, max_lag, longest_timeout)
    run_id = secrets.token_hex(4)
    report = partial(log.log, log_level, "%s")
    engine = await asyncio.to_thread(open_engine, config, model, run_id, report, base_only=lora is None)
    try:
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(engine.run())
            await engine.ready(context)
            version = BASE_VERSION
            if adapter is not None:
                version = _ADAPTER_VERSION
                await engine.load(version, adapter)
            yield Policy(engine, version)
            running.cancel()
    except ExceptionGroup as errors:
        raise first_cause(errors) from None
