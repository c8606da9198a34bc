"""Telling a bad problem, which is skipped, from a broken run, which is stopped."""

import logging

log = logging.getLogger(__name__)


class FailureStreak:
    """The failed attempts since the last success.

    Failures tend to come back sooner than groups do. So a long streak first only pauses the leasing, and the run
    is broken if it still stands when nothing is left out.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ever = 0
        self.ids: list[str] = []
        self.last_reason = ""

    @property
    def is_long(self) -> bool:
        return len(self.ids) >= self._limit

    def success(self) -> None:
        self.ids = []

    def failure(self, id: str, where: str, reason: str) -> None:
        repeated = self.last_reason.endswith(reason)
        self.ids.append(id)
        self.last_reason = f"{where}: {reason}"
        self._ever += 1
        if self._ever <= 3 and not repeated:
            log.warning("%s", self.last_reason)
        elif self._ever > 3 and self._ever.bit_count() == 1:  # ever more rarely, and without the traceback
            log.warning("%d attempts have failed so far. %s: %s", self._ever, where, reason.rpartition("\n")[2])
