"""Interrupts environment code that blocks the event loop, which no timeout on that loop can do.

A separate process notices that the loop stands still, and sends a signal. The handler runs inside the blocking code, so
it can raise there. If the code does not give way even then, the worker is killed and prints every thread's stack.
"""

import asyncio
import faulthandler
import math
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import IO

from asyncrl.rollout import watchdog_process
from asyncrl.runtime.errors import UserError, is_plumbing

_running_env: ContextVar[str | None] = ContextVar("running_env", default=None)


@contextmanager
def blame_blocking_on(env: str | None) -> Iterator[None]:
    """Marks the code within, and any task that it starts, as this environment's. Code under None is not interrupted."""
    token = _running_env.set(env)
    try:
        yield
    finally:
        _running_env.reset(token)


class Watchdog:
    """Starts the watchdog's process, sends it signs of life, and handles its signals."""

    def __init__(self) -> None:
        self._allowed_seconds = math.inf
        self._pipe: IO[bytes] | None = None
        self._last_interrupted_task = 0

    def allow(self, seconds: float) -> None:
        """Sets how long the event loop may be blocked, with effect at once."""
        self._allowed_seconds = seconds
        self._write_line(str(seconds))

    async def run(self) -> None:
        """Runs until cancelled. It does nothing outside the main thread, where Python handles no signals."""
        if threading.current_thread() is not threading.main_thread():
            return
        signal.signal(watchdog_process.INTERRUPT_SIGNAL, self._interrupt)
        faulthandler.register(watchdog_process.KILL_SIGNAL, file=2, chain=True)
        while True:  # If the process is killed, another takes its place.
            await self._run_process()

    async def _run_process(self) -> None:
        command = [sys.executable, "-I", "-S", watchdog_process.__file__, str(os.getpid())]
        with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True) as process:
            assert process.stdin
            os.set_blocking(process.stdin.fileno(), False)
            self._pipe = process.stdin
            try:
                while process.poll() is None:
                    self._write_line(str(self._allowed_seconds))
                    await asyncio.sleep(watchdog_process.TICK_SECONDS)
            finally:
                process.kill()

    def _write_line(self, line: str) -> None:
        with suppress(OSError, ValueError):  # The process has died, or its pipe is closed.
            if self._pipe:
                self._pipe.write(f"{line}\n".encode())

    def _interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        """Raises inside the blocking code, if that code is an environment's."""
        env = _running_env.get()
        if not env or frame is None:
            return
        location = _user_code_location(frame)
        if location is None:
            return
        # Only a new task counts as progress. One that swallows the error and blocks on runs out of its grace period.
        task = id(asyncio.current_task())
        if task != self._last_interrupted_task:
            self._last_interrupted_task = task
            self._write_line(watchdog_process.STILL_BLOCKED)
        raise UserError(
            f"env.{env} blocked the worker's event loop, at {location}. Await what is slow, or move it into "
            "asyncio.to_thread. If it must block, raise rollout.block_timeout."
        )


def _user_code_location(innermost: FrameType) -> str | None:
    """Returns the outermost line of the running task that is in neither asyncrl nor asyncio."""
    location = None
    for frame, line in traceback.walk_stack(innermost):
        if frame.f_code is asyncio.Handle._run.__code__:  # The event loop entered the task here.
            break
        file = Path(frame.f_code.co_filename)
        if not is_plumbing(file):
            location = f"{file.name} line {line}"
    return location
