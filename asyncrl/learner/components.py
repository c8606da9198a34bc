"""Builds the learner's parts from a resumed ledger and wires them together. They are built anew after a full disk."""

import json
import logging
import time
from dataclasses import dataclass
from functools import partial

from asyncrl.config import Config
from asyncrl.envs.sources import Sources
from asyncrl.learner.buffer import RolloutBuffer
from asyncrl.learner.dispatcher import Dispatcher
from asyncrl.learner.evaluation import Evaluations, evaluation_checksum
from asyncrl.learner.first_release_workers import FirstReleaseWorkers
from asyncrl.learner.lease_ids import LeaseIds
from asyncrl.learner.leaser import Leaser
from asyncrl.learner.metrics import LearnerMetrics
from asyncrl.learner.monitor import LearnerMonitor
from asyncrl.learner.planned_steps import EarlierBatches, earlier_batches, planned_steps
from asyncrl.learner.probes import Probes
from asyncrl.learner.publisher import Publisher
from asyncrl.learner.receiver import ResultReceiver
from asyncrl.learner.router import MessageRouter
from asyncrl.learner.sampler import ProblemSampler
from asyncrl.learner.scheduler import LeaseScheduler
from asyncrl.learner.stop_rules import StopRules
from asyncrl.learner.validator import GroupValidator
from asyncrl.learner.versions import VersionStore
from asyncrl.learner.weight_server import WeightServer
from asyncrl.learner.workers import WorkerPool
from asyncrl.monitoring.progress import Progress
from asyncrl.protocol.learner_socket import LearnerSocket
from asyncrl.protocol.messages import Welcome
from asyncrl.runtime.tasks import run_in_thread
from asyncrl.session.resume import ResumePoint
from asyncrl.session.session import Service, TrainingSession
from asyncrl.store.ledger import Ledger
from asyncrl.store.ledger_thread import LedgerThread

log = logging.getLogger(__name__)


@dataclass
class Components:
    """The parts that the step loop uses, and the services that run beside it."""

    config: Config
    sources: Sources
    scheduler: LeaseScheduler
    sampler: ProblemSampler
    buffer: RolloutBuffer
    dispatcher: Dispatcher
    evaluations: Evaluations
    probes: Probes
    workers: WorkerPool
    publisher: Publisher
    leaser: Leaser
    router: MessageRouter
    stop_rules: StopRules
    monitor: LearnerMonitor
    services: list[Service]
    earlier_batches: EarlierBatches
    stop_reason: str | None = None
    """The rule of `[stop]` that has been met, in words."""

    @property
    def planned_steps(self) -> int | None:
        return planned_steps(self.config, self.sources, self.earlier_batches)

    @property
    def has_steps_to_form(self) -> bool:
        """Whether the run will take a step that is not recorded yet."""
        return not self.buffer.is_last_step(self.scheduler.formed_step)

    def apply_limits(self) -> None:
        """Gives the scheduler the config's limits. Once a stop rule is met, no further step is formed."""
        config = self.config
        if self.stop_reason is None:
            self.stop_reason = self.stop_rules.reason(config.stop, self.evaluations.checksum)
            if self.stop_reason:
                log.info("The run ends after step %d, because %s.", self.scheduler.formed_step, self.stop_reason)
        last_step = self.scheduler.formed_step if self.stop_reason else config.steps
        self.scheduler.set_limits(config.groups_per_step, config.max_lag, last_step)

    async def reconfigure(self, config: Config) -> None:
        """Hands new settings to every part that a live change can concern, and to the workers."""
        for source in self.sources.train.values():
            source.env.reconfigure(config)
        self.evaluations.checksum = await run_in_thread(evaluation_checksum, config, self.sources.held_out)
        self.config = config
        self.buffer.config = config
        self.sampler.reconfigure(config)
        self.dispatcher.max_age = config.age_limit
        self.monitor.reconfigure(config, self.planned_steps)
        self.router.send_settings(config)
        self.apply_limits()
        self.workers.notify()


async def build_components(
    session: TrainingSession[Config],
    sources: Sources,
    socket: LearnerSocket,
    ledger: LedgerThread,
    resumed: ResumePoint,
) -> Components:
    config = session.config
    lease_timeout = config.learner.lease_timeout
    metrics = LearnerMetrics(config.env, session.metrics, session.health, resumed.fates, resumed.elapsed)

    # From the data to a batch.
    evaluations = await run_in_thread(Evaluations, config, sources.held_out)
    scheduler = LeaseScheduler(config.groups_per_step, config.max_lag, lease_timeout, resumed.step, config.steps)
    sampler = await ledger.call(ProblemSampler, config, sources, time.monotonic())
    buffer = RolloutBuffer(config, scheduler, sampler, ledger, metrics)
    dispatcher = Dispatcher(config, sources, scheduler, sampler, buffer, evaluations, ledger, metrics)
    dispatcher.is_paused = resumed.paused is not None
    await buffer.restore()
    await dispatcher.open_problems(eval_capacity=0)  # a worker may bring a finished group while the model is loading

    # To and from the workers.
    versions = VersionStore()
    probes = Probes(session.files)
    lease_ids = LeaseIds(await ledger.call(Ledger.lease_secret))
    validator = GroupValidator(session.files, ledger)
    workers = WorkerPool(socket, scheduler, buffer, versions, probes, metrics)
    first_release = FirstReleaseWorkers(session.files, sources, config)
    leaser = Leaser(socket, workers, scheduler, dispatcher, versions, lease_ids, first_release, metrics, lease_timeout)
    receiver = ResultReceiver(socket, workers, scheduler, dispatcher, probes, lease_ids, validator, ledger)
    publisher = Publisher(config, versions, ledger, metrics, workers.announce)
    weight_server = WeightServer(versions, metrics)

    earlier = await ledger.call(earlier_batches, config.groups_per_step)
    progress = Progress(resumed.step, planned_steps(config, sources, earlier))
    monitor = LearnerMonitor(
        config,
        resumed,
        progress,
        metrics,
        session.health,
        socket,
        scheduler,
        buffer,
        workers,
        sampler.outages,
        evaluations,
    )
    welcome = _welcome(session, sources, resumed.run_id)
    router = MessageRouter(
        socket,
        welcome,
        first_release,
        workers,
        leaser,
        receiver,
        weight_server,
        metrics,
        monitor.status,
        session.commands,
    )
    components = Components(
        config=config,
        sources=sources,
        scheduler=scheduler,
        sampler=sampler,
        buffer=buffer,
        dispatcher=dispatcher,
        evaluations=evaluations,
        probes=probes,
        workers=workers,
        publisher=publisher,
        leaser=leaser,
        router=router,
        stop_rules=await ledger.call(_restore_stop_rules, resumed),
        monitor=monitor,
        services=[router.run, leaser.run, receiver.run, partial(sampler.follow, ledger, workers.notify)],
        earlier_batches=earlier,
    )
    if port := config.learner.weights_port:
        components.services.append(partial(weight_server.serve_http, socket.host, port))
    components.apply_limits()
    return components


def _restore_stop_rules(ledger: Ledger, resumed: ResumePoint) -> StopRules:
    rules = StopRules(ledger.sampled_tokens(), resumed.elapsed)
    for step, metrics in ledger.evaluations().items():
        rules.add_evaluation(step, metrics)
    return rules


def _welcome(session: TrainingSession[Config], sources: Sources, run_id: str) -> Welcome:
    return Welcome(
        run=run_id,
        config=json.dumps(session.config.resolved()),
        context=sources.context,
        model_fingerprint=session.files.fingerprint,
        tokenizer_fingerprint=session.files.tokenizer_fingerprint,
        env_fingerprints={name: source.env.fingerprint for name, source in sources.train.items()},
        teacher_fingerprints=sources.teacher_fingerprints,
    )
