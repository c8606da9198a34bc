"""One service's Prometheus metrics. Each is declared once, in `monitoring.catalogue`."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily

from asyncrl.monitoring.health import Health

SECONDS = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
TOKENS = tuple(2**power for power in range(2, 17))
_MOST_SERIES = 200  # of one gauge. An environment names its own metrics.

prometheus.disable_created_metrics()


@dataclass(frozen=True)
class MetricSpec:
    kind: Literal["gauge", "counter", "histogram"]
    help: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = SECONDS


class PrometheusMetrics:
    """A gauge is absent until it has a value, because a zero or a NaN would spoil the means that alerts take."""

    def __init__(self, declared: Mapping[str, MetricSpec], health: Health) -> None:
        self.registry, self._declared, self._health = prometheus.CollectorRegistry(), declared, health
        self._gauges: dict[str, dict[tuple[str, ...], float]] = {}
        self._counters: dict[str, prometheus.Counter] = {}
        self._histograms: dict[str, prometheus.Histogram] = {}
        self._lock = threading.Lock()
        for name, meter in declared.items():
            arguments = f"asyncrl_{name}", meter.help, meter.labels
            if meter.kind == "counter":
                self._counters[name] = prometheus.Counter(*arguments, registry=self.registry)
            elif meter.kind == "histogram":
                self._histograms[name] = prometheus.Histogram(*arguments, buckets=meter.buckets, registry=self.registry)
            else:
                self._gauges[name] = {}
        prometheus.ProcessCollector("asyncrl", registry=self.registry)
        self.registry.register(self)

    def set(self, name: str, value: float | None, *labels: str) -> None:
        """None leaves the last value."""
        with self._lock:
            if value is not None and (labels in self._gauges[name] or len(self._gauges[name]) < _MOST_SERIES):
                self._gauges[name][labels] = value

    def add(self, name: str, amount: float, *labels: str) -> None:
        (self._counters[name].labels(*labels) if labels else self._counters[name]).inc(amount)

    def observe(self, name: str, value: float, *labels: str) -> None:
        (self._histograms[name].labels(*labels) if labels else self._histograms[name]).observe(value)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        self.set("healthy", self._health.fault() is None)
        with self._lock:
            gauges = {name: dict(series) for name, series in self._gauges.items() if series}
        for name, series in gauges.items():
            family = GaugeMetricFamily(f"asyncrl_{name}", self._declared[name].help, labels=self._declared[name].labels)
            for labels, value in series.items():
                family.add_metric(labels, value)
            yield family
