"""Ending an environment's code that blocks the event loop, which no timeout on that loop can.

A sentinel notices that the loop stands still, and sends a signal. The handler runs inside the blocking code, so it can
raise there. Code that does not yield even to that ends the worker, with every thread's stack.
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
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import IO

from asyncrl.rollout import sentinel
from asyncrl.runtime.errors import UserError, is_plumbing

_playing: ContextVar[str | None] = ContextVar("playing", default=None)


@contextmanager
def playing(env: str | None) -> Iterator[None]:
    """Marks what runs within, in any task that it starts too, as that environment's code."""
    token = _playing.set(env)
    try:
        yield
    finally:
        _playing.reset(token)


class Watchdog:
    def __init__(self) -> None:
        self._seconds = math.inf
        self._pipe: IO[bytes] | None = None
        self._interrupted = 0

    def allow(self, seconds: float) -> None:
        self._seconds = seconds
        self._tell(str(seconds))

    async def run(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        signal.signal(sentinel.INTERRUPT, self._interrupt)
        faulthandler.register(sentinel.END, file=2, chain=True)
        while True:  # again, should the sentinel be killed
            command = [sys.executable, "-I", "-S", sentinel.__file__, str(os.getpid())]
            with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True) as process:
                assert process.stdin
                os.set_blocking(process.stdin.fileno(), False)
                self._pipe = process.stdin
                try:
                    while process.poll() is None:
                        self._tell(str(self._seconds))
                        await asyncio.sleep(sentinel.TICK_SECONDS)
                finally:
                    process.kill()

    def _tell(self, line: str) -> None:
        with suppress(OSError, ValueError):
            if self._pipe:
                self._pipe.write(f"{line}\n".encode())

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if (env := _playing.get()) and frame and (place := _place(frame)):
            fault = (
                f"env.{env} blocked the worker's event loop, at {place}. Await what is slow, or move it into "
                "asyncio.to_thread. If it must block, raise rollout.block_timeout."
            )
            if (task := id(asyncio.current_task())) != self._interrupted:
                self._interrupted = task
                self._tell("+")
            raise UserError(fault)


def _place(frame: FrameType) -> str | None:
    """The outermost line of the running task that is neither ours nor asyncio's."""
    stack = takewhile(lambda each: each[0].f_code is not asyncio.Handle._run.__code__, traceback.walk_stack(frame))
    theirs = [(Path(each.f_code.co_filename), line) for each, line in stack]
    return next((f"{file.name} line {line}" for file, line in reversed(theirs) if not is_plumbing(file)), None)
