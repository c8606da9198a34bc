"""A wrapper around the worker's engine that reports every request to a metrics sink."""

import time
from collections.abc import Callable

from asyncrl.engines import Engine
from asyncrl.monitoring.metrics_sink import MetricsSink
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Completion, ModelInput, SamplingParams


class MeteredEngine:
    """Samples from an engine, and counts its requests, tokens and errors. It calls `on_completion` after each."""

    def __init__(self, engine: Engine, metrics: MetricsSink, on_completion: Callable[[], None]) -> None:
        self.requests_in_flight = 0
        self._engine = engine
        self._metrics = metrics
        self._on_completion = on_completion

    @property
    def context(self) -> int:
        return self._engine.context

    @property
    def is_saturated(self) -> bool:
        """Whether more requests at once would not sample any faster."""
        return self.requests_in_flight >= self._engine.saturation

    async def sample(self, prompt: ModelInput, params: SamplingParams, version: int | None) -> Completion:
        started = time.monotonic()
        self._count_requests(+1)
        try:
            completion = await self._engine.sample(prompt, params, version)
        except ProblemError:
            raise  # The prompt is at fault, and not the engine.
        except Exception:
            self._metrics.add("engine_errors_total", 1)
            raise
        finally:
            self._count_requests(-1)
        self._metrics.observe("engine_request_seconds", time.monotonic() - started)
        self._metrics.add("worker_sampled_tokens_total", len(completion.tokens))
        self._on_completion()
        return completion

    def _count_requests(self, change: int) -> None:
        self.requests_in_flight += change
        self._metrics.set("engine_requests", self.requests_in_flight)
