"""Joins a run: builds the engine and the environments that the learner's `Welcome` asks for.

After a restart or a live change the learner sends other settings, and the worker reconfigures itself. The engine stays
loaded.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from asyncrl.config import Config
from asyncrl.engines import Engine
from asyncrl.engines.choice import open_engine
from asyncrl.engines.hosting import EngineProvider
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.messages import Clock, Welcome
from asyncrl.rollout import setup
from asyncrl.rollout.leases import HeldLeases
from asyncrl.rollout.link import Link
from asyncrl.rollout.metered_engine import MeteredEngine
from asyncrl.rollout.monitor import WorkerMonitor
from asyncrl.rollout.relay import Relay
from asyncrl.rollout.runner import GroupRunner
from asyncrl.rollout.teachers import Teachers
from asyncrl.rollout.watchdog import Watchdog, blame_blocking_on
from asyncrl.rollout.weights import WeightReceiver
from asyncrl.runtime.errors import UserError
from asyncrl.types import BASE_VERSION, Completion, ModelInput, SamplingParams

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedPolicy:
    """The running engine and what belongs to it. A worker loads one policy in its life."""

    files: ModelFiles
    dtype: str
    quantisation: str | None
    engine: Engine
    metered_engine: MeteredEngine
    weights: WeightReceiver
    started_at: float


class RunJoiner:
    """Keeps `runner` in line with the learner's latest `Welcome`.

    `on_news` is given each line, from the engine or a judge, that the learner's operator should see.
    """

    def __init__(
        self,
        link: Link,
        overrides: Sequence[str],
        monitor: WorkerMonitor,
        watchdog: Watchdog,
        leases: HeldLeases,
        tasks: asyncio.TaskGroup,
        on_news: Callable[[str], None],
    ) -> None:
        self.policy: LoadedPolicy | None = None
        self.runner: GroupRunner | None = None  # None while the worker loads or reconfigures.
        self._link = link
        self._overrides = overrides
        self._monitor = monitor
        self._watchdog = watchdog
        self._leases = leases
        self._tasks = tasks
        self._on_news = on_news
        self._teachers = Teachers(self._report_engine_news)
        self._welcome: Welcome | None = None
        self._welcome_changed = asyncio.Event()

    def accept(self, welcome: Welcome) -> None:
        """Takes note of a `Welcome`. One that repeats the last changes nothing."""
        if self._welcome and welcome.run != self._welcome.run:
            raise UserError("The learner is now on another run. Start this worker again.")
        if welcome != self._welcome:
            self._welcome = welcome
            self.runner = None
            self._welcome_changed.set()

    def clock(self) -> Clock:
        if self.policy is None:
            return Clock()
        return Clock(running=time.monotonic() - self.policy.started_at, idle=self.policy.engine.idle_seconds)

    async def run(self, on_joined: Callable[[], Awaitable[None]]) -> None:
        """Configures the worker for each new `Welcome`, until cancelled. Then it tears the environments down."""
        environments = setup.Environments(EngineProvider(self._sample_base_model), self._on_news)
        async with environments, self._teachers:
            while True:
                await self._welcome_changed.wait()
                self._welcome_changed.clear()
                welcome = self._welcome
                assert welcome
                runner = await self._configure(welcome, environments)
                if not self._welcome_changed.is_set():  # Otherwise the runner is already out of date.
                    self.runner = runner
                    log.info("Joined run %s.", welcome.run)
                    await on_joined()

    async def _configure(self, welcome: Welcome, environments: setup.Environments) -> GroupRunner:
        config = setup.worker_config(welcome, self._overrides)
        self._link.patience = config.rollout.patience
        self._monitor.serve(config.rollout)
        if self.policy is None:
            files = await asyncio.to_thread(setup.open_model, config, welcome)
        elif self.policy.dtype != config.dtype:
            raise UserError(f"The run's dtype is now {config.dtype}. Start this worker again.")
        elif self.policy.quantisation != config.rollout.quantisation:
            raise UserError("The run's rollout.quantisation has changed. Start this worker again.")
        else:
            files = self.policy.files

        # An environment's imports and set-up may block the event loop for as long as they like.
        self._watchdog.allow(math.inf)
        self._monitor.health.pause()
        if environments.match(config, welcome):
            environments.reconfigure(config)
        else:
            await self._leases.cancel_playing()
            await environments.reload(config, files, welcome)

        policy = self.policy or await self._start_engine(config, files, welcome.run)
        await policy.engine.ready(welcome.context)
        self.policy = policy
        if not self._teachers.match(config, welcome.teacher_fingerprints):
            await self._leases.cancel_playing()
            await self._teachers.reload(config, files, welcome.teacher_fingerprints, policy.engine, policy.weights)
        self._watchdog.allow(min(config.rollout.block_timeout, config.longest_timeout))
        metrics = self._monitor.metrics
        return GroupRunner(
            config, files, environments.by_name, policy.metered_engine, policy.weights, metrics, self._teachers.running
        )

    async def _start_engine(self, config: Config, files: ModelFiles, run: str) -> LoadedPolicy:
        engine = await asyncio.to_thread(open_engine, config, files, run, self._report_engine_news)
        metered_engine = MeteredEngine(engine, self._monitor.metrics, on_completion=self._monitor.health.progressed)
        url = config.rollout.weights_url
        relay = Relay(url, self._monitor.metrics) if url else None
        weights = WeightReceiver(engine, self._link.send, self._monitor.metrics, relay)
        self._tasks.create_task(engine.run())
        self._tasks.create_task(weights.follow())
        quantisation = config.rollout.quantisation
        return LoadedPolicy(files, config.dtype, quantisation, engine, metered_engine, weights, time.monotonic())

    async def _sample_base_model(self, prompt: ModelInput, params: SamplingParams) -> Completion:
        """Samples without the adapter, for a judge or a player that is `"base"`."""
        assert self.policy
        with blame_blocking_on(None):
            return await self.policy.metered_engine.sample(prompt, params, BASE_VERSION)

    def _report_engine_news(self, news: str) -> None:
        log.info("%s", news)
        first_line, _, _ = news.partition("\n")
        self._on_news(first_line)
