"""The sampling clients that the SDK holds, and which of their weights are in the engine.

The SDK never says that it has dropped a sampling client, and RL makes one in every step. So their weights lie on disk,
and only those that are in use, or were used last, are loaded.
"""

import asyncio
import re
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import AwareDatetime, BaseModel, ConfigDict

from asyncrl.client.engines import Engines
from asyncrl.client.futures import finished
from asyncrl.client.sampling import SamplingClient
from asyncrl.config.schema import Lora
from asyncrl.config.tinker import Tinker
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.tinker_server.errors import NotFound
from asyncrl.tinker_server.messages import SESSION_ID
from asyncrl.weights.adapter import Adapter

_MAX_SAMPLERS = 10_000


class Weights:
    """One set of weights that can be loaded again and again. They leave the engine when `client` is dropped."""

    def __init__(self, files: ModelFiles, open_client: Callable[[], SamplingClient]) -> None:
        self.files = files
        self.client: SamplingClient | None = None
        self.requests = 0
        self.last_used = time.monotonic()
        self._open_client = open_client
        self._opening = asyncio.Lock()

    async def loaded(self) -> SamplingClient:
        async with self._opening:
            if self.client is None:
                self.client = await asyncio.to_thread(self._open_client)
            return self.client


def snapshot_weights(engines: Engines, files: ModelFiles, lora: Lora, adapter: Adapter, file: Path) -> Weights:
    """Writes an adapter to `file`, which lasts as long as the weights that this returns."""

    def open_client() -> SamplingClient:
        return SamplingClient(engines, files, lora, finished(Adapter(file.read_bytes())))

    weights = Weights(files, open_client)
    weakref.finalize(weights, file.unlink, missing_ok=True)
    try:
        file.write_bytes(adapter.data)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from None
    return weights


class SamplerSource(BaseModel):
    """The base model or a checkpoint. It is written into a sampler's id, so that the sampler outlasts a restart."""

    model_config = ConfigDict(protected_namespaces=())

    model_name: str
    model_path: str | None
    saved_at: AwareDatetime | None

    @classmethod
    def of(cls, sampler_id: str) -> Self | None:
        """Returns what an id says, or None for a snapshot's."""
        match = re.fullmatch(rf"{SESSION_ID}:sample:\d+:([0-9a-f]+)", sampler_id)
        try:
            return cls.model_validate_json(bytes.fromhex(match[1])) if match else None
        except ValueError:
            return None

    def sampler_id(self, session_id: str, number: int) -> str:
        return f"{session_id}:sample:{number}:{self.model_dump_json().encode().hex()}"


@dataclass
class Sampler:
    """What one of the SDK's sampling clients refers to."""

    session_id: str
    model_name: str
    weights: Weights
    model_path: str | None = None
    run_id: str | None = None
    """The training run that it is a snapshot of, if it has no checkpoint."""
    is_inflight: bool = False
    """Whether it moves on to that run's later in-flight snapshots."""
    last_used: float = field(default_factory=time.monotonic)


class Samplers:
    """All samplers by their ids. Use it on the event loop."""

    def __init__(self, limits: Tinker) -> None:
        self._limits = limits
        self._by_id: dict[str, Sampler] = {}

    def __contains__(self, sampler_id: str) -> bool:
        return sampler_id in self._by_id

    def get(self, sampler_id: str) -> Sampler:
        if sampler_id not in self._by_id:
            raise NotFound(
                "This sampling client is gone: the server has restarted, its session was freed, or "
                f"{self._limits.max_snapshots} others of its training client were used since (tinker.max_snapshots). "
                "Only a sampling client for a checkpoint from save_weights_for_sampler outlasts that."
            )
        sampler = self._by_id[sampler_id]
        sampler.last_used = time.monotonic()
        return sampler

    def add(self, sampler_id: str, sampler: Sampler) -> None:
        if sampler.run_id:
            self._supersede(sampler)
        self._by_id[sampler_id] = sampler
        if sampler.run_id:
            snapshots = [key for key, each in self._of_run(sampler.run_id).items() if not each.is_inflight]
            self._keep_latest(snapshots, self._limits.max_snapshots)
        self._keep_latest(list(self._by_id), _MAX_SAMPLERS)

    def remove_session(self, session_id: str) -> None:
        self._by_id = {key: each for key, each in self._by_id.items() if each.session_id != session_id}

    def unload_spare(self) -> int:
        """Unloads the idle weights that were used longest ago, beyond `max_adapters`. Returns how many stay loaded."""
        loaded = {each.weights for each in self._by_id.values() if each.weights.client}
        idle = sorted((each for each in loaded if not each.requests), key=lambda each: each.last_used, reverse=True)
        spare = idle[self._limits.max_adapters :]
        for weights in spare:
            weights.client = None
        return len(loaded) - len(spare)

    def _supersede(self, newest: Sampler) -> None:
        """Unloads a run's earlier snapshots, which are seldom used again, and moves its in-flight samplers on."""
        for earlier in self._of_run(newest.run_id).values():
            if not earlier.weights.requests:
                earlier.weights.client = None
            if earlier.is_inflight and newest.is_inflight:
                earlier.weights = newest.weights

    def _of_run(self, run_id: str | None) -> dict[str, Sampler]:
        return {key: each for key, each in self._by_id.items() if each.run_id == run_id}

    def _keep_latest(self, sampler_ids: list[str], count: int) -> None:
        for sampler_id in sorted(sampler_ids, key=lambda key: self._by_id[key].last_used, reverse=True)[count:]:
            del self._by_id[sampler_id]
