"""The worker's versions on the server, each under a name that never means other weights.

The server's copies are only a cache: one that a restart or an eviction took is loaded again by its next user.
"""

import asyncio
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from asyncrl.engines.sglang import upload
from asyncrl.engines.sglang.client import Refused, Unavailable
from asyncrl.engines.sglang.server import Connection, Server
from asyncrl.engines.sglang.slots import Slots
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.runtime.errors import UserError
from asyncrl.types import BASE_VERSION
from asyncrl.weights.adapter import Adapter

_LEAVING_SECONDS = 5
_NOT_LOADED = ("never been loaded", "no longer loaded", "not loaded")


class Adapters:
    def __init__(self, server: Server, fit: AdapterSpec, prefix: str, limit: int, seconds: float) -> None:
        self._server, self._fit, self._prefix, self._seconds = server, fit, prefix, seconds
        self.slots = Slots(limit)
        self._weights: dict[int, Adapter] = {}
        self._loads: dict[int, tuple[Connection, object]] = {}  # where each was loaded, and a mark of that load
        self._changing = asyncio.Lock()
        self._changed = asyncio.Event()

    async def add(self, version: int, adapter: Adapter) -> None:
        """It becomes the latest only once it is loaded, so no request waits for an update."""
        await asyncio.to_thread(self._fit.tensors, adapter)  # SGLang accepts wrong shapes, and then dies of them

        async def load(connection: Connection) -> None:
            self._weights[version] = adapter
            async with self.using(connection, version):
                self.slots.wanted.add(version)

        await self._server.retrying(load)

    def drop(self, version: int) -> None:
        self.slots.wanted.discard(version)
        self._note_change(version)

    @asynccontextmanager
    async def using(self, connection: Connection, version: int) -> AsyncIterator[str | None]:
        """Gives the adapter's name, and keeps it loaded."""
        if version == BASE_VERSION:
            yield None
            return
        self.slots.users[version] += 1
        try:
            load = await self._ensure(connection, version)
            try:
                yield self._name(version)
            except Refused as error:
                if not any(phrase in str(error) for phrase in _NOT_LOADED):
                    raise
                if self._loads.get(version) is load:
                    del self._loads[version]
                raise Unavailable("it unloaded an adapter that is in use. Raise its --max-host-loras") from None
        finally:
            self.slots.users -= Counter([version])
            self._note_change(version)

    async def tidy(self) -> None:
        """Unloads what is no longer wanted, as soon as it is idle."""

        async def unload_spares(connection: Connection) -> None:
            async with self._changing:
                while (version := self.slots.spare()) is not None:
                    await self._unload(connection, version)

        while True:
            while self.slots.spare() is None:
                await self._changed.wait()
            await self._server.retrying(unload_spares)

    async def leave(self, connection: Connection) -> None:
        """Take our adapters off a server that others go on using, as far as a moment allows."""
        with suppress(TimeoutError, Unavailable, UserError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                for version in sorted(self.slots.resident, key=lambda version: self.slots.users[version]):
                    await self._unload(connection, version)

    async def _ensure(self, connection: Connection, version: int) -> tuple[Connection, object]:
        def is_loaded() -> bool:
            return version in self._loads and self._loads[version][0] is connection

        if not is_loaded():
            async with self._changing:
                while not self.slots.has_room_for(version):
                    spare = self.slots.spare(crowded=True)
                    await (self._changed.wait() if spare is None else self._unload(connection, spare))
                if not is_loaded():
                    await self._load(connection, version)
        return self._loads[version]

    async def _load(self, connection: Connection, version: int) -> None:
        inputs = self._name(version), self._weights[version], self._fit
        if connection.folder:
            route, make_body = "/load_lora_adapter", partial(upload.as_folder, *inputs, connection.folder)
        else:
            route = "/load_lora_adapter_from_tensors"
            make_body = partial(upload.as_tensors, *inputs, connection.findings.ranks)
        self.slots.resident.add(version)  # already, because a call that fails here may have succeeded there
        try:
            body = await asyncio.to_thread(make_body)
            await connection.client.call(route, body, seconds=self._seconds, admin=True)
        except OSError as error:  # a restart takes the folder away
            raise Unavailable(
                f"an adapter could not be written for it in {connection.folder}: {error.strerror}"
            ) from None
        except Refused as error:
            if "already loaded" not in str(error):
                raise
        self._loads[version] = connection, object()

    async def _unload(self, connection: Connection, version: int) -> None:
        name = self._name(version)
        self._loads.pop(version, None)  # first, so that a new user waits and loads it again
        with suppress(Refused):  # it is gone already
            await connection.client.call("/unload_lora_adapter", {"lora_name": name}, seconds=self._seconds, admin=True)
        self.slots.resident.discard(version)
        if connection.folder:
            shutil.rmtree(connection.folder / name, ignore_errors=True)

    def _note_change(self, version: int) -> None:
        if version not in self.slots.wanted and not self.slots.users[version]:
            self._weights.pop(version, None)
        self._changed.set()
        self._changed.clear()

    def _name(self, version: int) -> str:
        return f"{self._prefix}-v{version}"
