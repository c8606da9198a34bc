"""Telling a bad problem, which is skipped, from a broken environment, which stops the run."""

import logging

from asyncrl.types import Problem

log = logging.getLogger(__name__)


class FailureStreaks:
    """Each environment's failed attempts since its last success.

    Failures tend to come back sooner than groups do. So a long streak first only pauses the leasing, and the run
    is broken if it still stands when nothing is left out.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ever = 0
        self._last_reason = ""
        self._streaks: dict[str, list[tuple[str, str]]] = {}

    @property
    def longest(self) -> list[tuple[str, str]]:
        """Each attempt's problem id, and what went wrong."""
        return max(self._streaks.values(), key=len, default=[])

    @property
    def is_long(self) -> bool:
        return len(self.longest) >= self._limit

    def success(self, problem: Problem) -> None:
        self._streaks.pop(problem.env, None)

    def failure(self, problem: Problem, where: str, reason: str, counts: bool = True) -> None:
        if counts:
            self._streaks.setdefault(problem.env, []).append((problem.id, f"{where}: {reason}"))
        repeated, self._last_reason = reason == self._last_reason, reason
        self._ever += 1
        if self._ever <= 3 and not repeated:
            log.warning("%s: %s", where, reason)
        elif self._ever > 3 and self._ever.bit_count() == 1:  # ever more rarely, and without the traceback
            log.warning("%d attempts have failed so far. %s: %s", self._ever, where, reason.rpartition("\n")[2])
