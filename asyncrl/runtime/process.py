"""How a long-running command is stopped: by a signal, or by the end of the launcher that started it.

A launcher's child holds one end of a socket pair, its lifeline, which closes however the launcher dies. Stopping is
asked for through an event, and enforced from a thread, because the user's code may be blocking the event loop.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType

log = logging.getLogger(__name__)


COMMAND = sys.executable, "-P", "-m", "asyncrl"
LIFELINE = "ASYNCRL_LIFELINE"
SUPERVISED = "ASYNCRL_SUPERVISED"  # set for a process that is started again if it crashes
ADDRESS_FOLLOWS = "(address on stdin)"  # how a launcher starts a worker before the learner listens
STOP_SECONDS = 20
CRASHED = 3  # the exit status for an error that nobody foresaw


class Stopping:
    """Made on the event loop. The process ends `seconds` after a request at the latest, or on a second Ctrl-C."""

    def __init__(self, seconds: float) -> None:
        self.requested = asyncio.Event()
        self.interrupted = False
        self.children: set[int] = set()  # process groups that a forced end takes along
        self._loop = asyncio.get_running_loop()
        self._asked = threading.Lock()
        self._deadline = threading.Timer(seconds, self._exit_now)
        self._deadline.daemon = True
        descriptor = os.environ.pop(LIFELINE, None)
        self._lifeline = socket.socket(fileno=int(descriptor)) if descriptor else None
        if self._lifeline:
            self._lifeline.set_inheritable(False)
            threading.Thread(target=self._watch, args=[self._lifeline], daemon=True).start()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                signal.signal(number, self._on_signal)

    def tell_launcher(self, text: str) -> None:
        if self._lifeline:
            with suppress(OSError):
                self._lifeline.sendall(text.encode())

    def _watch(self, lifeline: socket.socket) -> None:
        with suppress(OSError):
            lifeline.recv(1)
        self._request()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self.interrupted:
                self._exit_now()
            self.interrupted = True
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(log.info, "Stopping. Ctrl-C again stops at once.")
        self._request()

    def _exit_now(self) -> None:
        for group in list(self.children):
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        os._exit(130 if self.interrupted else 1)

    def _request(self) -> None:
        if not self._asked.acquire(blocking=False):
            return
        self._deadline.start()
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self.requested.set)


def ending(status: int) -> str:
    """How a process ended, in words."""
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, as happens when memory runs out"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota, if it has one
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(allowed, int(quota) // int(period)))
    return allowed
