"""Writing large files behind the training loop's back."""

import asyncio
from collections.abc import Callable


class Saver:
    """Of each kind only the newest waits, so a slow disk costs neither time nor ever more memory."""

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[], None]] = {}
        self._has_work, self._done = asyncio.Event(), asyncio.Event()
        self._done.set()

    def submit(self, kind: str, write: Callable[[], None]) -> None:
        self._waiting[kind] = write
        self._done.clear()
        self._has_work.set()

    async def flush(self) -> None:
        await self._done.wait()

    async def run(self) -> None:
        while await self._has_work.wait():
            while self._waiting:
                await asyncio.to_thread(self._waiting.pop(next(iter(self._waiting))))
            self._has_work.clear()
            self._done.set()
