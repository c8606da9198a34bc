"""A full disk. The learner treats it as a crash that it waits out: it takes nothing in, and then resumes."""

import asyncio
import logging
import time
from pathlib import Path

from asyncrl.monitoring.health import Health
from asyncrl.protocol.messages import Goodbye, Paused
from asyncrl.protocol.sockets import LearnerSocket
from asyncrl.runtime.tasks import first_of
from asyncrl.store.disk_space import has_space

log = logging.getLogger(__name__)

_MARGIN_BYTES = 4 << 20
_LONGEST_PAUSE_SECONDS = 60
_REMINDER_SECONDS = 600


class Outages:
    """Outages in quick succession mean that the room was not enough, so each then lasts longer than the last."""

    def __init__(self, folder: Path, socket: LearnerSocket, health: Health) -> None:
        self._folder, self._socket, self._health = folder, socket, health
        self._pause, self._last_end = 0.0, 0.0

    async def wait_for_room(self, error: BaseException, needed: int, stop: asyncio.Event) -> None:
        is_soon = time.monotonic() - self._last_end < _LONGEST_PAUSE_SECONDS
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS) if is_soon and self._pause else 1
        await first_of(stop.wait(), self._answer(), self._beat(), self._room(error, needed + _MARGIN_BYTES))
        self._last_end = time.monotonic()

    async def _room(self, error: BaseException, size: int) -> None:
        while True:
            log.warning(
                "The disk of %s is full (%s). Nothing is lost: no group is acknowledged, and the run goes on by itself "
                "once %d MB are free.",
                *(self._folder, getattr(error, "strerror", None) or error, size // 10**6 + 1),
            )
            reminder = time.monotonic() + _REMINDER_SECONDS
            await asyncio.sleep(self._pause)
            while time.monotonic() < reminder:
                if await asyncio.to_thread(has_space, self._folder, size):
                    return log.info("The disk was full, and has room again.")
                await asyncio.sleep(2)

    async def _beat(self) -> None:
        self._health.not_ready = "its disk is full."
        while True:
            self._health.beat("room on its disk")
            await asyncio.sleep(0.5)

    async def _answer(self) -> None:
        while True:
            worker, message = await self._socket.receive()
            if not isinstance(message, Goodbye):
                self._socket.send(worker, Paused(reason="its disk is full"))
