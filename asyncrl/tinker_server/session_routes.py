"""The routes that open and close a session, and that fetch a request's result."""

import asyncio
import secrets
from typing import Any

from aiohttp import web

from asyncrl.tinker_server.context import Context
from asyncrl.tinker_server.messages import Heartbeat, OfResult, parse
from asyncrl.tinker_server.results import Reply, failure

_POLL_SECONDS = 30  # The SDK gives up on a poll after 45.

# Every recipe asks for it, since it is the SDK's default, and none has a setting to turn it off.
_UNEMBED_WARNING = (
    "This server gives the output layer no adapter, although train_unembed=True is the SDK's default. "
    "It trains as Tinker does with train_unembed=False."
)


class SessionRoutes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._finishing: set[asyncio.Task[None]] = set()

    def routes(self) -> list[tuple[str, str, Any]]:
        return [
            ("POST", "client/config", self._client_config),
            ("POST", "client/dynamic_config", self._dynamic_config),
            ("GET", "get_server_capabilities", self._capabilities),
            ("GET", "healthz", self._health),
            ("POST", "telemetry", self._telemetry),
            ("POST", "create_session", self._create_session),
            ("POST", "session_heartbeat", self._heartbeat),
            ("POST", "sessions/{session}/finish", self._finish),
            ("POST", "retrieve_future", self._retrieve),
        ]

    async def _client_config(self, request: web.Request) -> Reply:
        # In parallel, the SDK sends a batch's first part after the others are accepted, which a full queue prevents.
        return {"parallel_fwdbwd_chunks": False}

    async def _dynamic_config(self, request: web.Request) -> Reply:
        return {"sample_cancel_enabled": True}

    async def _capabilities(self, request: web.Request) -> Reply:
        models = self._context.models
        supported = [
            {
                "model_name": name,
                "max_context_length": files.context,
                "trainable": files is models.files,
                "sampleable": True,
            }
            for name, files in models.by_name.items()
        ]
        return {"supported_models": supported}

    async def _health(self, request: web.Request) -> Reply:
        return {"status": "ok"}

    async def _telemetry(self, request: web.Request) -> Reply:
        """Discards what the SDK reports of itself."""
        return {"status": "accepted"}

    async def _create_session(self, request: web.Request) -> Reply:
        session_id = secrets.token_hex(16)
        self._context.sessions.touch(session_id)
        return {"session_id": session_id, "warning_message": _UNEMBED_WARNING}

    async def _heartbeat(self, request: web.Request) -> Reply:
        self._context.sessions.touch(parse(Heartbeat, await request.read()).session_id)
        return {}

    async def _finish(self, request: web.Request) -> Reply:
        """Answers once the session is freed, or its queued requests have kept that waiting for a while."""
        task = asyncio.create_task(self._context.sessions.finish(request.match_info["session"]))
        self._finishing.add(task)
        task.add_done_callback(self._finishing.discard)
        await asyncio.wait([task], timeout=_POLL_SECONDS)
        return {}

    async def _retrieve(self, request: web.Request) -> Reply | web.Response:
        request_id = parse(OfResult, await request.read()).request_id
        try:
            reply = await self._context.results.fetch(request_id, _POLL_SECONDS)
        except KeyError:
            if ":sample:" in request_id:  # After a 410, the SDK sends its request to sample again.
                return web.json_response({"detail": "The server has restarted. Sample again."}, status=410)
            return failure(await self._why_unknown(request_id))
        if reply is None:
            return web.json_response(
                {"type": "try_again", "request_id": request_id, "queue_state": "active"}, status=408
            )
        return reply

    async def _why_unknown(self, request_id: str) -> str:
        owner, _, _ = request_id.partition("/")
        sessions = self._context.sessions
        if ":train:" in owner and owner not in sessions.runs:
            return await sessions.how_to_resume(owner)
        return "The server does not have this result: it has restarted, or the request or its result came too late."
