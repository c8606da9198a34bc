"""The engines of a `ServiceClient`. They run on an event loop of their own, so that a plain script can use them too."""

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
from asyncrl.engines.choice import takes_adapter
from asyncrl.engines.policy import open_policy
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.runtime.tasks import first_of

T = TypeVar("T")

_CLOSE_SECONDS = 30
CLOSED_MESSAGE = "The ServiceClient has been closed."


class Served:
    """One engine, which starts in the background. Once it has failed or been closed, every call raises the reason."""

    def __init__(self, files: ModelFiles, lora: Lora, dtype: str, rollout: Rollout, adapters: int) -> None:
        self.files = files
        self.lora = lora
        self.versions = count(1)  # Gives each adapter that is loaded a version of its own.
        self._engine = asyncio.Future[Engine]()
        self._task = asyncio.create_task(self._run(dtype, rollout, adapters))

    async def call(self, action: Callable[[Engine], Awaitable[T]]) -> T:
        """Waits for the engine to start, and returns `action(engine)`."""

        async def act_when_ready() -> T:
            engine = await asyncio.shield(self._engine)
            return await action(engine)

        result: T = await first_of(self.raise_when_stopped(), act_when_ready())
        return result

    def close(self) -> None:
        self._task.cancel()

    async def raise_when_stopped(self) -> None:
        raise await asyncio.shield(self._task)

    async def _run(self, dtype: str, rollout: Rollout, adapters: int) -> BaseException:
        """Runs the engine until it fails or is closed, and returns the error that calls should then raise."""
        try:
            async with open_policy(
                self.files, lora=self.lora, dtype=dtype, rollout=rollout, max_lag=adapters
            ) as policy:
                self._engine.set_result(policy.engine)
                return await asyncio.Future[BaseException]()  # It never completes.
        except asyncio.CancelledError:
            return UserError(CLOSED_MESSAGE)
        except Exception as error:
            return first_cause(error)


class Engines:
    """Holds an engine for each model that has been sampled from, and the thread that runs them."""

    def __init__(self, dtype: str, rollout: Rollout, adapters: int = 1) -> None:
        """`adapters` is about how many are sampled from at once. SGLang reserves memory for three more."""
        self.max_sequences = rollout.max_sequences
        self._adapters = adapters
        self._dtype = dtype
        self._rollout = rollout
        self._engines: list[Served] = []
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="engines", daemon=True).start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedules a coroutine on the engines' event loop. Any thread may call this."""
        if self._is_closed:
            coroutine.close()
            raise UserError(CLOSED_MESSAGE)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def served(self, files: ModelFiles, lora: Lora | None) -> Served:
        """Returns the engine for a model and an adapter shape, starting it if need be. Call it on the engines' loop.

        A model's adapters share an engine, unless one is larger than SGLang was started for. With no `lora` any of the
        model's engines will do, since each has the base model.
        """
        for engine in self._engines:
            if engine.files is files and (lora is None or takes_adapter(self._rollout, files, engine.lora, lora)):
                return engine
        engine = Served(files, lora or Lora(), self._dtype, self._rollout, self._adapters)
        self._engines.append(engine)
        return engine

    def close(self) -> None:
        """Stops the engines and their event loop. Calls that are still running fail."""
        if self._is_closed:
            return
        closing = self.submit(self._close_engines())
        self._is_closed = True
        with suppress(TimeoutError):
            closing.result(_CLOSE_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _close_engines(self) -> None:
        for engine in self._engines:
            engine.close()
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*other_tasks, return_exceptions=True)
        self._engines.clear()
