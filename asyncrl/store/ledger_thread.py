"""Runs all of a service's ledger calls on one thread, so that the event loop never waits for SQLite.

Calls run in the order in which they were made. Once one has failed, none of the later ones runs and each raises the
same error. So the disk always holds the decisions up to some moment and none after it, as it does after a crash.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from asyncrl.store.ledger import Ledger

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

    @classmethod
    @asynccontextmanager
    async def open(cls, path: Path) -> AsyncIterator[Self]:
        """Opens the ledger in a new thread.

        On leaving, every call that was queued has run.
        """
        with Ledger.open(path) as ledger, ThreadPoolExecutor(1, "ledger") as executor:
            thread = cls(ledger, executor)
            yield thread
            await thread.flush()

    def submit(self, write: Callable[Concatenate[Ledger, P], None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Queues a write and returns at once. Await `flush` before telling anyone that it is on disk."""
        self._executor.submit(self._run, partial(write, self._ledger, *args, **kwargs))

    async def call(self, function: Callable[Concatenate[Ledger, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns the function's result. It runs even if the caller is cancelled, so that the order has no gap."""
        future = self._executor.submit(self._run, partial(function, self._ledger, *args, **kwargs))
        return await asyncio.shield(asyncio.wrap_future(future))

    async def flush(self) -> None:
        """Waits until every write that has been submitted is on disk."""
        await self.call(lambda ledger: None)

    def _run(self, function: Callable[[], T]) -> T:
        if self._failure is not None:
            raise self._failure
        try:
            return function()
        except Exception as error:
            self._failure = error
            raise
