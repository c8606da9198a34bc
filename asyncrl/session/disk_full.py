"""Waits out a full disk."""

import asyncio
import logging
import time
from pathlib import Path

from asyncrl.monitoring.health import Health
from asyncrl.runtime.tasks import first_of
from asyncrl.store.disk_space import has_space

log = logging.getLogger(__name__)

_MARGIN_BYTES = 4 << 20
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0
_POLL_SECONDS = 2
_REMINDER_SECONDS = 600


class DiskFullWaiter:
    """If the disk fills again soon after a wait, the space was not enough. Each wait is then twice the last."""

    def __init__(self, folder: Path, health: Health) -> None:
        self._folder = folder
        self._health = health
        self._pause = _FIRST_PAUSE_SECONDS
        self._last_end: float | None = None

    async def wait(self, error: BaseException, needed_bytes: int) -> None:
        """Returns once a file of that size can be written."""
        if self._last_end is not None and time.monotonic() - self._last_end < _LONGEST_PAUSE_SECONDS:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        else:
            self._pause = _FIRST_PAUSE_SECONDS
        await first_of(self._report_health(), self._until_space(error, needed_bytes + _MARGIN_BYTES))
        self._last_end = time.monotonic()

    async def _until_space(self, error: BaseException, size: int) -> None:
        while True:
            log.warning(
                "The disk of %s is full (%s). Nothing is lost, and the run goes on by itself once %d MB are free.",
                self._folder,
                getattr(error, "strerror", None) or error,
                size // 10**6 + 1,
            )
            next_reminder = time.monotonic() + _REMINDER_SECONDS
            await asyncio.sleep(self._pause)
            while time.monotonic() < next_reminder:
                if await asyncio.to_thread(has_space, self._folder, size):
                    log.info("The disk was full, and has room again.")
                    return
                await asyncio.sleep(_POLL_SECONDS)

    async def _report_health(self) -> None:
        self._health.not_ready = "its disk is full."
        while True:
            self._health.beat("room on its disk")
            await asyncio.sleep(0.5)
