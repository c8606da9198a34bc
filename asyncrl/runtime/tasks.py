"""Waiting for several things, or for a thread, so that nothing is left running unseen."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from asyncrl.runtime.errors import as_ordinary, first_cause

T = TypeVar("T")


async def first_of(*waits: Coroutine[Any, Any, Any]) -> Any:
    """The result of whichever ends first. The others are cancelled."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(wait) for wait in waits]
            done, waiting = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in waiting:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return min(done, key=tasks.index).result()


async def gather(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure ends the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except ExceptionGroup as errors:
        raise first_cause(errors) from None
    return [task.result() for task in tasks]


async def run_in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """As `asyncio.to_thread`, but a cancellation waits for the thread, so that what comes next does not meet it."""
    running = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with suppress(Exception):
            await running
        raise


async def call_user_function(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """A user's function, async or not. A plain one has a thread of its own, which no other waits for, nor the exit."""
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    future = Future[Any]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(**arguments))
        except BaseException as error:
            is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if is_ordinary else as_ordinary(error))

    threading.Thread(target=run, daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result
