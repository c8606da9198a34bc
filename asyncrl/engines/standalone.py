"""Runs an engine outside a training run."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from asyncrl.config.schema import EngineSettings, Lora
from asyncrl.config.services import Rollout
from asyncrl.engines import Engine
from asyncrl.engines.choice import open_engine
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import first_cause

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineConfig:
    """Its settings, where there is no `Config`."""

    model: str
    dtype: str
    lora: Lora
    rollout: Rollout
    max_lag: int = 1  # which only sets how many adapters SGLang holds at once
    longest_timeout: float = 0.0


@asynccontextmanager
async def running_engine(
    settings: EngineSettings, files: ModelFiles, context: int = 1, level: int = logging.INFO
) -> AsyncIterator[Engine]:
    """Runs an engine during the block, which fails if the engine does. `level` is the log level of its messages."""
    engine = await asyncio.to_thread(open_engine, settings, files, secrets.token_hex(4), partial(log.log, level, "%s"))
    try:
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(engine.run())
            await engine.ready(context)
            yield engine
            running.cancel()
    except ExceptionGroup as errors:
        raise first_cause(errors) from None
