"""The one channel through which any part of a service reports what happened.

A component takes a `MetricsSink` and calls it when the event happens. Nothing is collected later by polling.
The names are those of `monitoring.catalogue`.
"""

from typing import Protocol


class MetricsSink(Protocol):
    def add(self, name: str, amount: float, *labels: str) -> None:
        """Adds to a counter."""

    def set(self, name: str, value: float | None, *labels: str) -> None:
        """Sets a gauge."""

    def observe(self, name: str, value: float, *labels: str) -> None:
        """Adds one observation to a histogram."""


class NullSink:
    """Discards every metric. It serves code that runs outside a service, such as `asyncrl eval`."""

    def add(self, name: str, amount: float, *labels: str) -> None:
        pass

    def set(self, name: str, value: float | None, *labels: str) -> None:
        pass

    def observe(self, name: str, value: float, *labels: str) -> None:
        pass
