"""Results that are still to come."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from functools import wraps
from typing import Any, Generic, ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class APIFuture(Generic[T]):
    def __init__(self, future: Future[T]) -> None:
        self._future = future

    def result(self, timeout: float | None = None) -> T:
        return self._future.result(timeout)

    async def result_async(self, timeout: float | None = None) -> T:
        """Giving up the wait does not take the call back, since later calls count on it."""
        async with asyncio.timeout(timeout):
            return await asyncio.shield(asyncio.wrap_future(self._future))

    def __await__(self) -> Generator[Any, None, T]:
        return self.result_async().__await__()


class Ready:
    """Some of Tinker's releases give a client, and others a future of one. This is both."""

    def result(self, timeout: float | None = None) -> Self:
        return self

    async def result_async(self, timeout: float | None = None) -> Self:
        return self


def queued(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The async form of a method that only queues its work."""

    @wraps(method)
    async def call(*arguments: P.args, **named: P.kwargs) -> T:
        return method(*arguments, **named)

    return call


def in_a_thread(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The async form of a method that takes a while."""

    @wraps(method)
    async def call(*arguments: P.args, **named: P.kwargs) -> T:
        return await asyncio.to_thread(method, *arguments, **named)

    return call
