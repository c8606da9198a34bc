"""Keeping a server to talk to: starting it or waiting for it, watching it, and making calls again after an outage."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import aiohttp

from asyncrl.config.schema import EngineSettings
from asyncrl.engines.sglang.client import Client, NotListening, Overdue, Unavailable
from asyncrl.engines.sglang.flags import command_line
from asyncrl.engines.sglang.inspection import Findings, inspect
from asyncrl.engines.sglang.process import ServerProcess, started
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.process import ending
from asyncrl.runtime.tasks import first_of

T = TypeVar("T")

_POLL_SECONDS = 0.5
_PROGRESS_SECONDS = 15
_ATTEMPTS = 5
_USAGE_STATUS = 2
_FRUITLESS_OUTAGES = 3


@dataclass(eq=False)
class Connection:
    """A server from when it passed inspection until its next outage."""

    client: Client
    findings: Findings
    folder: Path | None  # one that the server can read, if it is our own
    stuck: asyncio.Future[str] = field(default_factory=asyncio.Future)


class Server:
    def __init__(
        self, config: EngineSettings, files: ModelFiles, targets: Sequence[str], report: Callable[[str], None]
    ) -> None:
        self._config, self._files, self._targets, self._report = config, files, targets, report
        self._settings = config.rollout.sglang
        self._healthy: Connection | None = None
        self._checked = asyncio.Event()
        self._first: Findings | None = None
        self._fruitless = self.retries = 0

    async def supervise(self, leave: Callable[[Connection], Awaitable[None]]) -> None:
        """`leave` is awaited at the end, if the server is up and will go on without us."""
        while True:
            async with self._open() as (client, process):
                connection = await self._connect(client, process)
                self._report(f"Sampling with SGLang at {client.url}.")
                try:
                    outage = await first_of(self._watch(connection), _ended(process), _result(connection.stuck))
                except asyncio.CancelledError:
                    if process is None:
                        await leave(connection)
                    raise
                finally:
                    self._healthy = None
                self._fruitless += 1
                if self._fruitless > _FRUITLESS_OUTAGES:
                    raise UserError(f"SGLang {outage}, {self._fruitless} times with no reply between.{_tail(process)}")
                plan = "Starting it again." if process else "Waiting for it."
                self._report(f"SGLang {outage}. {plan}{_tail(process)}")

    async def connection(self) -> Connection:
        """The wait ends, because `supervise` gives up on a server that stays away."""
        while self._healthy is None:
            self._checked.clear()
            await self._checked.wait()
        return self._healthy

    async def retrying(self, action: Callable[[Connection], Awaitable[T]]) -> T:
        """After a failure it waits for the next sign of health, from this server or its successor."""
        for _ in range(_ATTEMPTS):
            connection = await self.connection()
            try:
                return await action(connection)
            except Unavailable as error:
                reason, self.retries = str(error), self.retries + 1
                if isinstance(error, Overdue) and not connection.stuck.done():
                    connection.stuck.set_result(f"is stuck: {reason}")
                if self._healthy is connection:
                    self._healthy = None
        raise UserError(f"SGLang failed the same call {_ATTEMPTS} times: {reason}.")

    def replied(self) -> None:
        self._fruitless = 0

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[Client, ServerProcess | None]]:
        async with AsyncExitStack() as stack:
            # A connection a call: the server closes idle ones, which would now and then fail a call for no reason.
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
            session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
            if url := self._config.rollout.url:
                keys = (os.environ.get(name, "").strip() for name in ("SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY"))
                yield Client(session, url.rstrip("/"), *keys), None
            else:
                command = command_line(self._config, self._files, self._targets)
                self._report("Starting SGLang.")
                process = await stack.enter_async_context(started(command, self._config.rollout.gpus))
                yield Client(session, f"http://127.0.0.1:{process.port}", process.api_key, process.admin_key), process

    async def _connect(self, client: Client, process: ServerProcess | None) -> Connection:
        outcome: Findings | str = await first_of(self._await_start(client, process), _ended(process))
        if outcome == ending(_USAGE_STATUS) and process:
            raise UserError(f"SGLang refuses its flags: {''.join(process.last_lines(1))}. See rollout.sglang.args.")
        if isinstance(outcome, str):
            raise UserError(f"SGLang {outcome} before it was ready.{_tail(process)}")
        # The learner's probes vouched for the first server, and its successors must be the same.
        self._first = self._first or outcome
        if not outcome.has_weights_of(self._first):
            raise UserError(f"SGLang at {client.url} came back with other weights. Check its --model-path.")
        return Connection(client, outcome, process.folder if process else None)

    async def _await_start(self, client: Client, process: ServerProcess | None) -> Findings:
        began = time.monotonic()
        next_report = _PROGRESS_SECONDS if process else 0.0
        while True:
            try:
                await client.call("/ready", seconds=min(self._settings.stall_timeout, self._settings.start_timeout))
                return await inspect(client, self._config, self._files, self._targets)
            except Unavailable as error:
                waited, reason = time.monotonic() - began, str(error)
            if waited > self._settings.start_timeout:
                fix = f"{'Raise' if process else 'Mend rollout.url, or raise'} rollout.sglang.start_timeout."
                raise UserError(
                    f"SGLang at {client.url} is not ready after {waited:.0f} s: {reason}. {fix}{_tail(process)}"
                )
            if waited >= next_report:
                next_report += _PROGRESS_SECONDS
                news = process.startup_stage() if process else f"{reason}. Is rollout.url right?"
                limit = self._settings.start_timeout
                self._report(f"Waiting for SGLang at {client.url} ({waited:.0f} of {limit:g} s): {news}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _watch(self, connection: Connection) -> str:
        """Returns at an outage. Health is any token from the scheduler, so a long queue is not taken for a stall."""
        limit = self._settings.stall_timeout
        while not connection.stuck.done():
            self._healthy = connection
            self._checked.set()
            deadline = time.monotonic() + limit
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                try:
                    await connection.client.call("/health_generate", seconds=max(1, deadline - time.monotonic()))
                    break
                except NotListening:
                    return "has stopped"
                except Unavailable:
                    if time.monotonic() > deadline:
                        return f"has sampled nothing for {limit:g} s"
        return connection.stuck.result()


async def _ended(process: ServerProcess | None) -> str:
    return await (process.wait_for_exit() if process else asyncio.Future[str]())


async def _result(future: asyncio.Future[str]) -> str:
    return await asyncio.shield(future)


def _tail(process: ServerProcess | None) -> str:
    lines = process.last_lines(15) if process else []
    return "\n  ".join(["\nThe end of its output:", *lines]) if lines else ""
