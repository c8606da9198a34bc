"""Keeps the result of each request until its client has had time to fetch it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncrl.monitoring.metrics_sink import MetricsSink
from asyncrl.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

Reply: TypeAlias = bytes | dict[str, Any]
"""A protobuf message, or JSON."""

_FETCHED_SECONDS = 120  # The response may have been lost, and the SDK then asks again.
_UNFETCHED_SECONDS = 3600
_MAX_FINISHED_BYTES = 512 << 20
_OVERHEAD_BYTES = 2048


@dataclass
class _Finished:
    reply: Reply
    expires_at: float
    is_fetched: bool = False

    @property
    def size(self) -> int:
        return _OVERHEAD_BYTES + (len(self.reply) if isinstance(self.reply, bytes) else 0)


def failure(message: str, category: str = "user") -> Reply:
    """Returns the result of a request that failed. It is sent as a 200, because the SDK retries a 5xx for ever."""
    return {"error": message, "category": category}


class Results:
    """The requests in progress, and the results of those that have ended. Use it on the event loop."""

    def __init__(self, metrics: MetricsSink, on_result: Callable[[], None]) -> None:
        self._on_result = on_result
        self._metrics = metrics
        self._running: dict[str, asyncio.Task[None]] = {}
        self._finished: dict[str, _Finished] = {}  # Oldest first.

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._running or request_id in self._finished

    def track(self, request_id: str, kind: str, work: Awaitable[Reply]) -> None:
        """Keeps what `work` returns or raises as the request's result. `kind` labels its metrics."""
        self._running[request_id] = asyncio.create_task(self._finish(request_id, kind, work))

    async def fetch(self, request_id: str, seconds: float) -> Reply | None:
        """Returns the result, or None if there is none after `seconds`. Raises `KeyError` for an unknown request."""
        if task := self._running.get(request_id):
            done, _ = await asyncio.wait([task], timeout=seconds)
            if not done:
                return None
        finished = self._finished[request_id]
        finished.is_fetched = True
        finished.expires_at = time.monotonic() + _FETCHED_SECONDS
        return finished.reply

    def forget_old(self) -> None:
        """Drops the results that have expired, and then the oldest while there are too many: fetched ones first."""
        now = time.monotonic()
        self._finished = {key: finished for key, finished in self._finished.items() if finished.expires_at > now}
        excess = sum(finished.size for finished in self._finished.values()) - _MAX_FINISHED_BYTES
        for request_id in sorted(self._finished, key=lambda key: not self._finished[key].is_fetched):
            if excess <= 0:
                return
            excess -= self._finished.pop(request_id).size

    async def _finish(self, request_id: str, kind: str, work: Awaitable[Reply]) -> None:
        began = time.monotonic()
        try:
            reply = await work
            outcome = "done"
        except asyncio.CancelledError:
            reply = failure("The request was cancelled.")
            outcome = "cancelled"
        except UserError as error:
            reply = failure(str(error))
            outcome = "refused"
        except Exception as error:
            log.exception("The request %s failed.", request_id)
            reply = failure(f"The server failed: {first_line(error)}", "server")
            outcome = "failed"
        self._metrics.add("tinker_requests_total", 1, kind, outcome)
        self._metrics.observe("tinker_request_seconds", time.monotonic() - began, kind)
        self._finished[request_id] = _Finished(reply, time.monotonic() + _UNFETCHED_SECONDS)
        del self._running[request_id]
        self._on_result()
