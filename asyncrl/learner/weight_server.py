"""Answers workers' requests for weights with a delta, or else a whole snapshot: in chunks, or over HTTP."""

import asyncio
import hashlib
import hmac
import time
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web

from asyncrl.learner.versions import VersionStore
from asyncrl.monitoring.metrics_sink import MetricsSink
from asyncrl.protocol.messages import CHUNK_BYTES, Chunk, Fetch, Gone, Located
from asyncrl.runtime.http import listening
from asyncrl.weights import delta

_RECENT_PAYLOADS = 4
_HTTP_WRITE_BYTES = 1 << 18


class _Payload(NamedTuple):
    checksum: str  # of the weights that it leads to
    data: bytes
    digest: str  # of `data`


class WeightServer:
    """Serves policy versions to the workers.

    A payload outlives its version while it is being fetched, so that a worker on a slow link still catches up.
    """

    def __init__(self, versions: VersionStore, metrics: MetricsSink) -> None:
        self._versions = versions
        self._metrics = metrics
        self._payloads = OrderedDict[tuple[int, int | None], _Payload]()  # by version and base, least recent first
        self._encoding = asyncio.Lock()
        self._serves_http = False

    async def serve_http(self, host: str, port: int) -> None:
        """Serves each payload under its digest until cancelled. Only a key holder is told a digest."""
        app = web.Application()
        app.router.add_get("/weights/{digest}", self._send_payload, allow_head=False)
        async with listening(app, host, port):
            self._serves_http = True
            await asyncio.Future()

    async def answer(self, fetch: Fetch) -> Chunk | Located | Gone:
        has_base = self._versions.get(fetch.base) is not None or (fetch.version, fetch.base) in self._payloads
        base = fetch.base if has_base else None
        payload = await self._payload(fetch.version, base)
        if payload is None:
            return Gone(version=fetch.version)
        if fetch.by_digest and self._serves_http:
            size = len(payload.data)
            return Located(
                version=fetch.version, base=base, checksum=payload.checksum, size=size, digest=payload.digest
            )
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

    async def _send_payload(self, request: web.Request) -> web.StreamResponse:
        asked = request.match_info["digest"].encode(errors="replace")
        found = [each for each in self._payloads.values() if hmac.compare_digest(each.digest.encode(), asked)]
        if not found:
            return web.Response(status=404, headers={"Cache-Control": "no-store"})
        data = memoryview(found[0].data)
        response = web.StreamResponse(headers={"Cache-Control": "public, max-age=600, immutable"})
        response.content_length = len(data)
        with suppress(ConnectionError):
            await response.prepare(request)
            for start in range(0, len(data), _HTTP_WRITE_BYTES):  # A slow reader then holds no copy of the whole.
                piece = data[start : start + _HTTP_WRITE_BYTES]
                await response.write(piece)
                self._metrics.add("weights_sent_bytes_total", len(piece))
        return response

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
        digest = await asyncio.to_thread(hashlib.sha256, data)
        return _Payload(adapter.checksum, data, digest.hexdigest())
