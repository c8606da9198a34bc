"""What every route works with."""

from dataclasses import dataclass

from asyncrl.client.backend import Backend
from asyncrl.config.tinker import Tinker
from asyncrl.monitoring.metrics_sink import MetricsSink
from asyncrl.tinker_server.checkpoints import CheckpointStore
from asyncrl.tinker_server.models import Models
from asyncrl.tinker_server.results import Results
from asyncrl.tinker_server.sessions import Sessions


@dataclass(frozen=True)
class Context:
    limits: Tinker
    key: str
    models: Models
    backend: Backend
    store: CheckpointStore
    sessions: Sessions
    results: Results
    metrics: MetricsSink

    @property
    def max_request_bytes(self) -> int:
        return int(self.limits.max_request_mb * 1e6)

    @property
    def too_large(self) -> str:
        """The message for a request above `max_request_bytes`."""
        return f"The request is larger than tinker.max_request_mb, {self.limits.max_request_mb:g}. Raise that."
