"""Answers workers' requests for weights, one chunk at a time, from a delta or else from a whole snapshot."""

import asyncio
import time
from collections import OrderedDict
from typing import NamedTuple

from asyncrl.learner.versions import VersionStore
from asyncrl.monitoring.metrics_sink import MetricsSink
from asyncrl.protocol.messages import CHUNK_BYTES, Chunk, Fetch, Gone
from asyncrl.weights import delta

_RECENT_PAYLOADS = 4


class _Payload(NamedTuple):
    checksum: str  # of the weights that it leads to
    data: bytes


class WeightServer:
    """Serves policy versions to the workers.

    A payload outlives its version while it is being fetched, so that a worker on a slow link still catches up.
    """

    def __init__(self, versions: VersionStore, metrics: MetricsSink) -> None:
        self._versions = versions
        self._metrics = metrics
        self._payloads = OrderedDict[tuple[int, int | None], _Payload]()  # by version and base, least recent first
        self._encoding = asyncio.Lock()

    async def answer(self, fetch: Fetch) -> Chunk | Gone:
        has_base = self._versions.get(fetch.base) is not None or (fetch.version, fetch.base) in self._payloads
        base = fetch.base if has_base else None
        payload = await self._payload(fetch.version, base)
        if payload is None:
            return Gone(version=fetch.version)
        continues_download = base == fetch.base and fetch.offset < len(payload.data)
        offset = fetch.offset if continues_download else 0
        data = payload.data[offset : offset + CHUNK_BYTES]
        self._metrics.add("weights_sent_bytes_total", len(data))
        return Chunk(
            version=fetch.version,
            base=base,
            checksum=payload.checksum,
            size=len(payload.data),
            offset=offset,
            data=data,
        )

    async def _payload(self, number: int, base: int | None) -> _Payload | None:
        key = (number, base)
        if key not in self._payloads:
            async with self._encoding:  # every worker asks at once, and one encoding serves them all
                payload = self._payloads.get(key) or await self._encode(number, base)
            if payload is None:
                return None
            self._payloads[key] = payload
        self._payloads.move_to_end(key)
        if len(self._payloads) > _RECENT_PAYLOADS:
            self._payloads.popitem(last=False)
        return self._payloads[key]

    async def _encode(self, number: int, base_number: int | None) -> _Payload | None:
        """Returns None if the version or its base has been dropped."""
        version = self._versions.get(number)
        base = self._versions.get(base_number)
        if version is None or (base is None and base_number is not None):
            return None
        adapter = await version.adapter()
        data = await version.quantised_delta(base_number)
        if data is None:
            base_adapter = await base.adapter() if base else None
            began = time.monotonic()
            data = await asyncio.to_thread(delta.encode, adapter, base_adapter)
            self._metrics.observe("weights_encode_seconds", time.monotonic() - began)
        return _Payload(adapter.checksum, data)
