"""The engines of a `ServiceClient`, on an event loop of their own, so that a plain script can use them too."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from asyncrl.config.schema import Lora
from asyncrl.config.services import Rollout
from asyncrl.engines import Engine
from asyncrl.engines.standalone import EngineConfig, running_engine
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.runtime.tasks import first_of

T = TypeVar("T")

_CLOSING_SECONDS = 30


class Served:
    """One engine. It starts when it is first used, and if it fails so does every call."""

    def __init__(self, settings: EngineConfig, files: ModelFiles) -> None:
        self.settings, self.files, self.versions = settings, files, count(1)
        self._engine, self.task = asyncio.Future[Engine](), asyncio.create_task(self._run())

    async def call(self, action: Callable[[Engine], Awaitable[T]]) -> T:
        async def when_ready() -> T:
            return await action(await asyncio.shield(self._engine))

        result: T = await first_of(self._failure(), when_ready())
        return result

    async def _failure(self) -> None:
        raise await asyncio.shield(self.task)

    async def _run(self) -> BaseException:
        try:
            async with running_engine(self.settings, self.files) as engine:
                self._engine.set_result(engine)
                return await asyncio.Future[BaseException]()
        except asyncio.CancelledError:
            return UserError("The ServiceClient has been closed.")
        except Exception as error:
            return first_cause(error)


class Engines:
    def __init__(self, dtype: str, rollout: Rollout) -> None:
        self._dtype, self._rollout, self._served = dtype, rollout, list[Served]()
        self._loop, self._is_closed = asyncio.new_event_loop(), False
        threading.Thread(target=self._loop.run_forever, name="engines", daemon=True).start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._is_closed:
            work.close()
            raise UserError("The ServiceClient has been closed.")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def served(self, files: ModelFiles, lora: Lora | None) -> Served:
        """On the loop. Adapters of one shape share an engine, and any engine has the base model."""
        for served in self._served:
            if served.files is files and lora in (None, served.settings.lora):
                return served
        self._served.append(Served(EngineConfig(files.name, self._dtype, lora or Lora(), self._rollout), files))
        return self._served[-1]

    def close(self) -> None:
        async def end() -> None:
            for served in self._served:
                served.task.cancel()
            await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
            self._served.clear()

        if not self._is_closed:
            ending, self._is_closed = self.submit(end()), True
            with suppress(TimeoutError):
                ending.result(_CLOSING_SECONDS)
            self._loop.call_soon_threadsafe(self._loop.stop)
