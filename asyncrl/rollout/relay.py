"""Downloads weights over HTTP, through any cache or relay. Nothing that it serves is trusted."""

import hashlib
import logging
import time

import aiohttp

from asyncrl.monitoring.metrics_sink import MetricsSink
from asyncrl.protocol.messages import Located
from asyncrl.runtime.errors import first_line
from asyncrl.runtime.tasks import run_in_thread

log = logging.getLogger(__name__)

_REST_SECONDS = 60  # After a failure, the worker takes its weights from the learner for this long.
_PATIENCE_SECONDS = 15
_SLOWEST_BYTES_PER_SECOND = 1e6


class Relay:
    """The place that `rollout.weights_url` names. The learner gives each payload's size and hash over its own link."""

    def __init__(self, url: str, metrics: MetricsSink) -> None:
        self._url = url.rstrip("/")
        self._metrics = metrics
        self._resting_until = 0.0

    @property
    def is_usable(self) -> bool:
        return time.monotonic() >= self._resting_until

    async def download(self, located: Located) -> bytes | None:
        """Returns the payload, or None if the relay does not give exactly that in time."""
        try:
            payload = await self._read(located)
            if await run_in_thread(lambda: hashlib.sha256(payload).hexdigest()) == located.digest:
                self._metrics.add("weights_received_bytes_total", len(payload))
                return payload
            cause = "its bytes are not the learner's"
        except aiohttp.ClientResponseError as error:  # Its text has the URL, which lets anyone fetch the weights.
            cause = f"status {error.status}"
        except (aiohttp.ClientError, OSError, EOFError) as error:
            cause = first_line(error).replace(located.digest, "...")
        log.warning("rollout.weights_url has failed (%s). For a minute, the learner sends the weights itself.", cause)
        self._metrics.add("weights_relay_errors_total", 1)
        self._resting_until = time.monotonic() + _REST_SECONDS
        return None

    async def _read(self, located: Located) -> bytes:
        """Reads no more than the payload's size, follows no redirect, and inflates nothing."""
        timeout = aiohttp.ClientTimeout(_PATIENCE_SECONDS + located.size / _SLOWEST_BYTES_PER_SECOND)
        headers = {"Accept-Encoding": "identity"}
        async with (
            aiohttp.ClientSession(timeout=timeout, auto_decompress=False, raise_for_status=True) as session,
            session.get(f"{self._url}/weights/{located.digest}", headers=headers, allow_redirects=False) as response,
        ):
            return await response.content.readexactly(located.size)
