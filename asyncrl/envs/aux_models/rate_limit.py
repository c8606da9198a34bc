"""Spaces the requests to one endpoint, by its configured rate and by the pauses that its server asks for."""

import asyncio
import time


class RateLimiter:
    """Lets requests start in order and evenly spaced, with no burst at the start or after a pause."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self._next_start = 0.0
        self._queue = asyncio.Lock()

    async def wait(self) -> None:
        """Returns when the caller may start its request."""
        async with self._queue:
            while (seconds := self._next_start - time.monotonic()) > 0:  # A pause may begin during the sleep.
                await asyncio.sleep(seconds)
            self._next_start = time.monotonic() + self._interval

    def pause(self, seconds: float) -> None:
        """Holds back every request, including those that are already waiting."""
        self._next_start = max(self._next_start, time.monotonic() + seconds)
