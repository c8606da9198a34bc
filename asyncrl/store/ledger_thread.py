"""Runs all of a service's ledger calls on one thread, so that the event loop never waits for SQLite.

Calls run in the order in which they were made. Once one has failed, none of the later ones runs and each raises the
same error. So the disk always holds the decisions up to some moment and none after it, as it does after a crash.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from asyncrl.runtime.tasks import result_of
from asyncrl.store.ledger import Ledger

log = logging.getLogger(__name__)

_LONGEST_PATIENCE = 2_000_000  # SQLite counts it in milliseconds, in 32 bits.
_FIRST_WARNING_SECONDS = 10

P = ParamSpec("P")
T = TypeVar("T")


class LedgerThread:
    """Owns the ledger, and runs the calls on it in order.

    Each method takes a function whose first parameter is the `Ledger`, such as `Ledger.add_version`.
    """

    def __init__(self, ledger: Ledger, executor: Executor) -> None:
        self._ledger = ledger
        self._executor = executor
        self._failure: Exception | None = None
        self._busy_since: float | None = None

    @classmethod
    @asynccontextmanager
    async def open(cls, path: Path) -> AsyncIterator[Self]:
        """Opens the ledger in a new thread.

        On leaving, every call that was queued has run.
        """
        with Ledger.open(path, _LONGEST_PATIENCE) as ledger, ThreadPoolExecutor(1, "ledger") as executor:
            thread = cls(ledger, executor)
            watching = asyncio.create_task(thread._warn_of_long_calls(path))
            try:
                yield thread
                await thread.flush()
            finally:
                watching.cancel()

    def submit(self, write: Callable[Concatenate[Ledger, P], None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Queues a write and returns at once. Await `flush` before telling anyone that it is on disk."""
        self._executor.submit(self._run, partial(write, self._ledger, *args, **kwargs))

    async def call(self, function: Callable[Concatenate[Ledger, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns the function's result. It runs even if the caller is cancelled, so that the order has no gap."""
        future = self._executor.submit(self._run, partial(function, self._ledger, *args, **kwargs))
        return await result_of(future)

    async def flush(self) -> None:
        """Waits until every write that has been submitted is on disk."""
        await self.call(lambda ledger: None)

    def _run(self, function: Callable[[], T]) -> T:
        if self._failure is not None:
            raise self._failure
        self._busy_since = time.monotonic()
        try:
            return function()
        except Exception as error:
            self._failure = error
            raise
        finally:
            self._busy_since = None

    async def _warn_of_long_calls(self, path: Path) -> None:
        warn_after = _FIRST_WARNING_SECONDS
        while True:
            await asyncio.sleep(1)
            waited = time.monotonic() - (self._busy_since or math.inf)
            if waited < _FIRST_WARNING_SECONDS:
                warn_after = _FIRST_WARNING_SECONDS
            elif waited > warn_after:
                warn_after *= 4
                log.warning(
                    "The run has waited %.0f s for %s. If another program has a query open on it, end that query.",
                    waited,
                    path,
                )
