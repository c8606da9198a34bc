"""Runs `asyncrl tinker-server`: loads the model, answers requests, and saves what is unsaved when it stops."""

import asyncio
import logging
import os
import secrets
from contextlib import AsyncExitStack
from pathlib import Path

from aiohttp import web

from asyncrl.client.backend import Backend
from asyncrl.client.engines import Engines, Served
from asyncrl.client.shared_trainer import SharedTrainer
from asyncrl.config.tinker import TinkerServerConfig
from asyncrl.models.device import pick_dtype
from asyncrl.monitoring import catalogue
from asyncrl.monitoring.endpoints import DEFAULT_METRICS_PORT, serving
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.prometheus import PrometheusMetrics
from asyncrl.monitoring.terminal import say
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.runtime.http import listening
from asyncrl.runtime.tasks import first_of
from asyncrl.session.ranks import as_rank_zero, rank_device
from asyncrl.store.folder import RunFolder
from asyncrl.tinker_server.app import make_app
from asyncrl.tinker_server.checkpoints import CheckpointStore
from asyncrl.tinker_server.context import Context
from asyncrl.tinker_server.models import Models
from asyncrl.tinker_server.results import Results
from asyncrl.tinker_server.sessions import Sessions

log = logging.getLogger(__name__)

KEY_VARIABLE = "TINKER_API_KEY"
_KEY_PREFIX = "tml-"  # The SDK sends no key without it.
_KEY_FILE = "api.key"
_TICK_SECONDS = 0.5
_EXPIRY_SECONDS = 600


async def run_server(config: TinkerServerConfig, host: str, port: int, stop: asyncio.Event) -> None:
    learner = config.learner
    health = Health(learner.health_timeout)
    metrics = PrometheusMetrics(catalogue.TINKER_SERVER, health)
    async with AsyncExitStack() as stack:
        stack.enter_context(
            RunFolder(config.folder).claim("If that is a Tinker server, give this one another run_dir.")
        )
        key = _key(config.folder)
        store = CheckpointStore(config.folder)
        store.recover()
        stack.enter_context(
            serving(
                "learner",
                learner.metrics_host,
                learner.metrics_port,
                metrics.registry,
                health,
                {},
                DEFAULT_METRICS_PORT,
            )
        )
        async with listening(web.Application(), host, port):  # A port in use is then reported before the model loads.
            pass
        say(f"Loading {config.model}.", "dim")
        models = await asyncio.to_thread(Models, config)
        rank_group = await stack.enter_async_context(as_rank_zero(learner, stop))
        device = rank_group.device if rank_group else rank_device(learner)
        dtype = pick_dtype(config.dtype, device)
        engines = Engines(dtype, config.rollout, config.tinker.max_adapters)
        stack.callback(engines.close)
        backend = Backend(learner, dtype, device, engines, rank_group)
        trainer = await asyncio.to_thread(backend.shared_trainer, models.files, models.widest_lora)
        served = await asyncio.wrap_future(engines.submit(_start_engines(engines, models)))

        sessions = Sessions(config.tinker, store)
        context = Context(
            config.tinker, key, models, backend, store, sessions, Results(metrics, health.progressed), metrics
        )
        stack.push_async_callback(sessions.close)
        address = await stack.enter_async_context(listening(make_app(context), host, port))
        health.not_ready = None
        _announce(config, address, key)
        await first_of(
            stop.wait(),
            _keep_house(context, trainer, health),
            _delete_expired_checkpoints(store),
            *(_raise_when_engine_fails(engines, each) for each in served),
        )
        health.not_ready = "it is stopping."
        health.pause()


def _key(folder: Path) -> str:
    """Returns the user's key, or else the folder's own. That is made once, so that clients outlast a restart."""
    file = folder / _KEY_FILE
    source = KEY_VARIABLE
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key:
        if not file.exists():
            write_atomically(file, f"{_KEY_PREFIX}{secrets.token_hex(24)}\n".encode(), mode=0o600)
        source = str(file)
        key = file.read_text(errors="replace").strip()
    if not (key.startswith(_KEY_PREFIX) and key != _KEY_PREFIX and key.isascii()):
        raise UserError(
            f'The key in {source} must be ASCII and begin with "{_KEY_PREFIX}". Remove it to have one made.'
        )
    return key


async def _start_engines(engines: Engines, models: Models) -> list[Served]:
    started = []
    for files in dict.fromkeys([models.files, *models.by_name.values()]):
        served = engines.served(files, models.widest_lora if files is models.files else None)
        await served.call(lambda engine: engine.ready(1))
        started.append(served)
    return started


def _announce(config: TinkerServerConfig, address: str, key: str) -> None:
    say(f"Serving {config.model} at {address}, with checkpoints in {config.folder}. For a client, set:", "bold")
    say(f"export TINKER_BASE_URL={address}")
    is_users_own = key == os.environ.get(KEY_VARIABLE, "").strip()
    say(f"# Set {KEY_VARIABLE} as it is set here." if is_users_own else f"export {KEY_VARIABLE}={key}")


async def _keep_house(context: Context, trainer: SharedTrainer, health: Health) -> None:
    """Frees what is idle and reports what is left, until the trainer has a fault."""
    sessions = context.sessions
    metrics = context.metrics
    while trainer.fault is None:
        sessions.free_idle()
        context.results.forget_old()
        sampling = [request for session in sessions.by_id.values() for request in session.sampling.values()]
        metrics.set("tinker_sessions", len(sessions.by_id))
        metrics.set("tinker_training_clients", len(sessions.runs))
        metrics.set("tinker_loaded_samplers", sessions.samplers.unload_spare())
        metrics.set("tinker_queued_requests", sum(len(run.order) for run in sessions.runs.values()))
        metrics.set("tinker_sequences", sum(request.sequences for request in sampling))
        is_busy = sampling or any(run.is_busy for run in sessions.runs.values())
        health.beat("a request to end" if is_busy else None)
        await asyncio.sleep(_TICK_SECONDS)
    raise RuntimeError(trainer.fault)


async def _delete_expired_checkpoints(store: CheckpointStore) -> None:
    while True:
        try:
            await asyncio.to_thread(store.delete_expired)
        except OSError as error:
            log.warning("Expired checkpoints could not be looked for: %s", error)
        await asyncio.sleep(_EXPIRY_SECONDS)


async def _raise_when_engine_fails(engines: Engines, served: Served) -> None:
    await asyncio.wrap_future(engines.submit(served.raise_when_stopped()))
