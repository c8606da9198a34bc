"""How long an engine has had nothing to sample, and when it has enough."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


def saturation(is_cpu: bool, max_sequences: int) -> int:
    """A CPU is busy with any request. A GPU decodes a few sequences no faster than it does dozens."""
    return 1 if is_cpu else max(1, max_sequences // 2)


class IdleClock:
    def __init__(self) -> None:
        self._requests = 0
        self._before, self._since = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        return self._before + (0.0 if self._requests else time.monotonic() - self._since)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._before = self.seconds
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._since = time.monotonic()
