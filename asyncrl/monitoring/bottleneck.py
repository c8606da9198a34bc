"""What holds a run back, and how many workers it could use. No I/O, and no clock of its own.

More workers help only while the learner waits and those that it has are full. If both sides wait, what is missing is
problems in flight, which `max_lag` bounds.
"""

import math
from dataclasses import astuple, dataclass
from typing import Literal, TypeAlias

Bottleneck: TypeAlias = Literal["workers", "learner", "data", "max_lag"]

_MEMORY_SECONDS, _MEMORY_STEPS = 30.0, 3
_HARDLY = 0.15  # of its time, that a learner waits
_FULL = 0.75


@dataclass(frozen=True)
class TimeShares:
    """Of the time: the learner waited for groups; it did with no problem to hand out; the workers were full."""

    waiting: float = 0.0
    without_data: float = 0.0
    full: float = 0.0

    def bottleneck(self, could_use_more: bool) -> Bottleneck:
        """`could_use_more` is whether another worker would get a problem."""
        if self.without_data > max(_HARDLY, self.waiting / 2):
            return "data"
        if self.waiting < _HARDLY:
            return "learner"
        return "workers" if self.full >= _FULL and could_use_more else "max_lag"


class BottleneckEstimator:
    """The shares over about the last few steps."""

    def __init__(self, window: int) -> None:
        """`window` is how many problems may be in flight."""
        self._window, self._seconds = window, 0.0
        self.shares, self.step_seconds = TimeShares(), 0.0

    def note(self, seconds: float, now: TimeShares) -> None:
        self._seconds = seconds + self._seconds * math.exp(
            -seconds / max(_MEMORY_SECONDS, _MEMORY_STEPS * self.step_seconds)
        )
        weight = seconds / self._seconds if self._seconds else 0.0
        pairs = zip(astuple(self.shares), astuple(now), strict=True)
        self.shares = TimeShares(*(old + weight * (new - old) for old, new in pairs))

    def bottleneck(self, workers: int) -> Bottleneck:
        cause = self.shares.bottleneck(workers < self._window)
        return cause if workers or cause == "data" else "workers"

    def workers_wanted(self, workers: int) -> int:
        """At most twice as many at a time, since a new one takes a while to show its effect."""
        match self.bottleneck(workers):
            case "workers":
                enough = math.ceil(workers / max(0.5, 1 - self.shares.waiting))
                return max(1, min(enough, self._window))
            case "max_lag":
                return min(workers, self._window)
            case _:
                return max(1, min(workers, math.ceil(workers * self.shares.full / _FULL)))
