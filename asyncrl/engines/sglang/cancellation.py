"""Stops a request on the server when its caller is cancelled.

A request runs in a task of its own, which outlives its caller until the server has answered the abort. Its adapter
counts as in use until then, so no unload has to wait for it on the server.
"""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

from asyncrl.engines.sglang.client import Client, Unavailable
from asyncrl.runtime.errors import UserError


class Cancellation:
    """Tells one request's task that its caller is gone."""

    def __init__(self) -> None:
        self._is_cancelled = asyncio.Event()

    def cancel(self) -> None:
        self._is_cancelled.set()

    def check(self) -> None:
        """Ends the request's task if its caller is gone."""
        if self._is_cancelled.is_set():
            raise asyncio.CancelledError

    async def generate(self, client: Client, body: dict[str, Any], seconds: float) -> dict[str, Any]:
        """Calls /generate and returns its answer, unless the caller is cancelled first."""
        self.check()
        request_id = secrets.token_hex(16)  # An abort also hits every id that starts with its own, so all are as long.
        abort = asyncio.create_task(self._abort_when_cancelled(client, request_id, seconds))
        try:
            answer: dict[str, Any] = await client.call("/generate", body | {"rid": request_id}, seconds=seconds)
        finally:
            abort.cancel()
            self.check()  # The answer to an aborted request lacks its tokens, which is no fault of the server's.
        return answer

    async def _abort_when_cancelled(self, client: Client, request_id: str, seconds: float) -> None:
        await self._is_cancelled.wait()
        with suppress(Unavailable, UserError):  # The request then runs to its end.
            await client.call("/abort_request", {"rid": request_id}, seconds=seconds, admin=True)
