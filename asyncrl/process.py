"""How a long-running command is stopped: by a signal, or by the end of the launcher that started it.

A launcher's child holds one end of a socket pair, its lifeline, which closes however the launcher dies. Stopping is
asked for through an event, and enforced from a thread, because the user's code may be blocking the event loop.
"""

import asyncio
import os
import signal
import socket
import threading
from contextlib import suppress
from types import FrameType

LIFELINE = "ASYNCRL_LIFELINE"
STOP_SECONDS = 20


class Stopping:
    """Made on the event loop. The process ends `seconds` after a request at the latest, or on a second Ctrl-C."""

    def __init__(self, seconds: float) -> None:
        self.requested = asyncio.Event()
        self.interrupted = False
        self._loop = asyncio.get_running_loop()
        self._deadline = threading.Timer(seconds, os._exit, [1])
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
                os._exit(130)
            self.interrupted = True
        self._request()

    def _request(self) -> None:
        with suppress(RuntimeError):  # it was asked before, or the loop has ended
            self._deadline.start()
            self._loop.call_soon_threadsafe(self.requested.set)
