"""A small HTTP cache, which stands in for a relay such as nginx, and which can be made to misbehave."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from asyncrl.runtime.http import listening


class HttpCache:
    """Fetches each path from `origin` once. `spoil` may replace the response, given the right bytes."""

    def __init__(self, origin, spoil=None):
        self.spoil = spoil
        self.requests = 0
        self.bodies = {}
        self._origin = origin

    @asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_get("/{path:.*}", self._handle)
        async with aiohttp.ClientSession() as self._session, listening(app, "127.0.0.1", 0) as url:
            yield url

    async def _handle(self, request):
        self.requests += 1
        if request.path not in self.bodies:
            self.bodies[request.path] = asyncio.create_task(self._fetch(request.path))
        body = await asyncio.shield(self.bodies[request.path])
        if body is None:
            return web.Response(status=404)
        return await self.spoil(body) if self.spoil else web.Response(body=body)

    async def _fetch(self, path):
        async with self._session.get(self._origin + path) as response:
            return await response.read() if response.status == 200 else None
