"""Holds one service's Prometheus metrics. Each metric is declared once, in `monitoring.catalogue`."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily

from asyncrl.monitoring.health import Health

SECOND_BUCKETS = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
TOKEN_BUCKETS = tuple(2**power for power in range(2, 17))

_NAMESPACE = "asyncrl"
_MAX_SERIES_PER_GAUGE = 200  # An environment names its own metrics, so nothing else bounds their number.

disable_created_metrics()


@dataclass(frozen=True)
class MetricSpec:
    """Declares one metric. Only a histogram uses `buckets`."""

    kind: Literal["gauge", "counter", "histogram"]
    help: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = SECOND_BUCKETS


class PrometheusMetrics:
    """Implements `MetricsSink` on a Prometheus registry.

    A gauge is absent until it has a value, because a zero or a NaN would spoil the means that alerts take. The client
    library's gauges start at zero, so this class keeps the values itself and registers as their collector.
    """

    def __init__(self, specs: Mapping[str, MetricSpec], health: Health) -> None:
        self.registry = CollectorRegistry()
        self._specs = specs
        self._health = health
        self._counters: dict[str, Counter] = {}
        self._histograms: dict[str, Histogram] = {}
        self._gauges: dict[str, dict[tuple[str, ...], float]] = {}  # by name, and then by the labels' values
        self._gauges_lock = threading.Lock()
        for name, spec in specs.items():
            self._declare(name, spec)
        ProcessCollector(_NAMESPACE, registry=self.registry)
        self.registry.register(self)

    def set(self, name: str, value: float | None, *labels: str) -> None:
        """Sets a gauge. None keeps its last value, and a new series beyond the gauge's limit is dropped."""
        if value is None:
            return
        with self._gauges_lock:
            series = self._gauges[name]
            if labels in series or len(series) < _MAX_SERIES_PER_GAUGE:
                series[labels] = value

    def add(self, name: str, amount: float, *labels: str) -> None:
        """Adds to a counter."""
        counter = self._counters[name]
        if labels:
            counter = counter.labels(*labels)
        counter.inc(amount)

    def observe(self, name: str, value: float, *labels: str) -> None:
        """Adds one observation to a histogram."""
        histogram = self._histograms[name]
        if labels:
            histogram = histogram.labels(*labels)
        histogram.observe(value)

    def start_at_zero(self, name: str, *labels: str) -> None:
        """Makes a counter's or a histogram's series exist. Prometheus' `rate` misses the first value of a series."""
        metric = self._counters.get(name) or self._histograms[name]
        metric.labels(*labels)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yields the gauges that have a value. The registry calls this for each scrape, on the HTTP server's thread."""
        self.set("healthy", self._health.fault() is None)
        with self._gauges_lock:
            gauges = {name: dict(series) for name, series in self._gauges.items() if series}
        for name, series in gauges.items():
            spec = self._specs[name]
            family = GaugeMetricFamily(f"{_NAMESPACE}_{name}", spec.help, labels=spec.labels)
            for labels, value in series.items():
                family.add_metric(labels, value)
            yield family

    def _declare(self, name: str, spec: MetricSpec) -> None:
        full_name = f"{_NAMESPACE}_{name}"
        if spec.kind == "counter":
            self._counters[name] = Counter(full_name, spec.help, spec.labels, registry=self.registry)
        elif spec.kind == "histogram":
            self._histograms[name] = Histogram(
                full_name, spec.help, spec.labels, buckets=spec.buckets, registry=self.registry
            )
        else:
            self._gauges[name] = {}
