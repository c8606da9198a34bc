"""Measures how busy an engine is. The learner uses this to tell whether sampling is the bottleneck."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


def saturation(is_cpu: bool, max_sequences: int) -> int:
    """Returns the number of concurrent requests at which an engine counts as fully used.

    One request keeps a CPU busy. A GPU takes as long to decode a few sequences as to decode dozens.
    """
    if is_cpu:
        return 1
    return max(1, max_sequences // 2)


class IdleClock:
    """Adds up the time during which no request is in progress."""

    def __init__(self) -> None:
        self._requests = 0
        self._earlier_seconds = 0.0
        self._idle_since = time.monotonic()

    @property
    def seconds(self) -> float:
        if self._requests:
            return self._earlier_seconds
        return self._earlier_seconds + (time.monotonic() - self._idle_since)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Stops the clock for the length of one request. Requests may overlap."""
        self._earlier_seconds = self.seconds
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._idle_since = time.monotonic()
