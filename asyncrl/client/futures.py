"""The futures that the clients return, and the wrappers that give a method its `_async` form."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from functools import wraps
from typing import Any, Generic, ParamSpec, Self, TypeVar

from asyncrl.runtime.tasks import result_of

P = ParamSpec("P")
T = TypeVar("T")


class APIFuture(Generic[T]):
    """The result of a call that runs in the background. Call `result()`, or await it."""

    def __init__(self, future: Future[T]) -> None:
        self._future = future

    def result(self, timeout: float | None = None) -> T:
        """Blocks until the call has finished, and returns its result or raises its error."""
        return self._future.result(timeout)

    async def result_async(self, timeout: float | None = None) -> T:
        """Waits for the call's result. A timeout or a cancellation leaves the call running: later ones depend on it."""
        async with asyncio.timeout(timeout):
            return await result_of(self._future)

    def __await__(self) -> Generator[Any, None, T]:
        return self.result_async().__await__()


class SelfFuture:
    """Makes a client act as a finished future of itself.

    Some of Tinker's releases return a client where others return a future of one. Code for either works with this.
    """

    def result(self, timeout: float | None = None) -> Self:
        return self

    async def result_async(self, timeout: float | None = None) -> Self:
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.result_async().__await__()


def finished(value: T) -> Future[T]:
    """Returns a future that has this result already."""
    future = Future[T]()
    future.set_result(value)
    return future


def async_inline(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Returns the async form of a method that only queues its work, and so can run on the event loop."""

    @wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return method(*args, **kwargs)

    return call


def async_in_thread(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Returns the async form of a method that blocks, which runs it in a thread."""

    @wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, *args, **kwargs)

    return call
