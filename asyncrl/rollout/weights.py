"""The worker's copy of the weights: it follows the learner's latest version, and holds pinned ones while in use."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from asyncrl.engines import Engine
from asyncrl.protocol.messages import Chunk, Fetch, Gone, Published
from asyncrl.rollout.monitor import Observer
from asyncrl.runtime.errors import UserError
from asyncrl.weights import delta
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 5
_CORRUPT_FETCHES = 3


class VersionGone(UserError):
    pass


class WeightReceiver:
    def __init__(self, engine: Engine, ask: Callable[[Fetch], Awaitable[None]], observer: Observer) -> None:
        self._engine, self._ask, self._observer = engine, ask, observer
        self._held: dict[int, Adapter] = {}
        self._users = Counter[int]()
        self._wanted = 0
        self._pinned: list[int] = []
        self._answers = asyncio.Queue[Chunk | Gone](maxsize=4)
        self._fetching = asyncio.Lock()
        self._news, self._loaded = asyncio.Event(), asyncio.Condition()

    @property
    def latest(self) -> int:
        return max(self._held, default=0)

    def hear(self, message: Published | Chunk | Gone) -> None:
        if isinstance(message, Published):
            self._wanted, self._pinned = max(self._wanted, message.version), message.pinned
            self._news.set()
        else:
            with suppress(asyncio.QueueFull):  # answers to questions that were asked twice
                self._answers.put_nowait(message)

    async def follow(self) -> None:
        """Skips the versions that it was too slow for. Every heartbeat's answer wakes it, so no loss can strand it."""
        while True:
            await self._news.wait()
            self._news.clear()
            with suppress(VersionGone):
                await self._obtain(self._wanted)
            for version in list(self._held):
                if version != self.latest and version not in self._pinned and version not in self._users:
                    del self._held[version]
                    await self._engine.unload(version)

    @asynccontextmanager
    async def using(self, version: int, pinned: bool) -> AsyncIterator[int | None]:
        """Waits for exactly this version, or if not pinned for at least it. Gives what to ask the engine for."""
        if not pinned:
            async with self._loaded:
                await self._loaded.wait_for(lambda: self.latest >= version)
            yield None
            return
        self._users[version] += 1
        try:
            await self._obtain(version)
            yield version
        finally:
            self._users -= Counter([version])

    async def _obtain(self, version: int) -> None:
        if version in self._held:
            return
        async with self._fetching:
            if version not in self._held:
                with self._observer.timing("weights_update_seconds"):
                    adapter = await self._fetch(version)
                    await self._engine.load(version, adapter)
                self._held[version] = adapter
        async with self._loaded:
            self._loaded.notify_all()

    async def _fetch(self, version: int) -> Adapter:
        base = self.latest or None
        for _ in range(_CORRUPT_FETCHES):
            last, payload = await self._download(version, base)
            try:
                return await asyncio.to_thread(delta.decode, payload, last.checksum, self._held.get(last.base or 0))
            except delta.CorruptWeights as error:
                log.warning("Version %d did not arrive intact (%s). Asking for a snapshot.", version, error)
                base = None
        raise UserError("The weights never arrive intact. Check this machine's memory, and its asyncrl version.")

    async def _download(self, version: int, base: int | None) -> tuple[Chunk, bytes]:
        """One chunk is asked for at a time, so nothing piles up for a slow worker and heartbeats pass between."""
        payload = bytearray()
        while True:
            chunk = await self._next_chunk(Fetch(version=version, base=base, offset=len(payload)))
            self._observer.meters.add("weights_received_bytes_total", len(chunk.data))
            payload[chunk.offset :], base = chunk.data, chunk.base
            if len(payload) >= chunk.size:
                return chunk, bytes(payload)

    async def _next_chunk(self, fetch: Fetch) -> Chunk:
        """The chunk that was asked for, or the start of a snapshot if the learner has no such base."""
        while True:
            while not self._answers.empty():
                self._answers.get_nowait()
            await self._ask(fetch)
            with suppress(TimeoutError):
                async with asyncio.timeout(_ASK_AGAIN_SECONDS):
                    while True:
                        answer = await self._answers.get()
                        if answer.version != fetch.version:
                            continue
                        if isinstance(answer, Gone):
                            raise VersionGone(f"version {fetch.version} is no longer to be had from the learner.")
                        if (answer.base, answer.offset) in ((fetch.base, fetch.offset), (None, 0)):
                            return answer
