"""Helpers that run coroutines and threads concurrently, and leave no task running when they return or raise."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from asyncrl.runtime.errors import as_ordinary, first_cause

T = TypeVar("T")
Item = TypeVar("Item")


async def first_of(*waits: Coroutine[Any, Any, Any]) -> Any:
    """Returns the result of whichever coroutine ends first, and cancels the others.

    If several end together, the earliest argument wins. A failure is raised as it is, not in an `ExceptionGroup`.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(wait) for wait in waits]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return min(done, key=tasks.index).result()


async def gather(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Returns the results of concurrent calls, in order. The first failure cancels the rest and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except ExceptionGroup as errors:
        raise first_cause(errors) from None
    return [task.result() for task in tasks]


async def map_bounded(
    function: Callable[[Item], Awaitable[T]],
    items: Iterable[Item],
    *,
    limit: int,
    on_error: Callable[[Item, Exception], None] | None = None,
    on_result: Callable[[T], None] | None = None,
) -> list[T]:
    """Returns `function(item)` for each item, in the items' order, with at most `limit` calls running at once.

    `items` is read lazily. An item whose call fails is passed to `on_error` with the exception, and has no result.
    If there is no `on_error`, or a callback raises, the other calls are cancelled and the error is raised as it is.

    With `on_result`, the results are streamed to it in the items' order, and the returned list is empty. A result that
    waits for an earlier one then counts towards `limit`, so memory stays bounded however many items there are.
    """
    numbered_items = enumerate(items)
    slots = asyncio.Semaphore(limit)
    finished: dict[int, list[T]] = {}  # By position: the item's one result, or none if it failed.
    next_to_stream = 0

    async def call(item: Item) -> list[T]:
        try:
            return [await function(item)]
        except Exception as error:
            if on_error is None:
                raise
            on_error(item, error)
            return []

    async def work() -> None:
        nonlocal next_to_stream
        for position, item in numbered_items:
            if on_result is None:
                finished[position] = await call(item)
                continue
            await slots.acquire()
            finished[position] = await call(item)
            while next_to_stream in finished:
                for result in finished.pop(next_to_stream):
                    on_result(result)
                next_to_stream += 1
                slots.release()

    await gather(work() for _ in range(limit))
    return [result for position in sorted(finished) for result in finished[position]]


async def run_in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Runs `function` in a thread, like `asyncio.to_thread`, except that a cancellation waits for the thread to end.

    The cleanup that follows a cancellation therefore never races with the function.
    """
    future = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with suppress(Exception):
            await future
        raise


async def result_of(future: Future[T]) -> T:
    """Waits for a thread's future. If the wait is cancelled, the work goes on, and a later error stays in `future`.

    With `asyncio.shield`, asyncio would log that error with a traceback, as one that nobody has handled.
    """
    wrapped = asyncio.wrap_future(future)
    wrapped.add_done_callback(lambda _: wrapped.cancelled() or wrapped.exception())
    await asyncio.wait([wrapped])
    return wrapped.result()


async def call_user_function(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Calls a user's function, async or not, without blocking the event loop.

    A plain function gets a daemon thread of its own. If the call is cancelled, the thread is interrupted at the
    function's next line of Python. One that never gets there holds up neither other calls nor the process's exit.
    """
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    future = Future[Any]()
    future.set_running_or_notify_cancel()

    # This keeps the thread from ending, and its id from being reused, while it is interrupted.
    may_end = threading.Lock()

    def run() -> None:
        with suppress(_Interrupted):
            try:
                future.set_result(function(**arguments))
            except _Interrupted:
                raise
            except BaseException as error:
                is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if is_ordinary else as_ordinary(error))
            with may_end:
                pass

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        result = await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        with may_end:
            if not future.done():
                _interrupt(thread)
        raise
    if inspect.isawaitable(result):
        return await result
    return result


class _Interrupted(BaseException):
    """Raised in the thread of a user's function whose result is no longer wanted."""


def _interrupt(thread: threading.Thread) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Interrupted))
