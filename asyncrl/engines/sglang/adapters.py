"""Keeps the worker's policy versions loaded on the server, each under a name that never means other weights.

The server's copies are only a cache. If a restart or an eviction removes one, its next request loads it again.
"""

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from asyncrl.engines.sglang import upload
from asyncrl.engines.sglang.client import Refused, Unavailable
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.engines.sglang.server import Connection, Server
from asyncrl.engines.sglang.slots import Slots
from asyncrl.runtime.errors import UserError
from asyncrl.types import BASE_VERSION
from asyncrl.weights.adapter import Adapter

_CLEANUP_SECONDS = 5
_NOT_LOADED_PHRASES = ("never been loaded", "no longer loaded", "not loaded")


@dataclass(frozen=True, eq=False)
class _Load:
    """One successful load of a version. Loads compare by identity, so a late failure cannot undo a newer load."""

    connection: Connection


class Adapters:
    """Loads and unloads adapters on the server, and holds their weights for as long as they may be needed again."""

    def __init__(
        self, server: Server, served: ServedAdapter | None, name_prefix: str, limit: int, call_seconds: float
    ) -> None:
        self.slots = Slots(limit)
        self._server = server
        self._served = served
        self._name_prefix = name_prefix
        self._call_seconds = call_seconds
        self._weights: dict[int, tuple[Adapter, ServedAdapter]] = {}
        self._loads: dict[int, _Load] = {}
        self._load_lock = asyncio.Lock()  # It is held for every load and unload, but those of `unload_all`.
        self._usage_changed = asyncio.Event()

    async def add(self, version: int, adapter: Adapter, other_shape: ServedAdapter | None = None) -> None:
        """Loads a new version. It becomes the latest only when it is on the server, so no request waits for it."""
        assert self._served, "an engine for the base model takes no adapter"
        served = other_shape or self._served
        # Check the shapes first: SGLang accepts wrong ones, and then crashes on them.
        await asyncio.to_thread(served.spec.tensors, adapter)

        async def load(connection: Connection) -> None:
            self._weights[version] = (adapter, served)
            async with self.using(connection, version):
                self.slots.wanted.add(version)

        await self._server.retrying(load)

    def drop(self, version: int) -> None:
        """Marks a version as unwanted. `unload_dropped` takes it off the server when its requests have ended."""
        self.slots.wanted.discard(version)
        self._on_usage_change(version)

    @asynccontextmanager
    async def using(self, connection: Connection, version: int) -> AsyncIterator[str | None]:
        """Keeps a version loaded for the block, and yields its name on the server: None for the base model."""
        if version == BASE_VERSION:
            yield None
            return
        self.slots.users[version] += 1
        try:
            load = await self._ensure_loaded(connection, version)
            try:
                yield self._name(version)
            except Refused as error:
                was_evicted = any(phrase in str(error) for phrase in _NOT_LOADED_PHRASES)
                if not was_evicted:
                    raise
                if self._loads.get(version) is load:
                    del self._loads[version]
                raise Unavailable("it unloaded an adapter that is in use. Raise its --max-host-loras") from None
        finally:
            self.slots.users[version] -= 1
            if self.slots.users[version] == 0:
                del self.slots.users[version]
            self._on_usage_change(version)

    async def unload_dropped(self) -> None:
        """Unloads each dropped version as soon as it is idle. It runs until it is cancelled."""

        async def unload_spares(connection: Connection) -> None:
            async with self._load_lock:
                while (version := self.slots.spare()) is not None:
                    await self._unload(connection, version)

        while True:
            while self.slots.spare() is None:
                await self._usage_changed.wait()
            await self._server.retrying(unload_spares)

    async def unload_all(self, connection: Connection) -> None:
        """Takes the worker's adapters off a server that will outlive it, idle ones first, for a few seconds at most."""
        with suppress(TimeoutError, Unavailable, UserError):
            async with asyncio.timeout(_CLEANUP_SECONDS):
                for version in sorted(self.slots.resident, key=lambda version: self.slots.users[version]):
                    await self._unload(connection, version)

    async def _ensure_loaded(self, connection: Connection, version: int) -> _Load:
        if not self._is_loaded(connection, version):
            async with self._load_lock:
                await self._free_slot_for(connection, version)
                if not self._is_loaded(connection, version):  # Another request may have loaded it meanwhile.
                    await self._load(connection, version)
        return self._loads[version]

    def _is_loaded(self, connection: Connection, version: int) -> bool:
        return version in self._loads and self._loads[version].connection is connection

    async def _free_slot_for(self, connection: Connection, version: int) -> None:
        while not self.slots.can_hold(version):
            spare = self.slots.spare(crowded=True)
            if spare is None:
                await self._usage_changed.wait()
            else:
                await self._unload(connection, spare)

    async def _load(self, connection: Connection, version: int) -> None:
        name = self._name(version)
        adapter, served = self._weights[version]
        if connection.folder:
            route = "/load_lora_adapter"
            make_body = partial(upload.as_folder, name, adapter, served, connection.folder)
        else:
            route = "/load_lora_adapter_from_tensors"
            make_body = partial(upload.as_tensors, name, adapter, served, connection.info.ranks)
        self.slots.resident.add(version)  # Before the call, since one that fails here may have succeeded on the server.
        try:
            body = await asyncio.to_thread(make_body)
            await connection.client.call(route, body, seconds=self._call_seconds, admin=True)
        except OSError as error:  # A restart removes the folder.
            raise Unavailable(
                f"an adapter could not be written for it in {connection.folder}: {error.strerror}"
            ) from None
        except Refused as error:
            if "already loaded" not in str(error):
                raise
        self._loads[version] = _Load(connection)

    async def _unload(self, connection: Connection, version: int) -> None:
        name = self._name(version)
        self._loads.pop(version, None)  # Before the call, so that a new request waits and loads the version again.
        with suppress(Refused):  # It is gone already.
            body = {"lora_name": name}
            await connection.client.call("/unload_lora_adapter", body, seconds=self._call_seconds, admin=True)
        self.slots.resident.discard(version)
        if connection.folder:
            shutil.rmtree(connection.folder / name, ignore_errors=True)

    def _on_usage_change(self, version: int) -> None:
        """Frees weights that nothing needs any more, and wakes the tasks that wait for a version to become idle."""
        if version not in self.slots.wanted and not self.slots.users[version]:
            self._weights.pop(version, None)
        self._usage_changed.set()
        self._usage_changed.clear()

    def _name(self, version: int) -> str:
        return f"{self._name_prefix}-v{version}"
