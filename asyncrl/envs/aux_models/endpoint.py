"""A model behind an OpenAI-compatible chat route, asked within its rate limits, and again when it fails."""

import asyncio
import json
import logging
import math
import os
import random
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import aiohttp

from asyncrl.config.env import OtherModel
from asyncrl.envs.aux_models.provider import NoAnswer
from asyncrl.images.messages import MARK, in_parts
from asyncrl.images.reading import viewed_url
from asyncrl.rendering.reasoning import split_reasoning
from asyncrl.rendering.renderer import Reply
from asyncrl.runtime.errors import UserError
from asyncrl.types import Message

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 120.0
_UNREADABLE, _SECOND_TEMPERATURE = 3, 0.7  # a greedy reply would only come again
_LARGEST_ANSWER = 16 << 20
# The server tokenises what it is sent, with a tokenizer that is not known here. These are the families' forms.
_CONTROL = re.compile(
    r"<(?=[|\uff5c]|/?s>|(?:start|end)_of_turn>|[be]os>|\w+\|>)|\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_[A-Z]+|gMASK)\])"
)


class _Again(Exception):
    pass


class Endpoint:
    def __init__(self, settings: OtherModel, key: str, max_tokens: int, temperature: float) -> None:
        """`key` is the name of its table in the config."""
        self._settings, self._key = settings, key
        self._url = str(settings.url).rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._body: dict[str, Any] = {"model": settings.model or "default", "temperature": temperature}
        self._body |= ({} if "max_completion_tokens" in settings.args else {"max_tokens": max_tokens}) | settings.args
        self._seats, self._gate = asyncio.Semaphore(settings.concurrency), asyncio.Lock()
        self._not_before, self._troubles, self._secret = 0.0, 0, ""
        self._session: aiohttp.ClientSession | None = None

    @property
    def is_full(self) -> bool:
        """Not under a rate limit, which another worker would have to share."""
        return self._seats.locked() and not self._settings.requests_per_minute

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._secret = os.environ.get(self._settings.secret or "", "").strip()
        if self._settings.secret and not self._secret:
            raise UserError(f"{self._key} needs the environment variable {self._settings.secret}. Set it.")
        if not (self._secret.isascii() and self._secret.isprintable()):
            raise UserError(f"{self._settings.secret} holds a line break or another odd character. Set it to the key.")
        headers = {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        timeout = aiohttp.ClientTimeout(total=self._settings.timeout)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as self._session:
            yield

    async def reply(self, messages: Sequence[Message], seed: int | None = None) -> Reply:
        return await self.ask(messages, lambda reply: reply)

    async def ask(self, messages: Sequence[Message], read: Callable[[Reply], T | None]) -> T:
        """`read` gives None for a reply that makes no sense, which is asked for again."""
        sent = [{"role": each["role"], "content": _CONTROL.sub(r"\g<0> ", each["content"])} for each in messages]
        for said, message in zip(sent, messages, strict=True):
            if images := message.get("images"):
                urls = [await asyncio.to_thread(viewed_url, image) for image in images]
                parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
                said["content"] = in_parts(said["content"], MARK, parts)
        body, unreadable = self._body | {"messages": sent}, 0
        async with self._seats:
            for attempt in range(1, self._settings.attempts + 1):
                try:
                    if (value := read(reply := await self._request(body))) is not None:
                        return value
                    cut = f" It was cut: raise {self._key}.max_tokens." * reply.truncated
                    fault, pause = f"its reply cannot be read: {self._blanked(reply.text)[-100:]!r}.{cut}", 0.0
                    body["temperature"], unreadable = body["temperature"] or _SECOND_TEMPERATURE, unreadable + 1
                except _Again as error:
                    fault, pause = (
                        str(error),
                        min(FIRST_PAUSE_SECONDS * 2 ** min(attempt - 1, 10), _LONGEST_PAUSE_SECONDS),
                    )
                self._troubles += 1
                if self._troubles.bit_count() == 1:  # ever more rarely
                    log.warning("%s: %d requests have failed so far. In the last, %s", self._key, self._troubles, fault)
                if attempt == self._settings.attempts or unreadable == _UNREADABLE:
                    break
                await asyncio.sleep(pause * random.uniform(0.5, 1))
        raise NoAnswer(f"{self._key} gave no answer in {attempt} attempts. In the last, {fault}")

    def _blanked(self, text: str) -> str:
        """Before it is shortened, which could leave half a key."""
        return text.replace(self._secret, f"[{self._settings.secret}]") if self._secret else text

    async def _request(self, body: dict[str, Any]) -> Reply:
        assert self._session
        await self._keep_pace()
        try:
            async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                content = b""
                while len(content) <= _LARGEST_ANSWER and (chunk := await response.content.readany()):
                    content += chunk
        except TimeoutError:
            raise _Again(f"it took more than {self._settings.timeout:g} s.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _Again(f"{self._url} could not be reached ({error}).") from None
        text = " ".join(self._blanked(content[:10_000].decode(errors="replace")).split())
        said = f"{self._url} answered {response.status}: {text[:300]}"
        if response.status in (408, 409, 429) or response.status >= 500:
            self._hold_back(response.headers.get("Retry-After", ""))
            raise _Again(said)
        if response.status in (400, 413, 422):  # such as a text that is too long for it, which another may not be
            raise NoAnswer(said)
        if response.status != 200:
            key = "secret, which names the variable with its key" if response.status in (401, 403) else "url and model"
            raise UserError(f"{said} Check {self._key}.{key}.")
        return _reply(content, said)

    async def _keep_pace(self) -> None:
        async with self._gate:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._not_before = time.monotonic() + 60 / (self._settings.requests_per_minute or math.inf)

    def _hold_back(self, retry_after: str) -> None:
        """Every request, since the limit is on them all."""
        with suppress(ValueError):
            if (seconds := float(retry_after)) > 0:
                self._not_before = max(self._not_before, time.monotonic() + min(seconds, _LONGEST_PAUSE_SECONDS))


def _reply(content: bytes, said: str) -> Reply:
    try:
        choice = json.loads(content)["choices"][0]
        text = choice["message"]["content"] or ""
        answer, reasoning = split_reasoning(
            "".join(part.get("text", "") for part in text) if type(text) is list else text
        )
        return Reply(answer, reasoning or "", choice.get("finish_reason") == "length")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _Again(f"{said}, which is no chat completion.") from None
