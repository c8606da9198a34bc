"""The routes of a training client. Each of its requests takes its place in the order, even one that is refused."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import pyrage
from aiohttp import web

from asyncrl.client.adapter_trainer import AdapterTrainer, optimizer_settings
from asyncrl.client.batches import validate_batch
from asyncrl.client.targets import chosen_targets
from asyncrl.config.schema import Lora
from asyncrl.runtime.errors import UserError, first_line
from asyncrl.session.start import load_matching_adapter
from asyncrl.tinker_server import messages, protobuf
from asyncrl.tinker_server.checkpoints import (
    EXTERNAL,
    FOR_SAMPLER,
    STATE,
    CheckpointRecord,
    RunRecord,
    TinkerPath,
    expiry,
)
from asyncrl.tinker_server.context import Context
from asyncrl.tinker_server.messages import InOrder, parse
from asyncrl.tinker_server.results import Reply
from asyncrl.tinker_server.samplers import Sampler, Weights, snapshot_weights
from asyncrl.tinker_server.training_run import TrainingRun, Work

M = TypeVar("M", bound=messages.TrainingRequest)


class TrainingRoutes:
    def __init__(self, context: Context) -> None:
        self._context = context

    def routes(self) -> list[tuple[str, str, Any]]:
        return [
            ("POST", "create_model", self._create_model),
            ("POST", "load_weights", self._load_weights),
            ("POST", "get_info", self._get_info),
            ("POST", "forward_backward", self._forward_backward),
            ("POST", "optim_step", partial(self._in_order, messages.OptimStep, self._optim_step)),
            ("POST", "save_weights", partial(self._in_order, messages.SaveState, self._save_state)),
            ("POST", "save_weights_for_sampler", partial(self._in_order, messages.SaveForSampler, self._for_sampler)),
            ("POST", "save_weights_external", partial(self._in_order, messages.SaveExternal, self._save_external)),
        ]

    async def _create_model(self, request: web.Request) -> Reply:
        message = parse(messages.CreateModel, await request.read())
        models = self._context.models
        config = message.lora_config

        def open_adapter() -> AdapterTrainer:
            lora = Lora(rank=config.rank, targets=self._context.limits.targets)
            targets = chosen_targets(models.files, lora, train_mlp=config.train_mlp, train_attn=config.train_attn)
            return self._new_adapter(lora.model_copy(update={"targets": targets}), config.seed)

        return self._create(message, message.base_model, open_adapter)

    async def _load_weights(self, request: web.Request) -> Reply:
        body = await request.read()
        if parse(InOrder, body).seq_id:
            return await self._in_order(messages.LoadState, self._load_state, request)
        message = parse(messages.CreateModelFromState, body)
        files = self._context.models.files

        def open_adapter() -> AdapterTrainer:
            folder = str(self._context.store.folder(TinkerPath.parse(message.path)))
            lora = load_matching_adapter(folder, files).without_reward_head().lora(files)
            adapter = self._new_adapter(lora, seed=None)
            adapter.load(folder, with_optimizer=message.optimizer)
            return adapter

        return self._create(message, message.base_model or self._context.models.name, open_adapter)

    def _create(self, message: messages.NewModel, model_name: str, open_adapter: Callable[[], AdapterTrainer]) -> Reply:
        async def create(run: TrainingRun) -> Reply:
            adapter = await run.in_thread(open_adapter)
            record = RunRecord(base_model=model_name, lora_rank=adapter.lora.rank, user_metadata=message.user_metadata)
            await run.in_thread(lambda: self._context.store.add_run(run.id, record))
            run.adapter = adapter
            return {"model_id": run.id}

        self._context.models.require_trainable(model_name)
        sessions = self._context.sessions
        request_id = f"{message.model_id}/0"
        if message.model_id not in sessions.runs and request_id not in self._context.results:
            run = sessions.add_run(message.model_id, message.session_id, model_name)
            self._context.results.track(request_id, "create_model", run.submit(0, 0, create))
        return {"request_id": request_id, "model_id": message.model_id}

    def _new_adapter(self, lora: Lora, seed: int | None) -> AdapterTrainer:
        self._context.models.require_fitting(lora)
        return self._context.backend.new_adapter(self._context.models.files, lora, seed)

    async def _get_info(self, request: web.Request) -> Reply:
        run = await self._context.sessions.run(parse(messages.OfModel, await request.read()).model_id)
        if not run.has_adapter:
            raise UserError("This training client has not been created.")
        name = run.model_name
        return {
            "model_id": run.id,
            "model_name": name,
            "model_data": {"arch": run.adapter.files.config.model_type, "model_name": name, "tokenizer_id": name},
            "is_lora": True,
            "lora_rank": run.adapter.lora.rank,
        }

    async def _forward_backward(self, request: web.Request) -> Reply:
        if (request.content_length or 0) > self._context.max_request_bytes:
            beginning = await request.content.readexactly(protobuf.HEADER_BYTES)
            return await self._submit(protobuf.read_place(beginning), 0, "forward_backward", self._refuse_as_too_large)
        body = await request.read()

        async def work(run: TrainingRun) -> Reply:
            return await run.in_thread(lambda: self._run_pass(run.adapter, body))

        return await self._submit(protobuf.read_place(body), len(body), "forward_backward", work)

    async def _refuse_as_too_large(self, run: TrainingRun) -> Reply:
        run.adapter.spoil_step(self._context.too_large)
        raise UserError(self._context.too_large)

    def _run_pass(self, adapter: AdapterTrainer, body: bytes) -> Reply:
        is_backward = True
        try:
            message = protobuf.parse_pass(body)
            is_backward = not message.forward_only
            request = protobuf.read_pass(message)
            batch = validate_batch(request.data, request.loss, request.options, adapter.files, for_backward=is_backward)
        except Exception as error:
            if is_backward:  # It may be one part of a batch whose other parts have been accepted.
                adapter.spoil_step(first_line(error))
            raise
        output = adapter.forward_backward(batch) if is_backward else adapter.forward(batch)
        tokens = sum(datum.model_input.length for datum in batch.data)
        self._context.metrics.add("tinker_tokens_total", tokens, "trained" if is_backward else "scored")
        return protobuf.write_pass(output)

    async def _in_order(
        self, schema: type[M], handle: Callable[[TrainingRun, M], Awaitable[Reply]], request: web.Request
    ) -> Reply:
        body = await request.read()

        async def work(run: TrainingRun) -> Reply:
            return await handle(run, parse(schema, body))

        return await self._submit(parse(InOrder, body), len(body), request.path.rpartition("/")[2], work)

    async def _submit(self, place: InOrder, size: int, kind: str, work: Work) -> Reply:
        """Queues a request, unless it is a repeat. Either way, the reply names the one result."""
        if not place.seq_id:
            raise UserError("The request has no seq_id, so its place among the others is not known.")
        run = await self._context.sessions.run(place.model_id)
        request_id = f"{run.id}/{place.seq_id}"
        if not run.order.has_seen(place.seq_id):
            self._context.results.track(request_id, kind, run.submit(place.seq_id, size, work))
        return {"request_id": request_id, "model_id": run.id}

    async def _optim_step(self, run: TrainingRun, message: messages.OptimStep) -> Reply:
        settings = optimizer_settings(message.adam_params)
        norm = await run.in_thread(lambda: run.adapter.optim_step(settings))
        run.has_unsaved_steps = True
        return {"metrics": {"grad_norm": norm}}

    async def _load_state(self, run: TrainingRun, message: messages.LoadState) -> Reply:
        folder = self._context.store.folder(TinkerPath.parse(message.path))
        await run.in_thread(lambda: run.adapter.load(str(folder), with_optimizer=message.optimizer))
        run.has_unsaved_steps = False
        return {"path": message.path, "model_id": run.id}

    async def _save_state(self, run: TrainingRun, message: messages.SaveState) -> Reply:
        read_files = partial(run.adapter.checkpoint_files, with_optimizer=True)
        reply = await self._save(run, STATE, message, read_files, message.overwrite)
        run.has_unsaved_steps = False
        return reply

    async def _for_sampler(self, run: TrainingRun, message: messages.SaveForSampler) -> Reply:
        if message.path is not None:
            read_files = partial(run.adapter.checkpoint_files, with_optimizer=False)
            return await self._save(run, FOR_SAMPLER, message, read_files, overwrite=True)

        def snapshot() -> Weights:
            adapter = run.adapter
            file = self._context.store.scratch / secrets.token_hex(8)
            return snapshot_weights(
                self._context.backend.engines, adapter.files, adapter.lora, adapter.snapshot(), file
            )

        weights = await run.in_thread(snapshot)
        sampler = Sampler(
            run.session_id, run.model_name, weights, run_id=run.id, is_inflight=message.kind == "inflight"
        )
        sampler_id = f"{run.session_id}:snapshot:{secrets.token_hex(8)}"
        self._context.sessions.samplers.add(sampler_id, sampler)
        return {"sampling_session_id": sampler_id}

    async def _save_external(self, run: TrainingRun, message: messages.SaveExternal) -> Reply:
        try:
            recipients = [pyrage.x25519.Recipient.from_str(key) for key in message.age_encryption_recipients or ()]
        except pyrage.RecipientError:
            raise UserError('Each of age_encryption_recipients must be a public key that begins "age1".') from None

        def read_files() -> dict[str, bytes]:
            files = run.adapter.checkpoint_files(with_optimizer=False)
            if not recipients:
                return files
            return {f"{name}.age": pyrage.encrypt(content, recipients) for name, content in files.items()}

        return await self._save(run, EXTERNAL, message, read_files, overwrite=True)

    async def _save(
        self,
        run: TrainingRun,
        kind: str,
        message: messages.Save,
        read_files: Callable[[], dict[str, bytes]],
        overwrite: bool,
    ) -> Reply:
        path = TinkerPath(run.id, kind, message.path or "")
        record = CheckpointRecord(expires_at=expiry(message.ttl_seconds), user_metadata=message.user_metadata)
        await run.in_thread(lambda: self._context.store.write(path, read_files(), record, overwrite))
        return {"path": str(path)}
