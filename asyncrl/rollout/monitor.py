"""What a worker shows of itself: metrics, health, and how full it is."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from asyncrl.config.services import Rollout
from asyncrl.engines import Engine
from asyncrl.monitoring.catalogue import WORKER
from asyncrl.monitoring.endpoints import serving
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.meters import PrometheusMetrics
from asyncrl.protocol.messages import MetricsPort
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Completion, ModelInput, SamplingParams

_TICK_SECONDS = 0.05
_MEMORY_SECONDS = 1.0


@dataclass(frozen=True)
class Activity:
    """The worker, now."""

    not_ready: str | None
    groups: int = 0
    playing: int = 0
    version: int = 0
    is_full: bool = False
    engine: Engine | None = None


class Observer:
    def __init__(self) -> None:
        self.health = Health(Rollout().health_timeout)
        self.meters = PrometheusMetrics(WORKER, self.health)
        self.port: MetricsPort | None = None
        self.full = 0.0  # the share of about the last second
        self.requests = 0
        self._server, self._asked, self._number = ExitStack(), tuple[object, ...](), 0

    def serve(self, settings: Rollout) -> None:
        """At once, so that probes are answered, and anew if the learner's config names another place."""
        self.health.timeout = settings.health_timeout
        if self._asked != (asked := (settings.metrics_host, settings.metrics_port)):
            self._server.close()
            self._number = self._server.enter_context(serving("rollout", *asked, self.meters.registry, self.health, {}))
            self._asked = asked
        address = settings.metrics_address
        self.port = MetricsPort(host=asked[0], port=self._number, address=address) if self._number else None

    def close(self) -> None:
        self._server.close()

    async def run(self, look: Callable[[], Activity]) -> None:
        looked, idle, errors = time.monotonic(), 0.0, 0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            activity, seconds, looked = look(), time.monotonic() - looked, time.monotonic()
            self.full += min(1, seconds / _MEMORY_SECONDS) * (activity.is_full - self.full)
            self.meters.add("worker_full_seconds_total", seconds * activity.is_full)
            self.meters.set("worker_groups", activity.groups)
            self.meters.set("worker_version", activity.version)
            self.meters.set("engine_requests", self.requests)
            self.health.not_ready = activity.not_ready
            if engine := activity.engine:
                self.meters.add("worker_idle_seconds_total", max(0, -idle + (idle := engine.idle_seconds)))
                self.meters.add("engine_errors_total", -errors + (errors := engine.retries))
                self.health.beat("a reply or a group to end" if activity.playing else None)
            else:
                self.health.rest()

    async def sample(
        self, engine: Engine, prompt: ModelInput, params: SamplingParams, version: int | None
    ) -> Completion:
        began, self.requests = time.monotonic(), self.requests + 1
        try:
            reply = await engine.sample(prompt, params, version)
        except Exception as error:
            self.meters.add("engine_errors_total", not isinstance(error, ProblemError))
            raise
        finally:
            self.requests -= 1
        self.meters.observe("engine_request_seconds", time.monotonic() - began)
        self.meters.add("worker_sampled_tokens_total", len(reply.tokens))
        self.health.progressed()
        return reply

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.meters.observe(name, time.monotonic() - began)
