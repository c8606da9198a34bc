"""Downloads policy versions from the learner, and loads them into the engine."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from asyncrl.engines import Engine
from asyncrl.monitoring.metrics_sink import MetricsSink
from asyncrl.protocol.messages import Chunk, Fetch, Gone, Located, Published
from asyncrl.rollout.relay import Relay
from asyncrl.runtime.errors import UserError
from asyncrl.weights import delta
from asyncrl.weights.adapter import Adapter

log = logging.getLogger(__name__)

_REFETCH_SECONDS = 5
_DOWNLOAD_ATTEMPTS = 3


class VersionGone(UserError):
    """The learner no longer has the version that was asked for."""


class WeightReceiver:
    """Keeps the engine on the learner's latest version, and keeps a pinned version loaded while it is needed."""

    def __init__(
        self, engine: Engine, send: Callable[[Fetch], Awaitable[None]], metrics: MetricsSink, relay: Relay | None = None
    ) -> None:
        self._relay = relay
        self._engine = engine
        self._send = send
        self._metrics = metrics
        self._loaded: dict[int, Adapter] = {}
        self._users_by_version = Counter[int]()
        self._newest_published = 0
        self._pinned: list[int] = []
        self._answers = asyncio.Queue[Chunk | Located | Gone](maxsize=4)
        self._download_lock = asyncio.Lock()
        self._published = asyncio.Event()
        self._version_loaded = asyncio.Condition()

    @property
    def latest(self) -> int:
        """The newest version in the engine, or 0 if there is none."""
        return max(self._loaded, default=0)

    def handle(self, message: Published | Chunk | Located | Gone) -> None:
        """Handles one of the learner's messages about weights."""
        if isinstance(message, Published):
            self._newest_published = max(self._newest_published, message.version)
            self._pinned = message.pinned
            self._published.set()
        else:
            with suppress(asyncio.QueueFull):  # Only the answers to repeated requests can fill the queue.
                self._answers.put_nowait(message)

    async def follow(self) -> None:
        """Loads the newest published version until cancelled, and skips those that it was too slow for.

        The learner answers every heartbeat with `Published`, so a lost announcement only delays an update.
        """
        while True:
            await self._published.wait()
            self._published.clear()
            with suppress(VersionGone):
                await self._load(self._newest_published)
            await self._unload_unused()

    @asynccontextmanager
    async def using(self, version: int, pinned: bool) -> AsyncIterator[int | None]:
        """Waits for exactly this version if `pinned`, and otherwise for at least this version.

        Yields the version to ask the engine for, which is None for its latest.
        """
        if not pinned:
            async with self._version_loaded:
                await self._version_loaded.wait_for(lambda: self.latest >= version)
            yield None
            return
        self._users_by_version[version] += 1
        try:
            await self._load(version)
            yield version
        finally:
            self._users_by_version[version] -= 1
            if not self._users_by_version[version]:
                del self._users_by_version[version]

    async def _load(self, version: int) -> None:
        if version in self._loaded:
            return
        async with self._download_lock:
            if version not in self._loaded:
                started = time.monotonic()
                adapter = await self._fetch_adapter(version)
                await self._engine.load(version, adapter)
                self._metrics.observe("weights_update_seconds", time.monotonic() - started)
                self._loaded[version] = adapter
        async with self._version_loaded:
            self._version_loaded.notify_all()

    async def _unload_unused(self) -> None:
        for version in list(self._loaded):
            is_needed = version == self.latest or version in self._pinned or version in self._users_by_version
            if not is_needed:
                del self._loaded[version]
                await self._engine.unload(version)

    async def _fetch_adapter(self, version: int) -> Adapter:
        """Downloads a version as a delta against the latest one, or as a snapshot if that fails its checksum."""
        base = self.latest or None
        for _ in range(_DOWNLOAD_ATTEMPTS):
            described, payload = await self._download(version, base)
            base_adapter = self._loaded.get(described.base) if described.base else None
            try:
                return await asyncio.to_thread(delta.decode, payload, described.checksum, base_adapter)
            except delta.CorruptWeights as error:
                log.warning("Version %d did not arrive intact (%s). Asking for a snapshot.", version, error)
                base = None
        raise UserError("The weights never arrive intact. Check this machine's memory, and its asyncrl version.")

    async def _download(self, version: int, base: int | None) -> tuple[Chunk | Located, bytes]:
        """Returns the learner's last message about a version, and its whole payload.

        It asks for one chunk at a time, so nothing piles up for a slow worker, and heartbeats pass between chunks.
        """
        payload = bytearray()
        while True:
            relay = self._relay if self._relay and self._relay.is_usable and not payload else None
            fetch = Fetch(version=version, base=base, offset=len(payload), by_digest=relay is not None)
            chunk = await self._request_chunk(fetch)
            if isinstance(chunk, Located):
                assert relay is not None
                if relayed := await relay.download(chunk):
                    return chunk, relayed
                continue
            self._metrics.add("weights_received_bytes_total", len(chunk.data))
            payload[chunk.offset :] = chunk.data  # The first chunk of a snapshot replaces a partial delta.
            base = chunk.base
            if len(payload) >= chunk.size:
                return chunk, bytes(payload)

    async def _request_chunk(self, fetch: Fetch) -> Chunk | Located:
        """Sends the request until it is answered."""
        while True:
            while not self._answers.empty():
                self._answers.get_nowait()
            await self._send(fetch)
            with suppress(TimeoutError):
                async with asyncio.timeout(_REFETCH_SECONDS):
                    return await self._await_answer(fetch)

    async def _await_answer(self, fetch: Fetch) -> Chunk | Located:
        """Returns the requested chunk, or the first chunk of a snapshot if the learner no longer has the base."""
        while True:
            answer = await self._answers.get()
            if answer.version != fetch.version:
                continue
            if isinstance(answer, Gone):
                raise VersionGone(f"version {fetch.version} is no longer to be had from the learner.")
            if isinstance(answer, Located):
                if fetch.by_digest and answer.base in (fetch.base, None):
                    return answer
                continue
            is_requested = answer.base == fetch.base and answer.offset == fetch.offset
            starts_snapshot = answer.base is None and answer.offset == 0
            if is_requested or starts_snapshot:
                return answer
