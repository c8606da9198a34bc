"""The models that a process runs for its environments: judges, and other players."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from asyncrl.config.env import OtherModel
from asyncrl.config.services import Placed
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.types import BASE_VERSION, Sampler


async def _no_base(*_: object) -> NoReturn:
    raise UserError("there is no base model here. Name the model.")


@dataclass(frozen=True)
class EngineProvider:
    base: Sampler = field(default_factory=lambda: _no_base)

    @asynccontextmanager
    async def serve(self, files: ModelFiles, settings: OtherModel) -> AsyncIterator[Sampler]:
        """On an embedded engine of its own."""
        from asyncrl.engines.embedded import EmbeddedEngine
        from asyncrl.models.base import pick_device, pick_dtype

        device = pick_device(Placed(device=settings.device))
        arguments = files, pick_dtype("auto", device), device, None, settings.concurrency
        engine = await asyncio.to_thread(EmbeddedEngine, *arguments)
        failure: BaseException | None = None
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(engine.run())
            try:
                yield partial(engine.sample, version=BASE_VERSION)
            except Exception as error:  # raised as it is, and not in a group
                failure = error
            running.cancel()
        if failure:
            raise failure
