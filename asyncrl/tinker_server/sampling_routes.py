"""The routes of a sampling client."""

import asyncio
import hashlib
import logging
import time
from functools import cache
from typing import Any

from aiohttp import web

from asyncrl.client.sampling import SampledSequence, SamplingClient, open_sampling_client
from asyncrl.runtime.errors import UserError
from asyncrl.session.start import load_matching_adapter
from asyncrl.tinker_server import messages, protobuf
from asyncrl.tinker_server.checkpoints import TinkerPath
from asyncrl.tinker_server.context import Context
from asyncrl.tinker_server.errors import Busy
from asyncrl.tinker_server.messages import parse
from asyncrl.tinker_server.prompt_scores import score_prompt
from asyncrl.tinker_server.results import Reply
from asyncrl.tinker_server.samplers import Sampler, SamplerSource, Weights
from asyncrl.tinker_server.sessions import SamplingRequest, Session
from asyncrl.types import SamplingParams, UntilLength

log = logging.getLogger(__name__)


class SamplingRoutes:
    def __init__(self, context: Context) -> None:
        self._context = context

    def routes(self) -> list[tuple[str, str, Any]]:
        return [
            ("POST", "create_sampling_session", self._create_sampler),
            ("GET", "samplers/{sampler}", self._get_sampler),
            ("POST", "asample", self._start_sampling),
            ("POST", "cancel_future", self._cancel),
        ]

    async def _create_sampler(self, request: web.Request) -> Reply:
        message = parse(messages.CreateSampler, await request.read())
        path = TinkerPath.parse(message.model_path) if message.model_path else None
        saved_at = (await asyncio.to_thread(self._context.store.record, path)).time if path else None
        name = message.base_model or self._context.models.name
        source = SamplerSource(model_name=name, model_path=message.model_path, saved_at=saved_at)
        sampler_id = source.sampler_id(message.session_id, message.sampling_session_seq_id)
        await self._sampler(sampler_id)
        return {"sampling_session_id": sampler_id}

    async def _sampler(self, sampler_id: str) -> Sampler:
        """Returns a sampler. One whose id says what it samples from is opened if need be, as after a restart."""
        context = self._context
        samplers = context.sessions.samplers
        if sampler_id not in samplers and (source := SamplerSource.of(sampler_id)):
            weights = await asyncio.to_thread(self._weights_of, source)
            session_id, _, _ = sampler_id.partition(":")
            context.sessions.touch(session_id)
            if sampler_id not in samplers:
                samplers.add(sampler_id, Sampler(session_id, source.model_name, weights, source.model_path))
        return samplers.get(sampler_id)

    def _weights_of(self, source: SamplerSource) -> Weights:
        context = self._context
        files = context.models.to_sample(source.model_name)
        if not source.model_path:
            return Weights(files, lambda: SamplingClient(context.backend.engines, files, lora=None, weights=None))
        context.models.require_trainable(source.model_name)
        path = TinkerPath.parse(source.model_path)
        folder = str(context.store.folder(path))
        context.models.require_fitting(load_matching_adapter(folder, files).without_reward_head().lora(files))

        def open_client() -> SamplingClient:
            client = open_sampling_client(context.backend.engines, files, str(context.store.folder(path)))
            if context.store.record(path).time != source.saved_at:
                raise UserError(f"{path} was overwritten after this sampling client was created. Create it again.")
            return client

        return Weights(files, open_client)

    async def _get_sampler(self, request: web.Request) -> Reply:
        sampler_id = request.match_info["sampler"]
        sampler = await self._sampler(sampler_id)
        return {"sampler_id": sampler_id, "base_model": sampler.model_name, "model_path": sampler.model_path}

    async def _start_sampling(self, request: web.Request) -> Reply:
        body = await request.read()
        message = parse(messages.Sample, body)
        sampler = await self._sampler(message.sampling_session_id)
        session = self._context.sessions.touch(sampler.session_id)
        limit = self._context.limits.max_sequences
        if message.num_samples > limit:
            raise UserError(f"num_samples is above tinker.max_sequences, {limit}. Make several calls.")
        request_id = f"{message.sampling_session_id}/{message.seq_id}"
        if request_id not in self._context.results:
            self._require_room(session, sampler.weights, message.num_samples, len(body))
            self._admit(session, request_id, sampler.weights, message, len(body))
        digest = hashlib.sha256(request_id.encode()).hexdigest()[:24]
        sequence_ids = [f"{digest}-{index}" for index in range(message.num_samples)]
        return {"request_id": request_id, "sample_sequence_ids": sequence_ids}

    def _require_room(self, session: Session, weights: Weights, sequences: int, size: int) -> None:
        limits = self._context.limits
        running = session.sampling.values()
        is_full = (
            sequences + sum(each.sequences for each in running) > limits.max_sequences
            or size + sum(each.size for each in running) > limits.max_queue_mb * 1e6
            or len({weights, *(each.weights for each in running)}) > limits.max_adapters
        )
        if is_full and running:
            raise Busy("This session has as much sampling in progress as it may. Wait for its results.")

    def _admit(self, session: Session, request_id: str, weights: Weights, message: messages.Sample, size: int) -> None:
        def leave(_: object) -> None:
            del session.sampling[request_id]
            weights.requests -= 1
            weights.last_used = time.monotonic()

        task = asyncio.create_task(self._sample(weights, message))
        task.add_done_callback(leave)
        weights.requests += 1
        session.sampling[request_id] = SamplingRequest(task, weights, message.num_samples, size)
        self._context.results.track(request_id, "sample", task)

    async def _sample(self, weights: Weights, message: messages.Sample) -> Reply:
        given = message.sampling_params
        kind = UntilLength if given.stop == [] else SamplingParams  # That is what the SDK means by an empty list.
        params = kind(given.max_tokens, given.temperature, given.stop, given.seed, given.top_k, given.top_p)
        if params.temperature not in (0, 1):
            _warn_of_temperature()
        if any(isinstance(stop, int) and stop >= weights.files.vocab_size for stop in params.stops):
            raise UserError(f"A stop token is outside the model's vocabulary of {weights.files.vocab_size}.")
        prompt = await weights.files.images.measure_async(message.prompt.converted())
        client = await weights.loaded()
        scores = await score_prompt(client, prompt, message, weights.files.vocab_size)
        asks_only_for_scores = params.max_tokens == 1 and scores.are_wanted
        if asks_only_for_scores and prompt.length == weights.files.context:
            return protobuf.write_sample([SampledSequence([], [], "length")] * message.num_samples, scores)
        response = await client.sample_async(prompt, message.num_samples, params)
        tokens = sum(len(sequence.tokens) for sequence in response.sequences)
        self._context.metrics.add("tinker_tokens_total", tokens, "sampled")
        return protobuf.write_sample(response.sequences, scores)

    async def _cancel(self, request: web.Request) -> Reply:
        request_id = parse(messages.OfResult, await request.read()).request_id
        session_id, _, _ = request_id.partition(":")
        session = self._context.sessions.by_id.get(session_id)
        if session and request_id in session.sampling:
            session.sampling[request_id].task.cancel()
        return {}


@cache  # It warns only once.
def _warn_of_temperature() -> None:
    log.warning(
        "A client samples at a temperature other than 1. To train on those replies, it should pass the same "
        '"temperature" in loss_fn_config. Otherwise their importance ratios are far from 1.'
    )
