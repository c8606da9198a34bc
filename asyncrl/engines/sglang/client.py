"""HTTP calls to one SGLang server. Each has a deadline, and each way to fail has its own exception."""

import errno
import io
import json
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from asyncrl.runtime.errors import UserError


class Unavailable(Exception):
    """No answer came, or none that will last. The call may be made again."""


class NotListening(Unavailable):
    pass


class Overdue(Unavailable):
    pass


class Refused(UserError):
    """The server understood the call and declined it."""


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    url: str
    api_key: str | None = field(repr=False)
    admin_key: str | None = field(repr=False)

    async def call(self, route: str, body: Any = None, *, seconds: float, admin: bool = False) -> Any:
        """A GET, or with a body (plain data, or JSON as bytes) a POST."""
        key = self.admin_key if admin else self.api_key
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        if self.session.closed:
            raise Unavailable("it was being restarted")
        try:
            async with self.session.request(
                "GET" if data is None else "POST",
                self.url + route,
                data=data and io.BytesIO(data),
                headers={"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})},
                timeout=aiohttp.ClientTimeout(total=seconds),
                allow_redirects=False,
            ) as response:
                status, content = response.status, await response.read()
        except TimeoutError:
            raise Overdue(f"{route} had no answer after {seconds:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            if getattr(error, "errno", None) == errno.ECONNREFUSED:
                raise NotListening("nothing listens at its address") from None
            raise Unavailable(f"{route} failed: {error}") from None
        return self._read(route, status, content, admin)

    def _read(self, route: str, status: int, content: bytes, admin: bool) -> Any:
        server = f"SGLang at {self.url}"
        if status in (401, 403):
            variable, flag = ("SGLANG_ADMIN_API_KEY", "--admin-api-key") if admin else ("SGLANG_API_KEY", "--api-key")
            fault = "refuses the key" if (self.admin_key if admin else self.api_key) else "wants a key"
            raise UserError(f"{server} {fault}. Set {variable}, in the worker's environment, to its {flag}.")
        if status >= 500 or status == 429:
            raise Unavailable(f"{route} answered {status} {content[:200].decode(errors='replace')}".strip())
        try:
            answer = json.loads(content or "null")
            if status == 200:
                return answer
            if status == 400:
                error = answer.get("error_message") or answer["error"]
                raise Refused(f"{server} refuses {route}: {error['message'] if isinstance(error, dict) else error}")
        except (ValueError, KeyError, AttributeError):
            pass
        raise UserError(
            f"{self.url} does not answer {route} as SGLang 1.0 does (status {status}). Set rollout.url to the server "
            "itself, with no /v1."
        )
