"""An OpenAI-compatible chat route that answers as it is told to."""

import inspect
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.test_utils import TestServer


@dataclass
class Seen:
    url: str = ""
    bodies: list = field(default_factory=list)
    times: list = field(default_factory=list)
    keys: set = field(default_factory=set)


@asynccontextmanager
async def serving(answer):
    """`answer` is given the request's body, and returns the reply's text or a whole response."""
    seen, app = Seen(), web.Application()

    async def chat(request):
        seen.times.append(time.monotonic())
        seen.bodies.append(body := await request.json())
        seen.keys.add(request.headers.get("Authorization"))
        said = answer(body)
        said = await said if inspect.isawaitable(said) else said
        if isinstance(said, web.StreamResponse):
            return said
        return web.json_response({"choices": [{"message": {"content": said}, "finish_reason": "stop"}]})

    app.router.add_post("/v1/chat/completions", chat)
    async with TestServer(app, host="127.0.0.1") as server:
        seen.url = str(server.make_url("/v1"))
        yield seen
