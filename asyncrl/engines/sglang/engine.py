"""Sampling through SGLang. A reply is one or more segments, each a request of its own under one version."""

import asyncio
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from asyncrl.config.schema import EngineSettings
from asyncrl.engines.generation import Generation
from asyncrl.engines.idling import IdleClock, saturation
from asyncrl.engines.sglang.adapters import Adapters
from asyncrl.engines.sglang.client import Unavailable
from asyncrl.engines.sglang.flags import adapter_slots
from asyncrl.engines.sglang.inspection import require_servable
from asyncrl.engines.sglang.prompts import Prompt, Prompts
from asyncrl.engines.sglang.server import Connection, Server
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import BASE_VERSION, Completion, ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter

_REQUEST_SECONDS = 3600.0  # on a server that is otherwise healthy, and so only a backstop


@dataclass
class _Prefill:
    shared: bool = False
    done: asyncio.Event = field(default_factory=asyncio.Event)


class SGLangEngine:
    def __init__(self, config: EngineSettings, files: ModelFiles, run: str, report: Callable[[str], None]) -> None:
        fit, settings = AdapterSpec(files, config.lora), config.rollout.sglang
        require_servable(files, config.lora)
        self._files, self._report, self.segment_tokens = files, report, settings.segment_tokens
        self._request_seconds = max(_REQUEST_SECONDS, config.longest_timeout)
        self._server = Server(config, files, fit.targets, report)
        prefix = f"asyncrl-{run}-{secrets.token_hex(4)}"
        self._adapters = Adapters(self._server, fit, prefix, adapter_slots(config), settings.stall_timeout)
        self._seats = asyncio.Semaphore(config.rollout.max_sequences)
        self._prefills: dict[tuple[int | None, tuple[int, ...]], _Prefill] = {}
        self._requests: set[asyncio.Task[None]] = set()
        self._idle, self._prompts = IdleClock(), Prompts(files.images)
        self.context = files.context
        self.saturation = saturation(config.rollout.device == "cpu", config.rollout.max_sequences)

    @property
    def retries(self) -> int:
        return self._server.retries

    @property
    def idle_seconds(self) -> float:
        return self._idle.seconds

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._server.supervise(self._adapters.leave))
            try:
                await self._adapters.tidy()
            finally:
                for request in self._requests:
                    request.cancel()

    async def ready(self, context: int) -> None:
        limits = (await self._server.connection()).findings
        if limits.sequence < context:
            raise UserError(
                f"SGLang takes sequences of {limits.sequence} tokens, and this run needs {context}. "
                "Raise its --context-length or its memory (--max-total-tokens), or lower sampling.max_tokens."
            )
        self.context = min(self._files.context, limits.prompt + 1)  # it holds a few tokens back from any prompt
        if limits.sequence < self._files.context:
            self._report(
                f"Sampling with SGLang, which ends episodes at {self.context} tokens, short of the model's "
                f"{self._files.context}. Its --context-length and memory set that."
            )

    async def load(self, version: int, adapter: Adapter) -> None:
        await self._adapters.add(version, adapter)

    async def unload(self, version: int) -> None:
        self._adapters.drop(version)

    async def sample(self, prompt: ModelInput, params: SamplingParams, version: int | None = None) -> Completion:
        if version not in (None, BASE_VERSION, *self._adapters.slots.wanted):
            raise LookupError(f"version {version} is not loaded")
        with self._idle.busy():
            prompt = await self._files.images.measuring(prompt)
            generation = Generation(prompt, params, version, self._files, self.context)
            sent = await self._prompts.of(prompt)
            async with self._seats:
                await self._share_prefill(generation, sent)
                while not generation.stop_reason:
                    await self._extend(generation, sent, self.segment_tokens or generation.room)
        return generation.completion()

    async def logprobs(self, tokens: ModelInput, version: int) -> list[float]:
        tokens = await self._files.images.measuring(tokens)
        if fault := self._files.prompt_fault(ints := tokens.to_ints(), self.context):
            raise ProblemError(fault)
        sent = await self._prompts.of(tokens)

        async def request(connection: Connection) -> list[float]:
            params = {"max_new_tokens": 1}
            body = sent.body([]) | {"sampling_params": params, "return_logprob": True, "logprob_start_len": 0}
            async with self._adapters.using(connection, version) as name:
                answer = await connection.client.call(
                    "/generate", body | {"lora_path": name}, seconds=self._request_seconds
                )
            sent.require_read_as_sent(answer, [])
            read = (answer["meta_info"].get("input_token_logprobs") or [])[1:]
            is_read = (own < 0 or (p is not None and own == token) for (p, token, *_), own in zip(read, ints[1:]))  # noqa: B905
            if len(read) != len(ints) - 1 or not all(is_read):
                raise Unavailable("a prompt came back without its logprobs")
            self._server.replied()
            return [logprob or 0.0 for logprob, *_ in read]

        async with self._seats:
            return await self._server.retrying(request)

    async def _share_prefill(self, generation: Generation, sent: Prompt) -> None:
        """Requests that arrive together each compute their prompt. So one goes ahead by a token, to cache it."""
        key = generation.pinned, tuple(generation.prompt)
        if prefill := self._prefills.get(key):
            prefill.shared = True
            await prefill.done.wait()
            return
        prefill = self._prefills[key] = _Prefill()
        try:
            await asyncio.sleep(0)  # a group's episodes start in one turn of the event loop
            if prefill.shared:
                await self._extend(generation, sent, 1)
        finally:
            del self._prefills[key]
            prefill.done.set()

    async def _extend(self, generation: Generation, sent: Prompt, tokens: int) -> None:
        """A request outlives a caller that is cancelled, because an abort can leave its adapter stuck on the server."""
        request = asyncio.create_task(self._server.retrying(partial(self._request, generation, sent, tokens)))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        try:
            await asyncio.shield(request)
        except asyncio.CancelledError:
            generation.stop_reason = "length"  # so that it is not sent again after an outage
            raise

    async def _request(self, generation: Generation, sent: Prompt, tokens: int, connection: Connection) -> None:
        if generation.stop_reason:
            return
        version = self._adapters.slots.latest if generation.pinned is None else generation.pinned
        params = {
            "max_new_tokens": min(tokens, generation.room),
            "temperature": generation.temperature,
            "stop_token_ids": sorted(generation.stop_tokens),
            "stop": generation.stop_strings,
            "skip_special_tokens": False,
        }
        body = sent.body(generation.tokens) | {"sampling_params": params, "return_logprob": True}
        if is_watching := bool(generation.watched and not generation.tokens):
            body["token_ids_logprob"] = generation.watched
        async with self._adapters.using(connection, version) as name:
            answer = await connection.client.call(
                "/generate", body | {"lora_path": name}, seconds=self._request_seconds
            )
        sent.require_read_as_sent(answer, generation.tokens)
        sampled = answer["meta_info"].get("output_token_logprobs") or []
        if not sampled or [token for _, token, *_ in sampled] != answer["output_ids"]:
            raise Unavailable(
                f"a reply came without its tokens or logprobs ({answer['meta_info'].get('finish_reason')})"
            )
        if not all(logprob is not None and math.isfinite(logprob) for logprob, *_ in sampled):
            raise Unavailable("a reply's logprobs are not finite")
        if is_watching:
            first = (answer["meta_info"].get("output_token_ids_logprobs") or [[]])[0]
            if [token for logprob, token, *_ in first if logprob is not None] != generation.watched:
                raise Unavailable("a reply came without the logprobs that were asked for")
            generation.watched_logprobs = [logprob for logprob, *_ in first]
        self._server.replied()
        for logprob, token, *_ in sampled:
            if not generation.stop_reason:  # the server misses a stop string that began in the segment before
                generation.append(token, logprob, version)
