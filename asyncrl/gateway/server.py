"""The gateway's HTTP server. A request's key decides which backend answers it."""

import asyncio
import hashlib
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import urlsplit

from aiohttp import web
from pydantic import ValidationError

from asyncrl.gateway.apis import ApiCall, Event, Json
from asyncrl.gateway.apis.chat_completions import ChatCompletion
from asyncrl.gateway.apis.messages import Messages
from asyncrl.gateway.apis.responses import Response
from asyncrl.gateway.chat import ApiError, Backend, ChatReply
from asyncrl.runtime.errors import ProblemError, first_line
from asyncrl.runtime.http import listening
from asyncrl.types import Message

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 32 << 20
MAX_OPEN_REQUESTS = 1024  # This is for each key.
KEEP_ALIVE_SECONDS = 5.0
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
_BODY_SECONDS = 120
_MAX_STORED_RESPONSES = 1000
_MAX_STORED_BYTES = 256 << 20


@dataclass
class _KeyHolder:
    backend: Backend
    open_requests: int = 0
    stored_chats: dict[str, list[Message]] = field(default_factory=dict)  # By a response's id, oldest first.
    stored_bytes: dict[str, int] = field(default_factory=dict)

    def store(self, response_id: str, chat: list[Message], size: int) -> None:
        self.stored_chats[response_id] = chat
        self.stored_bytes[response_id] = size
        while len(self.stored_chats) > _MAX_STORED_RESPONSES or sum(self.stored_bytes.values()) > _MAX_STORED_BYTES:
            oldest = next(iter(self.stored_chats))
            del self.stored_chats[oldest]
            del self.stored_bytes[oldest]


class Gateway:
    """Serves the routes while `listening`, to the keys that `admitting` names. Any model name is accepted."""

    def __init__(self, model_name: str) -> None:
        self.address = ""
        """The server's URL, without /v1."""
        self._model_name = model_name
        self._has_admitted = False
        self._holders: dict[bytes | None, _KeyHolder] = {}  # By a key's hash, so that a lookup's time tells nothing.

    @asynccontextmanager
    async def listening(self, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[None]:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        async with listening(app, host, port) as self.address:
            yield

    @contextmanager
    def admitting(self, key: str | None, backend: Backend) -> Iterator[None]:
        """Has `backend` answer the requests with this key. With None, it answers those with any key or none."""
        digest = None if key is None else _digest(key)
        self._holders[digest] = _KeyHolder(backend)
        self._has_admitted = True
        try:
            yield
        finally:
            del self._holders[digest]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        """Answers any request. Whatever goes wrong with it is put in the form of its API's errors."""
        is_anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        holder = None
        try:
            holder = self._authenticate(request)
            if holder.open_requests >= MAX_OPEN_REQUESTS:
                raise ApiError(f"This key has {MAX_OPEN_REQUESTS} open requests. Wait for some to end.", 429)
            holder.open_requests += 1
            try:
                return await self._route(request)(request, holder)
            finally:
                holder.open_requests -= 1
        except Exception as exception:
            error = _as_api_error(exception)
            if holder:
                holder.backend.note_refusal(error)
            body = Messages.error(error) if is_anthropic else ChatCompletion.error(error)
            return web.json_response(body, status=error.status)

    def _authenticate(self, request: web.Request) -> _KeyHolder:
        bearer = request.headers.get("Authorization", "").partition(" ")[2]
        for key in (bearer, request.headers.get("x-api-key", "")):
            if holder := self._holders.get(_digest(key)):
                return holder
        if not self._has_admitted:
            raise ApiError("The server is still starting.", 503)
        # Without a key, only these two checks keep out a page that the user has open in a browser.
        origin = urlsplit(request.headers.get("Origin", "//localhost")).hostname
        if None in self._holders and request.url.host in LOOPBACK_NAMES and origin in LOOPBACK_NAMES:
            return self._holders[None]
        raise ApiError("The API key is wrong, or has expired.", 401)

    def _route(self, request: web.Request) -> Callable[[web.Request, _KeyHolder], Awaitable[web.StreamResponse]]:
        match request.method, request.path.rstrip("/"):
            case "POST", "/v1/chat/completions":
                return partial(_answer, ChatCompletion)
            case "POST", "/v1/responses":
                return partial(_answer, Response)
            case "POST", "/v1/messages":
                return partial(_answer, Messages)
            case "POST", "/v1/messages/count_tokens":
                return _count_tokens
            case "GET", path if path == "/v1/models" or path.startswith("/v1/models/"):
                return self._models
        routes = "POST /v1/chat/completions, /v1/responses, /v1/messages, /v1/messages/count_tokens and GET /v1/models"
        raise ApiError(f"There is no route {request.method} {request.path:.100}. There are {routes}.", 404)

    async def _models(self, request: web.Request, holder: _KeyHolder) -> web.Response:
        """Lists the model, or describes the one that is named. The body has the fields of both makers' APIs."""
        named = request.path.removeprefix("/v1/models").strip("/")
        name = named or self._model_name
        model = {"id": name, "object": "model", "created": 0, "owned_by": "asyncrl"}
        model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        listing = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
        return web.json_response(model if named else listing)


async def _answer(api: type[ApiCall], request: web.Request, holder: _KeyHolder) -> web.StreamResponse:
    body = await _read_body(request)
    call = api.model_validate_json(body)
    chat_request = call.to_request(holder.stored_chats)
    if request.headers.get("x-stainless-retry-count", "0") != "0":  # Both makers' clients send this header.
        chat_request = replace(chat_request, is_retry=True)

    async def respond() -> Json:
        reply: ChatReply = await holder.backend.reply(chat_request)
        response = call.response(reply)
        with suppress(ApiError):  # The response that this one continues has been dropped meanwhile.
            if chat := call.chat_to_store(holder.stored_chats, reply):
                holder.store(response["id"], chat, len(body))
        return response

    if not call.stream:
        return web.json_response(await respond())
    responding = asyncio.create_task(respond())
    try:
        return await _stream(request, call, responding)
    finally:
        responding.cancel()


async def _stream(request: web.Request, call: ApiCall, responding: asyncio.Task[Json]) -> web.StreamResponse:
    """Sends keep-alives until the response is finished, and then its events. An early refusal keeps its status."""
    await asyncio.wait([responding], timeout=KEEP_ALIVE_SECONDS)
    if responding.done():
        responding.result()
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with suppress(ConnectionError):
        await stream.prepare(request)
        while not responding.done():
            await stream.write(b": keep-alive\n\n")
            await asyncio.wait([responding], timeout=KEEP_ALIVE_SECONDS)
        try:
            events = list(call.events(responding.result()))
        except Exception as exception:
            events = [call.error_event(_as_api_error(exception))]
        await stream.write_eof("".join(map(_encoded, events)).encode())
    return stream


async def _count_tokens(request: web.Request, holder: _KeyHolder) -> web.Response:
    call = Messages.model_validate_json(await _read_body(request))
    return web.json_response({"input_tokens": await holder.backend.count_tokens(call.to_request({}))})


async def _read_body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"The request is larger than {MAX_REQUEST_BYTES >> 20} MB.", 413) from None
    except (TimeoutError, web.RequestPayloadError, ConnectionError):
        raise ApiError("The request's body did not arrive whole.") from None


def _encoded(event: Event) -> str:
    name, data = event
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            details = error.errors()[-1]
            field_name = details["loc"][0] if details["loc"] else "The body"
            return ApiError(f"{field_name}: {details['msg']}.")
        case ProblemError():
            return ApiError(f"The request cannot be given to the model: {error}")
    log.error("The gateway failed on a request.", exc_info=error)
    return ApiError(f"The server failed: {first_line(error)}", 500)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()
