"""Starting a stage, new or resumed, and ending it."""

import asyncio
import json
import logging
import secrets
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from asyncrl.config.stages import DpoConfig, OfflineConfig, RewardModelConfig, SftConfig, StageConfig
from asyncrl.models.base import pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.catalogue import LEARNER
from asyncrl.monitoring.endpoints import DEFAULT_METRICS_PORT, serving
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.meters import PrometheusMetrics
from asyncrl.monitoring.progress import Progress
from asyncrl.monitoring.sinks import tracking
from asyncrl.monitoring.summary import print_stage_summary
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.runtime.tasks import first_of
from asyncrl.session.ranks import leading, open_trainer, own_device
from asyncrl.session.resume import newest_checkpoint, record_settings, require_same_run
from asyncrl.session.start import find_start, keep_start, shaped_like, without_reward_head
from asyncrl.stages import built, dpo, offline, reward_model, sft
from asyncrl.stages.loop import Loop, Place
from asyncrl.stages.observer import Observer
from asyncrl.stages.plan import Plan
from asyncrl.store.best import Best
from asyncrl.store.choosing import StoredAdapter
from asyncrl.store.disk_space import is_disk_full
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.result_cache import ResultCache
from asyncrl.training.adapting import lora_config
from asyncrl.training.rank_group import RankGroup
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Adapter, Attribute, attributes_of

log = logging.getLogger(__name__)


def preflight(config: StageConfig) -> tuple[StageConfig, ModelFiles, StoredAdapter | None]:
    RunFolder(config.run_dir).require_usable()
    files = ModelFiles.of(config)
    config = shaped_like(start := find_start(config, files), config, files)
    lora_config(files, config.lora)
    return config, files, start


async def make_plan(
    config: StageConfig, files: ModelFiles, start: StoredAdapter | None, is_trial: bool = False
) -> Plan:
    """A trial writes nothing."""
    folder = RunFolder(config.run_dir)
    match config:
        case SftConfig():
            return await (built.plan(config, files) if config.builder else asyncio.to_thread(sft.plan, config, files))
        case DpoConfig():
            return await asyncio.to_thread(dpo.plan, config, files)
        case RewardModelConfig():
            known = _recorded_attributes(folder) or attributes_of(start.peft_config if start else {})
            return await asyncio.to_thread(reward_model.plan, config, files, known)
    assert isinstance(config, OfflineConfig)
    return await offline.plan(config, files, None if is_trial else ResultCache(folder.path / "scores.jsonl"))


async def run_stage(config: StageConfig, stop: asyncio.Event) -> None:
    """When `stop` is set it ends its step, saves and returns."""
    async with leading(config.learner, stop) as team:
        await _run(config, team, stop)


async def _run(config: StageConfig, team: RankGroup | None, stop: asyncio.Event) -> None:
    config, files, start = preflight(config)
    device, folder = own_device(config.learner), RunFolder(config.run_dir)
    config = config.model_copy(update={"dtype": pick_dtype(config.dtype, device), "revision": files.commit})
    try:
        with folder.claim():
            plan = await first_of(stop.wait(), make_plan(config, files, start))
            await first_of(stop.wait(), asyncio.to_thread(lambda: files.fingerprint))  # it may be downloading
            if not stop.is_set():
                log.info("Training %s on %s in %s.", config.model, device, config.dtype)
                make_trainer = partial(open_trainer, config, files, device, team, plan.attributes)
                with Ledger.open(folder.ledger) as ledger:
                    await _train(config, files, start, plan, make_trainer, ledger, stop)
    except Exception as error:
        if is_disk_full(first_cause(error)):
            raise UserError(f"The disk of {folder.path} is full. Make room, and run this again to go on.") from None
        raise first_cause(error) from None


async def _train(
    config: StageConfig,
    files: ModelFiles,
    start: StoredAdapter | None,
    plan: Plan,
    make_trainer: Callable[[], Trainer],
    ledger: Ledger,
    stop: asyncio.Event,
) -> None:
    folder, settings = RunFolder(config.run_dir), config.learner
    place, state = _resume(config, files, start, plan, ledger)
    meters = PrometheusMetrics(LEARNER, health := Health(settings.health_timeout))
    progress = Progress(place.step, place.last_step(config, plan.train), "starting")
    with (
        serving(
            "learner", settings.metrics_host, settings.metrics_port, meters.registry, health, {}, DEFAULT_METRICS_PORT
        ),
        tracking(config, ledger.fact("run", secrets.token_hex(8)), place.step) as track,
    ):
        observer = Observer(folder, ledger, meters, health, progress, track)
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(observer.run())
            loaded = await first_of(stop.wait(), asyncio.to_thread(_load, make_trainer, start, plan, state))
            if not stop.is_set():
                (trainer, reference), state, observer.state = loaded, None, "running"
                with progress:
                    is_done = await Loop(config, plan, place, ledger, trainer, reference, observer).run(stop)
                observer.state = "finished" if is_done else "stopped"
            watching.cancel()
    if observer.state != "finished":
        return log.info("Stopped after step %d. The run is saved, and can be resumed.", ledger.last_finished_step())
    results = ledger.step_metrics(0), ledger.evaluations(), Best(folder).record()
    print_stage_summary(folder.path, config.stage, *results, plan.skipped)


def _resume(
    config: StageConfig, files: ModelFiles, start: StoredAdapter | None, plan: Plan, ledger: Ledger
) -> tuple[Place, bytes | None]:
    folder = RunFolder(config.run_dir)
    require_same_run(config, config.stage, files.fingerprint, ledger)
    keep_start(config, start, folder, ledger)
    if (began := ledger.fact("attributes", now := list(map(asdict, plan.attributes)))) != now:
        names = json.dumps([each["name"] for each in began])
        raise UserError(f"{folder.path} began with a head for {names}. Give it such data, or set a new run_dir.")
    (step, state), recorded = newest_checkpoint(folder, ledger), ledger.last_recorded_step()
    ledger.forget_steps(after=step)
    place = Place.after(step, ledger, plan.train)
    if step >= place.last_step(config, plan.train):
        log.info("This run has no steps left. To train on, give it more steps or epochs.")
    elif recorded:
        log.info("Resuming after step %d.", step)
    if step and plan.held_out and (ledger.evaluations().get(0) or {}).get("eval_test") != plan.held_out.checksum:
        log.warning("The held-out rows are not those that this run began with, so it may have trained on some.")
    record_settings(config, {"data.rows": plan.train.count, "data.checksum": plan.train.checksum}, folder, ledger)
    return place, state


def _load(
    make_trainer: Callable[[], Trainer], start: StoredAdapter | None, plan: Plan, state: bytes | None
) -> tuple[Trainer, Adapter]:
    """Also gives the starting policy, which is the reference however often the run is resumed."""
    trainer = make_trainer()
    if start:
        keeps_head = bool(plan.attributes) and attributes_of(start.peft_config) == list(plan.attributes)
        trainer.start_from((start if keeps_head else without_reward_head(start)).adapter)
    reference = trainer.snapshot()
    if state:
        trainer.load(state)
    return trainer, reference


def _recorded_attributes(folder: RunFolder) -> list[Attribute]:
    if not folder.ledger.exists():
        return []
    with Ledger.open(folder.ledger) as ledger:
        return [Attribute(**each) for each in ledger.known("attributes") or []]
