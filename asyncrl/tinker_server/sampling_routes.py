"""The routes of a sampling client."""

import asyncio
import time
from typing import Any

from aiohttp import web

from asyncrl.client.sampling import SamplingClient, open_sampling_client
from asyncrl.runtime.errors import UserError
from asyncrl.session.start import load_matching_adapter
from asyncrl.tinker_server import messages, protobuf
from asyncrl.tinker_server.checkpoints import TinkerPath
from asyncrl.tinker_server.context import Context
from asyncrl.tinker_server.errors import Busy
from asyncrl.tinker_server.messages import parse
from asyncrl.tinker_server.prompt_scores import score_prompt
from asyncrl.tinker_server.results import Reply
from asyncrl.tinker_server.samplers import Sampler, Weights
from asyncrl.tinker_server.sessions import SamplingRequest, Session
from asyncrl.types import SamplingParams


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
        context = self._context
        name = message.base_model or context.models.name
        if message.model_path:
            context.models.require_trainable(name)
            weights = await asyncio.to_thread(self._checkpoint_weights, TinkerPath.parse(message.model_path))
        else:
            files = context.models.to_sample(name)
            weights = Weights(files, lambda: SamplingClient(context.backend.engines, files, lora=None, weights=None))
        context.sessions.touch(message.session_id)
        sampler_id = f"{message.session_id}:sample:{message.sampling_session_seq_id}"
        if sampler_id not in context.sessions.samplers:
            context.sessions.samplers.add(sampler_id, Sampler(message.session_id, name, weights, message.model_path))
        return {"sampling_session_id": sampler_id}

    def _checkpoint_weights(self, path: TinkerPath) -> Weights:
        context = self._context
        files = context.models.files
        saved_at = context.store.record(path).time
        folder = str(context.store.folder(path))
        context.models.require_fitting(load_matching_adapter(folder, files).without_reward_head().lora(files))

        def open_client() -> SamplingClient:
            client = open_sampling_client(context.backend.engines, files, str(context.store.folder(path)))
            if context.store.record(path).time != saved_at:
                raise UserError(f"{path} was overwritten after this sampling client was created. Create it again.")
            return client

        return Weights(files, open_client)

    async def _get_sampler(self, request: web.Request) -> Reply:
        sampler_id = request.match_info["sampler"]
        sampler = self._context.sessions.samplers.get(sampler_id)
        return {"sampler_id": sampler_id, "base_model": sampler.model_name, "model_path": sampler.model_path}

    async def _start_sampling(self, request: web.Request) -> Reply:
        body = await request.read()
        message = parse(messages.Sample, body)
        sampler = self._context.sessions.samplers.get(message.sampling_session_id)
        session = self._context.sessions.touch(sampler.session_id)
        limit = self._context.limits.max_sequences
        if message.num_samples > limit:
            raise UserError(f"num_samples is above tinker.max_sequences, {limit}. Make several calls.")
        request_id = f"{message.sampling_session_id}/{message.seq_id}"
        if request_id not in self._context.results:
            self._require_room(session, sampler.weights, message.num_samples, len(body))
            self._admit(session, request_id, sampler.weights, message, len(body))
        sequence_ids = [f"{request_id}/{index}" for index in range(message.num_samples)]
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
        params = SamplingParams(given.max_tokens, given.temperature, given.stop, given.seed, given.top_k, given.top_p)
        if any(isinstance(stop, int) and stop >= weights.files.vocab_size for stop in params.stops):
            raise UserError(f"A stop token is outside the model's vocabulary of {weights.files.vocab_size}.")
        prompt = await weights.files.images.measure_async(message.prompt.converted())
        client = await weights.loaded()
        scores = await score_prompt(client, prompt, message, weights.files.vocab_size)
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
