"""Keeps a healthy SGLang server at hand: starts one or waits for one, watches it, and retries calls after an outage."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import aiohttp

from asyncrl.config.schema import EngineSettings
from asyncrl.engines.sglang.client import Client, NotListening, TimedOut, Unavailable
from asyncrl.engines.sglang.flags import command_line
from asyncrl.engines.sglang.inspection import ServerInfo, inspect_server
from asyncrl.engines.sglang.process import ServerProcess, started
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.tasks import first_of

T = TypeVar("T")

_POLL_SECONDS = 0.5
_PROGRESS_SECONDS = 15
_MAX_ATTEMPTS = 5
_MAX_OUTAGES_WITHOUT_REPLY = 3
_BAD_FLAGS_STATUS = 2  # The exit status that argparse uses.


@dataclass(eq=False)
class Connection:
    """A server, from when it passes inspection until its next outage."""

    client: Client
    info: ServerInfo
    folder: Path | None  # A folder that the server can read, if the worker started it.
    stuck: asyncio.Future[str] = field(default_factory=asyncio.Future)  # A call that times out sets it.


class Server:
    """Supervises the worker's server. Wherever `process` is None, it is a server that someone else runs."""

    def __init__(
        self, config: EngineSettings, files: ModelFiles, served: ServedAdapter | None, report: Callable[[str], None]
    ) -> None:
        self.retries = 0
        self._config = config
        self._settings = config.rollout.sglang
        self._files = files
        self._served = served
        self._report = report
        self._healthy: Connection | None = None  # None from a failure until the next health check passes.
        self._health_check_passed = asyncio.Event()
        self._first_info: ServerInfo | None = None
        self._outages_without_reply = 0

    async def supervise(self, on_detach: Callable[[Connection], Awaitable[None]]) -> None:
        """Connects, and connects again after each outage, until it is cancelled or gives up with a `UserError`.

        On cancellation it awaits `on_detach`, if the server is up and will go on without this worker.
        """
        while True:
            async with self._open() as (client, process):
                connection = await self._connect(client, process)
                self._report(f"Sampling with SGLang at {client.url}.")
                try:
                    outage = await first_of(
                        self._watch_health(connection), _wait_for_exit(process), _wait_until_stuck(connection)
                    )
                except asyncio.CancelledError:
                    if process is None:
                        await on_detach(connection)
                    raise
                finally:
                    self._healthy = None
                self._record_outage(outage, process)

    async def connection(self) -> Connection:
        """Waits for a healthy connection. The wait is bounded: `supervise` gives up on a server that stays down."""
        while self._healthy is None:
            self._health_check_passed.clear()
            await self._health_check_passed.wait()
        return self._healthy

    async def retrying(self, action: Callable[[Connection], Awaitable[T]]) -> T:
        """Returns `action(connection)`. After a failure it tries again when this server or its successor is healthy."""
        for _ in range(_MAX_ATTEMPTS):
            connection = await self.connection()
            try:
                return await action(connection)
            except Unavailable as error:
                reason = str(error)
                self.retries += 1
                if isinstance(error, TimedOut) and not connection.stuck.done():
                    connection.stuck.set_result(f"is stuck: {reason}")
                if self._healthy is connection:
                    self._healthy = None
        raise UserError(f"SGLang failed the same call {_MAX_ATTEMPTS} times: {reason}.")

    def record_reply(self) -> None:
        """Notes that the server has done useful work, so that earlier outages no longer count against it."""
        self._outages_without_reply = 0

    def _record_outage(self, outage: str, process: ServerProcess | None) -> None:
        """Reports an outage, or raises `UserError` if there have been too many with no reply between them."""
        self._outages_without_reply += 1
        output = _output_tail(process)
        if self._outages_without_reply > _MAX_OUTAGES_WITHOUT_REPLY:
            raise UserError(f"SGLang {outage}, {self._outages_without_reply} times with no reply between.{output}")
        next_step = "Starting it again." if process else "Waiting for it."
        self._report(f"SGLang {outage}. {next_step}{output}")

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[Client, ServerProcess | None]]:
        """Yields a client for `rollout.url`, or for a new server that runs until the block ends."""
        # Each call opens its own connection. The server closes idle ones, which would now and then fail a call.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector) as session:
            if url := self._config.rollout.url:
                api_key = os.environ.get("SGLANG_API_KEY", "").strip()
                admin_key = os.environ.get("SGLANG_ADMIN_API_KEY", "").strip()
                yield Client(session, url.rstrip("/"), api_key, admin_key), None
                return
            command = command_line(self._config, self._files, self._served)
            self._report("Starting SGLang.")
            rollout = self._config.rollout
            async with started(command, rollout.gpus, shares_gpus=rollout.memory_fraction is not None) as process:
                yield Client(session, f"http://127.0.0.1:{process.port}", process.api_key, process.admin_key), process

    async def _connect(self, client: Client, process: ServerProcess | None) -> Connection:
        """Waits until the server is ready and has passed inspection."""
        outcome: ServerInfo | str = await first_of(self._wait_until_ready(client, process), _wait_for_exit(process))
        if isinstance(outcome, str):
            if process and process.child.returncode == _BAD_FLAGS_STATUS:
                last_line = "".join(process.last_lines(1))
                raise UserError(f"SGLang refuses its flags: {last_line}. See rollout.sglang.args.")
            raise UserError(f"SGLang {outcome} before it was ready.{_output_tail(process)}")
        # The learner's probes checked the first server's weights, so its successors must have the same.
        self._first_info = self._first_info or outcome
        if not outcome.has_same_weights(self._first_info):
            raise UserError(f"SGLang at {client.url} came back with other weights. Check its --model-path.")
        return Connection(client, outcome, process.folder if process else None)

    async def _wait_until_ready(self, client: Client, process: ServerProcess | None) -> ServerInfo:
        start_timeout = self._settings.start_timeout
        began = time.monotonic()
        next_report = _PROGRESS_SECONDS if process else 0.0
        while True:
            try:
                await client.call("/ready", seconds=min(self._settings.stall_timeout, start_timeout))
                return await inspect_server(client, self._config, self._files, self._served)
            except Unavailable as error:
                reason = str(error)
            waited = time.monotonic() - began
            if waited > start_timeout:
                fix = "Raise" if process else "Mend rollout.url, or raise"
                raise UserError(
                    f"SGLang at {client.url} is not ready after {waited:.0f} s: {reason}. "
                    f"{fix} rollout.sglang.start_timeout.{_output_tail(process)}"
                )
            if waited >= next_report:
                next_report += _PROGRESS_SECONDS
                status = process.startup_stage() if process else f"{reason}. Is rollout.url right?"
                self._report(f"Waiting for SGLang at {client.url} ({waited:.0f} of {start_timeout:g} s): {status}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _watch_health(self, connection: Connection) -> str:
        """Offers the connection to callers after each health check that passes. Returns a phrase at an outage."""
        while not connection.stuck.done():
            self._healthy = connection
            self._health_check_passed.set()
            if outage := await self._check_health(connection.client):
                return outage
        return connection.stuck.result()

    async def _check_health(self, client: Client) -> str | None:
        """Polls until the server shows that it is alive. Returns None then, or else a phrase for the outage.

        /health_generate passes on any token from the scheduler, so a long queue is not mistaken for a stall.
        """
        stall_timeout = self._settings.stall_timeout
        deadline = time.monotonic() + stall_timeout
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await client.call("/health_generate", seconds=max(1, deadline - time.monotonic()))
                return None
            except NotListening:
                return "has stopped"
            except Unavailable:
                if time.monotonic() > deadline:
                    return f"has sampled nothing for {stall_timeout:g} s"


async def _wait_for_exit(process: ServerProcess | None) -> str:
    """Returns how the worker's own server exited. For someone else's server it never returns."""
    if process is None:
        return await asyncio.Future[str]()
    return await process.wait_for_exit()


async def _wait_until_stuck(connection: Connection) -> str:
    return await asyncio.shield(connection.stuck)


def _output_tail(process: ServerProcess | None) -> str:
    """Returns the server's last lines of output, to append to a message, or "" if there are none."""
    lines = process.last_lines(15) if process else []
    if not lines:
        return ""
    return "\n  ".join(["\nThe end of its output:", *lines])
