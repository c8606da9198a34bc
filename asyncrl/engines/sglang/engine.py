"""Samples through SGLang.

A completion is sampled in one or more segments. Each segment is a request of its own under one policy version, so a
completion that is not pinned moves to new weights between segments.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from asyncrl.config.schema import EngineSettings, Lora
from asyncrl.engines import PromptAlternatives
from asyncrl.engines.generation import Generation
from asyncrl.engines.sglang import responses
from asyncrl.engines.sglang.adapters import Adapters
from asyncrl.engines.sglang.cancellation import Cancellation
from asyncrl.engines.sglang.flags import adapter_slots, wants_routes
from asyncrl.engines.sglang.prompts import Prompt, Prompts
from asyncrl.engines.sglang.routes import NoRoutes, RouteReader, RouteRecord
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.engines.sglang.server import Connection, Server
from asyncrl.engines.sglang.targets import require_servable
from asyncrl.engines.utilization import IdleClock, saturation
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import BASE_VERSION, Completion, ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter

T = TypeVar("T")

_REQUEST_SECONDS = 3600.0  # This is only a backstop: health checks find a stalled server much sooner.


@dataclass
class _Prefill:
    """A prompt that one request is about to send, and that others may wait for."""

    has_waiters: bool = False
    done: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Reply:
    """A completion that is being sampled, with what its segments share."""

    generation: Generation
    prompt: Prompt
    routes: RouteRecord


class SGLangEngine:
    """An `Engine` that samples from an SGLang server. `open_engine` describes the constructor's arguments."""

    def __init__(
        self,
        config: EngineSettings,
        files: ModelFiles,
        run: str,
        report: Callable[[str], None],
        *,
        base_only: bool = False,
    ) -> None:
        require_servable(files, None if base_only else config.lora)
        served = None if base_only else ServedAdapter(files, config.lora, config.dtype)
        rollout = config.rollout
        self.context = files.context
        self.saturation = saturation(rollout.device == "cpu", rollout.max_sequences)
        self.segment_tokens = rollout.sglang.segment_tokens
        self._files = files
        self._dtype = config.dtype
        self._report = report
        self._request_seconds = max(_REQUEST_SECONDS, config.longest_timeout)

        self._server = Server(config, files, served, report)
        name_prefix = f"asyncrl-{run}-{secrets.token_hex(4)}"  # Several workers may share a server.
        self._adapters = Adapters(
            self._server, served, name_prefix, adapter_slots(config), rollout.sglang.stall_timeout
        )
        self._prompts = Prompts(files.images)

        self._sequence_slots = asyncio.Semaphore(rollout.max_sequences)
        self._prefills: dict[tuple[int | None, tuple[int, ...]], _Prefill] = {}  # By pinned version and prompt.
        self._requests: set[asyncio.Task[Any]] = set()
        self._idle_clock = IdleClock()
        self._route_reader = RouteReader(files) if served and wants_routes(config, files) else None
        self._has_reported_routes = False

    @property
    def retries(self) -> int:
        return self._server.retries

    @property
    def failed_fast_paths(self) -> int:
        return 0  # The server has its own kernels, and the learner's probes check their results.

    @property
    def idle_seconds(self) -> float:
        return self._idle_clock.seconds

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._server.supervise(on_detach=self._adapters.unload_all))
            try:
                await self._adapters.unload_dropped()
            finally:
                for request in self._requests:
                    request.cancel()

    async def ready(self, context: int) -> None:
        connection = await self._server.connection()
        info = connection.info
        if info.max_sequence_tokens < context:
            raise UserError(
                f"SGLang takes sequences of {info.max_sequence_tokens} tokens, and this run needs {context}. "
                "Raise its --context-length or its memory (--max-total-tokens), or lower sampling.max_tokens."
            )
        # SGLang's limit for a prompt is a few tokens below its context, and a segment's prompt is all tokens so far.
        self.context = min(self._files.context, info.max_prompt_tokens + 1)
        if info.max_sequence_tokens < self._files.context:
            self._report(
                f"Sampling with SGLang, which ends episodes at {self.context} tokens, short of the model's "
                f"{self._files.context}. Its --context-length and memory set that."
            )

    async def load(self, version: int, adapter: Adapter, lora: Lora | None = None) -> None:
        other_shape = None
        if lora:
            require_servable(self._files, lora)
            other_shape = ServedAdapter(self._files, lora, self._dtype)
        await self._adapters.add(version, adapter, other_shape)

    async def unload(self, version: int) -> None:
        self._adapters.drop(version)

    async def sample(self, prompt: ModelInput, params: SamplingParams, version: int | None = None) -> Completion:
        if version not in (None, BASE_VERSION, *self._adapters.slots.wanted):
            raise LookupError(f"version {version} is not loaded")
        with self._idle_clock.busy():
            prompt = await self._files.images.measure_async(prompt)
            generation = Generation(prompt, params, version, self._files, self.context)
            reply = _Reply(generation, await self._prompts.of(prompt), RouteRecord(self._route_reader))
            async with self._sequence_slots:
                await self._share_prefill(reply)
                while not generation.stop_reason:
                    await self._sample_segment(reply, self.segment_tokens or generation.tokens_left)
        return generation.completion(reply.routes.routes(len(generation.prompt) + len(generation.tokens)))

    async def logprobs(self, tokens: ModelInput, version: int, start: int = 1) -> list[float]:
        def read(answer: dict[str, Any], token_ids: list[int]) -> list[float]:
            return responses.prompt_logprobs(answer, token_ids[start - 1 :], self._files.vocab_size)

        return await self._score_prompt(tokens, version, responses.prompt_logprob_fields(start), read)

    async def alternatives(
        self, tokens: ModelInput, version: int, top_k: int, watched: Sequence[int]
    ) -> PromptAlternatives:
        def read(answer: dict[str, Any], token_ids: list[int]) -> PromptAlternatives:
            return responses.prompt_alternatives(answer, len(token_ids) - 1, top_k, list(watched))

        options = responses.prompt_logprob_fields(1) | {"top_logprobs_num": top_k}
        if watched:
            options["token_ids_logprob"] = list(watched)
        return await self._score_prompt(tokens, version, options, read)

    async def _score_prompt(
        self, tokens: ModelInput, version: int, options: dict[str, Any], read: Callable[[dict[str, Any], list[int]], T]
    ) -> T:
        """Sends a prompt with these options, and returns `read(answer, the prompt's token ids)`."""
        tokens = await self._files.images.measure_async(tokens)
        token_ids = tokens.to_ints()
        if fault := self._files.prompt_error(token_ids, self.context):
            raise ProblemError(fault)
        prompt = await self._prompts.of(tokens)

        async def request(cancellation: Cancellation, connection: Connection) -> T:
            answer = await self._generate(cancellation, connection, version, prompt, [], options)
            scores = read(answer, token_ids)
            self._server.record_reply()
            return scores

        async with self._sequence_slots:
            return await self._run_request(request)

    async def _share_prefill(self, reply: _Reply) -> None:
        """Makes requests for the same prompt wait while the first of them samples one token, which caches the prompt.

        Otherwise SGLang would prefill the prompt once for each request that arrives in the same batch.
        """
        key = (reply.generation.pinned_version, tuple(reply.generation.prompt))
        if prefill := self._prefills.get(key):
            prefill.has_waiters = True
            await prefill.done.wait()
            return
        prefill = _Prefill()
        self._prefills[key] = prefill
        try:
            await asyncio.sleep(0)  # A group's episodes all start in one iteration of the event loop.
            if prefill.has_waiters:
                await self._sample_segment(reply, 1)
        finally:
            del self._prefills[key]
            prefill.done.set()

    async def _sample_segment(self, reply: _Reply, max_tokens: int) -> None:
        """Adds up to `max_tokens` tokens to the reply."""
        await self._run_request(partial(self._request_segment, reply, max_tokens))

    async def _run_request(self, attempt: Callable[[Cancellation, Connection], Awaitable[T]]) -> T:
        """Returns the result of `attempt`, retrying after an outage. If the caller is cancelled, it is aborted."""
        cancellation = Cancellation()
        request = asyncio.create_task(self._server.retrying(partial(attempt, cancellation)))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        try:
            return await asyncio.shield(request)
        except asyncio.CancelledError:
            cancellation.cancel()
            raise

    async def _request_segment(
        self, reply: _Reply, max_tokens: int, cancellation: Cancellation, connection: Connection
    ) -> None:
        generation = reply.generation
        version = self._adapters.slots.latest if generation.pinned_version is None else generation.pinned_version
        sampling_params = {
            "max_new_tokens": min(max_tokens, generation.tokens_left),
            "temperature": generation.temperature,
            "stop_token_ids": sorted(generation.stop_tokens),
            "stop": generation.stop_strings,
            "skip_special_tokens": False,
        }
        options: dict[str, Any] = {"sampling_params": sampling_params}
        if generation.ignores_end_tokens:
            sampling_params["ignore_eos"] = True
        if generation.truncation:
            sampling_params |= generation.truncation._asdict()
            options["return_sampling_mask"] = True
        options |= reply.routes.request_fields(connection.info.routes_fault)
        needs_watched_logprobs = generation.watched and not generation.tokens
        if needs_watched_logprobs:
            options["token_ids_logprob"] = generation.watched

        answer = await self._generate(cancellation, connection, version, reply.prompt, generation.tokens, options)
        sampled = responses.sampled_tokens(answer)
        if generation.truncation:
            sampled = responses.with_kept_sets(answer, sampled)
        if needs_watched_logprobs:
            generation.watched_logprobs = responses.watched_logprobs(answer, generation.watched)
        self._server.record_reply()
        length = len(generation.prompt) + len(generation.tokens) + len(sampled)
        try:
            reply.routes.add(answer, length, connection.info.routes_fault)
        except NoRoutes as fault:
            self._report_missing_routes(fault)
        for token in sampled:
            if generation.stop_reason:  # The server misses a stop string that began in the segment before.
                break
            generation.append(token, version)

    def _report_missing_routes(self, fault: NoRoutes) -> None:
        if not self._has_reported_routes:
            self._has_reported_routes = True
            self._report(f"SGLang {fault}. So there is no routing replay, and the learner chooses its own experts.")

    async def _generate(
        self,
        cancellation: Cancellation,
        connection: Connection,
        version: int,
        prompt: Prompt,
        completion: list[int],
        options: dict[str, Any],
    ) -> dict[str, Any]:
        """Calls /generate under one version, for a prompt and its completion so far, and returns the answer."""
        cancellation.check()  # The version of a cancelled request may have been dropped.
        body = prompt.body(completion) | options | {"return_logprob": True}
        async with self._adapters.using(connection, version) as adapter_name:
            body["lora_path"] = adapter_name
            answer = await cancellation.generate(connection.client, body, self._request_seconds)
        prompt.require_read_as_sent(answer, completion)
        return answer
