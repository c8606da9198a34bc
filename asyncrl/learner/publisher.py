"""The versions that workers can fetch, and their deltas and snapshots."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from typing import cast

from asyncrl.protocol.messages import CHUNK_BYTES, Chunk, Fetch, Gone
from asyncrl.weights import delta, quantised
from asyncrl.weights.adapter import Adapter

_RECENT_VERSIONS = 4
_RECENT_PAYLOADS = 4


class Publisher:
    """A payload outlives its version while it is being fetched, so a worker on a slow link still catches up."""

    def __init__(self, revised: Callable[[int, Adapter], None] | None = None) -> None:
        """With `revised`, a version becomes a quantised step from the last when it is first asked for: so no step of
        training waits for that. `revised` is told the weights that it then stands for. An evaluation's stay exact.
        """
        self._revised, self._pinned, self._last_sent = revised, cast(Collection[int], ()), 0
        self.adapters: dict[int, Adapter] = {}
        self._payloads = OrderedDict[tuple[int, int | None], tuple[str, bytes]]()
        self._encoding = asyncio.Lock()
        self.encodings = deque[float](maxlen=1000)  # the seconds that each took, until they are collected

    @property
    def latest(self) -> int | None:
        return max(self.adapters, default=None)

    def add(self, version: int, adapter: Adapter, pinned: Collection[int]) -> None:
        """`pinned` is read again later."""
        self.adapters[version], self._pinned = adapter, pinned
        for old in sorted(self.adapters)[:-_RECENT_VERSIONS]:
            if old not in pinned:
                del self.adapters[old]

    async def answer(self, fetch: Fetch) -> Chunk | Gone:
        if self._revised and fetch.version > self._last_sent:
            async with self._encoding:
                await self._quantise(fetch.version, self._revised)
        has_base = fetch.base in self.adapters or (fetch.version, fetch.base) in self._payloads
        key = fetch.version, fetch.base if has_base else None
        if key not in self._payloads:
            async with self._encoding:  # every worker asks at once, and one encoding serves them all
                if key not in self._payloads and not await self._encode(*key):
                    return Gone(version=fetch.version)
        self._payloads.move_to_end(key)
        checksum, payload = self._payloads[key]
        offset = fetch.offset if key[1] == fetch.base and fetch.offset < len(payload) else 0
        data = payload[offset : offset + CHUNK_BYTES]
        return Chunk(version=key[0], base=key[1], checksum=checksum, size=len(payload), offset=offset, data=data)

    async def _encode(self, version: int, base: int | None) -> bool:
        if version not in self.adapters or not (base is None or base in self.adapters):
            return False
        adapter, began = self.adapters[version], time.monotonic()
        payload = await asyncio.to_thread(delta.encode, adapter, None if base is None else self.adapters[base])
        self._keep(version, base, adapter, payload, began)
        return True

    async def _quantise(self, version: int, revised: Callable[[int, Adapter], None]) -> None:
        if version <= (base := self._last_sent) or version not in self.adapters:
            return
        if base in self.adapters and version not in self._pinned:
            began = time.monotonic()
            payload, adapter = await asyncio.to_thread(quantised.toward, self.adapters[version], self.adapters[base])
            await asyncio.to_thread(lambda: adapter.checksum)
            if version in self.adapters and version not in self._pinned:  # still
                self.adapters[version] = adapter
                self._keep(version, base, adapter, payload, began)
                revised(version, adapter)
        self._last_sent = version

    def _keep(self, version: int, base: int | None, adapter: Adapter, payload: bytes, began: float) -> None:
        self.encodings.append(time.monotonic() - began)
        self._payloads[version, base] = adapter.checksum, payload
        if len(self._payloads) > _RECENT_PAYLOADS:
            self._payloads.popitem(last=False)
