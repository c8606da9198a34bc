"""Turns the trainer's snapshots into numbered policy versions, and announces them to the workers."""

from collections.abc import Callable

import safetensors.torch
import torch

from asyncrl.config import Config
from asyncrl.learner.versions import PolicyVersion, VersionStore
from asyncrl.monitoring.metrics_sink import MetricsSink
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.store.ledger import Ledger
from asyncrl.store.ledger_thread import LedgerThread
from asyncrl.weights.adapter import Adapter


class Publisher:
    """Creates and publishes policy versions.

    `create_version` does the slow work. `publish` never awaits, so its caller can free a batch's slots atomically.
    """

    def __init__(
        self,
        config: Config,
        versions: VersionStore,
        ledger: LedgerThread,
        metrics: MetricsSink,
        announce: Callable[[], None],
    ) -> None:
        self._dtype = config.dtype
        self._quantises = config.learner.deltas == "quantised"
        self._versions = versions
        self._ledger = ledger
        self._metrics = metrics
        self._announce = announce

    @property
    def latest(self) -> PolicyVersion:
        latest = self._versions.latest
        assert latest is not None
        return latest

    async def create_version(self, step: int, snapshot: Adapter, exact: bool) -> PolicyVersion:
        """Records a new version in the ledger. With quantised deltas it is approximate, unless `exact` is set."""
        adapter = await run_in_thread(in_dtype, snapshot, self._dtype)
        number = await self._ledger.call(Ledger.add_version, step, adapter.checksum)
        recorded = await self._ledger.call(Ledger.versions, [1])
        is_trained = adapter.checksum != recorded[1].checksum
        version = PolicyVersion.exact(number, step, adapter, is_trained)
        if self._quantises and not exact:
            return await version.quantise(self.latest, self._metrics)
        return version

    def publish(self, version: PolicyVersion) -> None:
        self._versions.add(version)
        self._announce()

    def pin(self, number: int) -> None:
        """Keeps a published version, here and on the workers, until it is unpinned."""
        self._versions.pinned.add(number)
        self._announce()

    def unpin(self, number: int) -> None:
        self._versions.pinned.remove(number)


def in_dtype(snapshot: Adapter, dtype: str) -> Adapter:
    """Returns a float32 snapshot in the run's dtype, with its checksum computed."""
    adapter = snapshot
    if dtype != "float32":
        tensors = safetensors.torch.load(snapshot.data)
        cast = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
        adapter = Adapter(safetensors.torch.save(cast, {"format": "pt"}))
    _ = adapter.checksum  # it is cached, so the event loop does not have to compute it
    return adapter
