"""Serves an aiohttp application for the duration of a block."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from asyncrl.runtime.errors import UserError

_BACKLOG = 4096


@asynccontextmanager
async def listening(app: web.Application, host: str, port: int) -> AsyncIterator[str]:
    """Yields the application's address, as http://HOST:PORT. A handler is cancelled if its client disconnects."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        except OSError as error:
            raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}. Name another port.") from None
        bracketed = f"[{host}]" if ":" in host else host
        yield f"http://{bracketed}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
