"""The policy versions that workers can fetch. A version's bytes never change."""

import asyncio
import time
from dataclasses import dataclass
from typing import NamedTuple, Self

from asyncrl.monitoring.metrics_sink import MetricsSink
from asyncrl.weights import quantised
from asyncrl.weights.adapter import Adapter

_RECENT_VERSIONS = 4


class _Content(NamedTuple):
    adapter: Adapter
    quantised_delta: bytes | None


@dataclass(frozen=True)
class PolicyVersion:
    """The weights that workers sample with under one version number.

    A quantised version is determined when it is made, but computed in a thread, so that the next step need not wait.
    """

    number: int
    step: int
    is_trained: bool
    """Whether it differs from the weights that the run began with."""
    trainer_checksum: str
    """The checksum of the trainer's own weights, which a quantised version only approximates."""
    quantised_from: int | None
    _content: asyncio.Future[_Content]

    @classmethod
    def exact(cls, number: int, step: int, adapter: Adapter, is_trained: bool = True) -> Self:
        content: asyncio.Future[_Content] = asyncio.get_running_loop().create_future()
        content.set_result(_Content(adapter, None))
        return cls(number, step, is_trained, adapter.checksum, None, content)

    async def quantise(self, base: "PolicyVersion", metrics: MetricsSink) -> "PolicyVersion":
        """Returns this version as one quantised delta from `base`. It waits for `base`, so no backlog can grow."""
        target = await self.adapter()
        start = await base.adapter()
        content = asyncio.get_running_loop().run_in_executor(None, _quantise, target, start, metrics)
        return PolicyVersion(self.number, self.step, self.is_trained, self.trainer_checksum, base.number, content)

    @property
    def is_exact(self) -> bool:
        return self.quantised_from is None

    async def adapter(self) -> Adapter:
        content = await asyncio.shield(self._content)
        return content.adapter

    async def quantised_delta(self, base: int | None) -> bytes | None:
        """Returns the small delta that leads here from `base`, if this version was quantised from that one."""
        content = await asyncio.shield(self._content)
        return content.quantised_delta if base == self.quantised_from else None


class VersionStore:
    """Holds the last few versions, and those that are pinned for an evaluation."""

    def __init__(self) -> None:
        self.pinned: set[int] = set()
        self._versions: dict[int, PolicyVersion] = {}

    def __len__(self) -> int:
        return len(self._versions)

    @property
    def latest(self) -> PolicyVersion | None:
        return self._versions[max(self._versions)] if self._versions else None

    def get(self, number: int | None) -> PolicyVersion | None:
        return None if number is None else self._versions.get(number)

    def add(self, version: PolicyVersion) -> None:
        self._versions[version.number] = version
        for number in sorted(self._versions)[:-_RECENT_VERSIONS]:
            if number not in self.pinned:
                del self._versions[number]


def _quantise(target: Adapter, start: Adapter, metrics: MetricsSink) -> _Content:
    began = time.monotonic()
    delta, adapter = quantised.toward(target, start)
    _ = adapter.checksum  # it is cached, so the event loop does not have to compute it
    metrics.observe("weights_encode_seconds", time.monotonic() - began)
    return _Content(adapter, delta)
