"""The HTTP application: it checks the key, finds the route, and turns the route's reply or error into a response."""

import hmac
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncrl.runtime.errors import UserError, first_line, shortened
from asyncrl.tinker_server.checkpoint_routes import DOWNLOAD_ROUTE, CheckpointRoutes
from asyncrl.tinker_server.context import Context
from asyncrl.tinker_server.errors import Busy, NotFound
from asyncrl.tinker_server.results import Reply
from asyncrl.tinker_server.sampling_routes import SamplingRoutes
from asyncrl.tinker_server.session_routes import SessionRoutes
from asyncrl.tinker_server.training_routes import TrainingRoutes

log = logging.getLogger(__name__)

_STATUSES: dict[type[UserError], int] = {NotFound: 404, Busy: 429}
_FAILED = 422  # The SDK would send a request that got a 500 again and again.


def make_app(context: Context) -> web.Application:
    @web.middleware
    async def report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except UserError as error:
            return _refusal(context, _STATUSES.get(type(error), 400), str(error))
        except web.HTTPRequestEntityTooLarge:
            return _refusal(context, 413, context.too_large)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            route = shortened(f"{request.method} {request.path}", 300)
            return _refusal(context, 404, f"This server does not have {route}. See asyncrl's docs/tinker.md.")
        except (ConnectionError, EOFError, web.RequestPayloadError):
            return _refusal(context, 400, "The request's body is cut off, or not encoded as its headers say.")
        except Exception as error:
            log.exception("%s %s failed.", request.method, request.path)
            return _refusal(context, _FAILED, f"The server failed: {first_line(error)}")

    app = web.Application(client_max_size=context.max_request_bytes, middlewares=[report_errors])
    checkpoints = CheckpointRoutes(context)
    for group in (SessionRoutes(context), TrainingRoutes(context), SamplingRoutes(context), checkpoints):
        for method, path, handler in group.routes():
            app.router.add_route(method, f"/api/v1/{path}", partial(_answer, context, handler))
    app.router.add_get(DOWNLOAD_ROUTE, checkpoints.download)
    return app


async def _answer(
    context: Context, handler: Callable[[web.Request], Awaitable[Reply | web.Response]], request: web.Request
) -> web.Response:
    given_key = request.headers.get("X-API-Key", "").encode(errors="replace")
    if not hmac.compare_digest(given_key, context.key.encode()):
        return _refusal(context, 401, "The key is wrong. Set TINKER_API_KEY to the one that the server has.")
    reply = await handler(request)
    if isinstance(reply, web.Response):
        return reply
    if isinstance(reply, bytes):
        return web.Response(body=reply, content_type="application/x-protobuf")
    return web.json_response(reply)


def _refusal(context: Context, status: int, message: str) -> web.Response:
    context.metrics.add("tinker_refusals_total", 1, str(status))
    return web.json_response({"detail": message}, status=status)
