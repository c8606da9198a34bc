"""The worker's metrics and health endpoints, and its measure of how busy it is."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from asyncrl.config.services import Rollout
from asyncrl.engines import Engine
from asyncrl.monitoring.catalogue import WORKER
from asyncrl.monitoring.endpoints import serving
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.prometheus import PrometheusMetrics
from asyncrl.protocol.messages import MetricsPort

_TICK_SECONDS = 0.05
_AVERAGING_SECONDS = 1.0


@dataclass(frozen=True)
class Activity:
    """What the worker is doing at one moment."""

    not_ready: str | None  # Why it can take no work, if it cannot.
    groups_held: int = 0
    groups_playing: int = 0
    version: int = 0
    is_full: bool = False  # Another lease would have to wait.
    engine: Engine | None = None


class WorkerMonitor:
    """Serves the worker's metrics and health. The other parts of the worker report to its `metrics` sink."""

    def __init__(self) -> None:
        self.health = Health(Rollout().health_timeout)
        self.metrics = PrometheusMetrics(WORKER, self.health)
        self.metrics_port: MetricsPort | None = None
        self.full_share = 0.0  # A moving average of `Activity.is_full`, over about the last second.
        self._server = ExitStack()
        self._requested_address: tuple[object, ...] = ()
        self._bound_port = 0
        self._counted_idle_seconds = 0.0
        self._counted_retries = 0
        self.metrics.set("engine_requests", 0)

    def serve(self, settings: Rollout) -> None:
        """Starts the HTTP server, or moves it if these settings name another host or port.

        The worker calls this at its start, so that health probes are answered, and again with the learner's config.
        """
        self.health.timeout = settings.health_timeout
        host = settings.metrics_host
        port = settings.metrics_port
        if (host, port) != self._requested_address:
            self._server.close()
            server = serving("rollout", host, port, self.metrics.registry, self.health, {})
            self._bound_port = self._server.enter_context(server)
            self._requested_address = (host, port)
        if self._bound_port:
            self.metrics_port = MetricsPort(host=host, port=self._bound_port, address=settings.metrics_address)
        else:
            self.metrics_port = None

    def close(self) -> None:
        self._server.close()

    async def run(self, get_activity: Callable[[], Activity]) -> None:
        """Samples the worker's activity until cancelled."""
        last_tick = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            self._record(get_activity(), now - last_tick)
            last_tick = now

    def _record(self, activity: Activity, seconds: float) -> None:
        fullness = 1.0 if activity.is_full else 0.0
        weight = min(1, seconds / _AVERAGING_SECONDS)
        self.full_share += weight * (fullness - self.full_share)
        if activity.is_full:
            self.metrics.add("worker_full_seconds_total", seconds)
        self.metrics.set("worker_groups", activity.groups_held)
        self.metrics.set("worker_version", activity.version)
        self.health.not_ready = activity.not_ready
        if activity.engine:
            self._record_engine(activity.engine)
            self.health.beat("a reply or a group to end" if activity.groups_playing else None)
        else:
            self.health.pause()

    def _record_engine(self, engine: Engine) -> None:
        """Records the engine's state, and what its running totals have gained since the last tick."""
        idle_seconds = engine.idle_seconds
        retries = engine.retries
        self.metrics.add("worker_idle_seconds_total", max(0, idle_seconds - self._counted_idle_seconds))
        self.metrics.add("engine_errors_total", retries - self._counted_retries)
        self.metrics.set("engine_failed_fast_paths", engine.failed_fast_paths)
        self._counted_idle_seconds = idle_seconds
        self._counted_retries = retries
