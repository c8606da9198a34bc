"""The life of a training process, for RL and for the stages alike.

A session holds what outlasts a full disk: the lock on the run folder, the metrics port and the loaded model. It treats
a full disk as a crash that it waits out, and then resumes from the folder.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from asyncrl.config.schema import Training
from asyncrl.models.costs import adapter_warnings, model_costs
from asyncrl.models.files import ModelFiles
from asyncrl.models.stored_adapter import StoredAdapter
from asyncrl.monitoring.catalogue import LEARNER
from asyncrl.monitoring.endpoints import DEFAULT_METRICS_PORT, serving
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.prometheus import PrometheusMetrics
from asyncrl.runtime.errors import first_cause
from asyncrl.runtime.tasks import first_of, run_in_thread
from asyncrl.session.commands import CommandQueue
from asyncrl.session.disk_full import DiskFullWaiter
from asyncrl.session.monitor import RunMonitor
from asyncrl.session.ranks import open_trainer, rank_device
from asyncrl.session.resume import ResumePoint
from asyncrl.session.run import TrainingRun
from asyncrl.session.start import run_dtype
from asyncrl.store.disk_space import is_disk_full
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger_thread import LedgerThread
from asyncrl.store.mailbox import Mailbox
from asyncrl.training.backend import TrainerBackend
from asyncrl.training.rank_group import RankGroup
from asyncrl.weights.adapter import Adapter, Attribute, attributes_of

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Training)
Service: TypeAlias = Callable[[], Coroutine[Any, Any, None]]
"""A coroutine function that runs until it is cancelled."""

_ADAPTERS_OF_SPACE = 6  # a checkpoint is three times the adapter; adapter/, best/ and an evaluation hold one each


class _LoadedModel(NamedTuple):
    trainer: TrainerBackend
    reference: Adapter
    initial_state: bytes


class TrainingSession(Generic[C]):
    """Claims the run folder, loads the trainer, runs a step loop, and waits out a full disk."""

    def __init__(
        self, config: C, files: ModelFiles, start: StoredAdapter | None, ranks: RankGroup | None, stop: asyncio.Event
    ) -> None:
        """`start` is the adapter that the run starts from. When `stop` is set, the run ends its step and saves."""
        self._device = rank_device(config.learner)
        dtype = run_dtype(config, files, self._device)
        self.config = config.model_copy(update={"dtype": dtype, "revision": files.commit})
        self.files = files
        self.start = start
        self.stop = stop
        self.folder = RunFolder(config.run_dir)
        self.commands = CommandQueue(stop)
        self.health = Health(config.learner.health_timeout)
        self.metrics = PrometheusMetrics(LEARNER, self.health)
        self.metrics.set("last_step_timestamp_seconds", time.time())
        self.metrics.set("step_seconds", 0)
        self._ranks = ranks
        self._loading: asyncio.Future[_LoadedModel] | None = None
        self._needed_bytes = 0

    async def download_model(self) -> None:
        """Returns once the model's files are here and hashed, or the session is stopped."""
        log.info("Training %s on %s in %s.", self.config.model, self._device, self.config.dtype)
        costs = model_costs(self.files, is_on_gpu=self._device.type == "cuda")
        for warning in costs + adapter_warnings(self.files, self.config.lora):
            log.warning("%s", warning)
        await first_of(self.stop.wait(), asyncio.to_thread(lambda: self.files.fingerprint))

    @contextmanager
    def claim(self, pages: Mapping[str, Callable[[], Any]] | None = None) -> Iterator[None]:
        """Locks the run folder, takes commands from it, and serves metrics, health and any JSON `pages` over HTTP."""
        host = self.config.learner.metrics_host
        port = self.config.learner.metrics_port
        with (
            self.folder.claim(),
            serving("learner", host, port, self.metrics.registry, self.health, pages or {}, DEFAULT_METRICS_PORT),
        ):
            watching = asyncio.create_task(self.commands.watch(Mailbox(self.folder)))
            try:
                yield
            finally:
                watching.cancel()
                self.commands.write_last_replies(Mailbox(self.folder))

    async def retry_on_full_disk(
        self, resume_and_train: Callable[[], Awaitable[None]], while_waiting: Sequence[Service] = ()
    ) -> None:
        """Calls `resume_and_train`, and calls it again each time that the disk has filled and has space again."""
        waiter = DiskFullWaiter(self.folder.path, self.health)
        while not self.stop.is_set():
            try:
                await resume_and_train()
                return
            except Exception as error:
                cause = first_cause(error)
            if not is_disk_full(cause):
                raise cause
            services = [service() for service in while_waiting]
            await first_of(self.stop.wait(), waiter.wait(cause, self._needed_bytes), *services)
        log.info("Stopped. All that was recorded is on the disk, and the run can be resumed.")

    async def train(
        self,
        ledger: LedgerThread,
        resumed: ResumePoint,
        monitor: RunMonitor,
        step_loop: Callable[[TrainingRun], Awaitable[None]],
        services: Sequence[Service] = (),
        attributes: Sequence[Attribute] = (),
    ) -> bool:
        """Loads the trainer and runs the step loop. Returns whether the run reached its end.

        The `services` start at once, so that workers can load their models meanwhile. A reward model has `attributes`.
        """
        step = resumed.step
        with monitor.reporting(self.stop):
            async with asyncio.TaskGroup() as tasks:
                background = [tasks.create_task(service()) for service in (monitor.run, *services)]
                model = await first_of(self.stop.wait(), self._restore_model(resumed, attributes))
                if not self.stop.is_set():
                    run = TrainingRun(self.config, model.trainer, model.reference, ledger, monitor, step, self.stop)
                    background.append(tasks.create_task(run.writer.run()))
                    await run.mend_best()
                    with monitor.training():
                        await step_loop(run)
                        await run.save()
                    step = run.step
                monitor.state = "stopped" if self.stop.is_set() else "finished"
                for task in background:
                    task.cancel()
        if monitor.state == "stopped":
            log.info("Stopped after step %d. The run is saved, and can be resumed.", step)
        return monitor.state == "finished"

    async def _restore_model(self, resumed: ResumePoint, attributes: Sequence[Attribute]) -> _LoadedModel:
        """Returns the model in the state of the resume point. Its base weights are loaded only once a process."""
        if self._loading is None:
            self._loading = asyncio.get_running_loop().run_in_executor(None, self._load_model, attributes)
        model = await asyncio.shield(self._loading)
        self._needed_bytes = _ADAPTERS_OF_SPACE * len(model.reference.data)
        await run_in_thread(model.trainer.load, resumed.checkpoint or model.initial_state)
        resumed.checkpoint = None
        return model

    def _load_model(self, attributes: Sequence[Attribute]) -> _LoadedModel:
        trainer = open_trainer(self.config, self.files, self._device, self._ranks, attributes)
        if self.start:
            has_same_head = bool(attributes) and attributes_of(self.start.peft_config) == list(attributes)
            start = self.start if has_same_head else self.start.without_reward_head()
            trainer.start_from(start.adapter)
        return _LoadedModel(trainer, trainer.snapshot(), trainer.save())
