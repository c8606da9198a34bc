"""The worker's loop: leases in, episodes played, groups out."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from itertools import chain, repeat

from asyncrl.config import override_rollout
from asyncrl.config.services import Rollout
from asyncrl.engines.choice import open_engine
from asyncrl.engines.hosting import EngineProvider
from asyncrl.envs.aux_models import endpoint
from asyncrl.envs.graders.code.running import are_sandboxes_full
from asyncrl.images.rows import carried
from asyncrl.protocol import messages as m
from asyncrl.protocol.codec import MAX_LENGTH, BadMessage
from asyncrl.protocol.group import Group
from asyncrl.protocol.keys import WorkerKey
from asyncrl.protocol.sockets import connect
from asyncrl.rollout import setup
from asyncrl.rollout.link import Link
from asyncrl.rollout.monitor import Activity, Observer
from asyncrl.rollout.runner import GroupRunner
from asyncrl.rollout.watchdog import Watchdog, playing
from asyncrl.rollout.weights import WeightReceiver
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.types import BASE_VERSION, Completion, ModelInput, SamplingParams

log = logging.getLogger(__name__)

_RESEND_SECONDS = 5, 10, 20, 40  # ever later, because on a slow link the last may still be on its way
_DELIVERY_SECONDS = 4


class _Leave(Exception):
    """Ends the worker's tasks when nothing is wrong."""


async def run_worker(address: str, key: WorkerKey, overrides: Sequence[str], stop: asyncio.Event) -> None:
    own = override_rollout(Rollout(), overrides)
    with connect(address, key) as socket, closing(Observer()) as observer:
        observer.serve(own)
        link, reason = Link(socket, address, own.patience), "it was stopped."
        try:
            async with asyncio.TaskGroup() as tasks:
                worker = Worker(link, overrides, observer, tasks)
                await stop.wait()
                await worker.deliver()
                raise _Leave(reason)
        except ExceptionGroup as group:
            reason = str(error := first_cause(group))
            if not isinstance(error, _Leave):
                raise
            log.info("Leaving: %s", reason)
        finally:
            await link.send(m.Goodbye(reason=reason))


class Worker:
    def __init__(self, link: Link, overrides: Sequence[str], observer: Observer, tasks: asyncio.TaskGroup) -> None:
        self._link, self._overrides, self._observer, self._tasks = link, overrides, observer, tasks
        self._replica: WeightReceiver | None = None
        self._player: GroupRunner | None = None
        self._welcome: m.Welcome | None = None
        self._welcomed = asyncio.Event()
        self._ready = asyncio.Event()  # the player is the one that the last welcome asks for
        self._held: dict[tuple[str, int], asyncio.Event] = {}  # by lease and attempt: set when acknowledged
        self._finished: dict[tuple[str, int], m.Result] = {}
        self._playing: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._probing: asyncio.Task[None] | None = None
        self._news = deque[str](maxlen=m.MAX_NEWS)
        self._engine_started = 0.0
        self._watchdog = Watchdog()
        for duty in (self._listen(), self._beat(), self._prepare(), link.watch_handshakes(), self._watchdog.run()):
            tasks.create_task(duty)
        tasks.create_task(observer.run(self._activity))

    async def deliver(self) -> None:
        """Before leaving: a last chance for the results that are finished and not yet acknowledged."""
        owed = [(result, self._held[key]) for key, result in self._finished.items()]
        with suppress(TimeoutError):
            async with asyncio.timeout(_DELIVERY_SECONDS):
                for result, _ in owed:
                    await self._link.send(result)
                for _, acknowledged in owed:
                    await acknowledged.wait()

    async def _listen(self) -> None:
        while True:
            match message := await self._link.receive():
                case m.Welcome():
                    await self._take_welcome(message)
                case m.Lease() if self._player and self._ready.is_set():
                    if (key := (message.id, message.attempt)) not in self._held:
                        self._held[key] = asyncio.Event()
                        self._playing[key] = self._tasks.create_task(self._fulfil(self._player, message))
                case m.Ack() if acknowledged := self._held.get((message.lease, message.attempt)):
                    acknowledged.set()
                case m.Published() | m.Chunk() | m.Gone() if self._replica:
                    self._replica.hear(message)
                case m.Probe() if self._player and (self._probing is None or self._probing.done()):
                    self._probing = self._tasks.create_task(self._answer(self._player, message))
                case m.Dismissed():
                    raise (
                        UserError(f"Refused by the learner: {message.reason}")
                        if message.at_fault
                        else _Leave(message.reason)
                    )

    async def _take_welcome(self, welcome: m.Welcome) -> None:
        if self._welcome and welcome.run != self._welcome.run:
            raise UserError("The learner is now on another run. Start this worker again.")
        if welcome != self._welcome:
            self._welcome = welcome
            self._ready.clear()
            self._welcomed.set()
        await self._link.beat(self._heartbeat())
        for result in list(self._finished.values()):
            await self._link.send(result)

    async def _fulfil(self, player: GroupRunner, lease: m.Lease) -> None:
        key, outcome = (lease.id, lease.attempt), await player.play(lease)
        del self._playing[key]
        if isinstance(outcome, Group) and outcome.images:
            outcome = outcome.without_images(carried(lease.row))
        pauses = chain(_RESEND_SECONDS, repeat(_RESEND_SECONDS[-1]))
        while not self._held[key].is_set():
            result = m.Result(lease=lease.id, attempt=lease.attempt, outcome=outcome, clock=self._clock())
            try:
                await self._link.send(result)
                self._finished[key] = result
                async with asyncio.timeout(next(pauses)):
                    await self._held[key].wait()
            except BadMessage as error:
                outcome = m.Failure(reason=f"the group cannot be sent: {error}. Lower group_size.", retry=False)
            except TimeoutError:
                continue
        del self._held[key]
        self._finished.pop(key, None)

    async def _answer(self, player: GroupRunner, probe: m.Probe) -> None:
        await self._link.send(await player.probe(probe))

    async def _beat(self) -> None:
        while True:
            await self._link.beat(self._heartbeat())
            await asyncio.sleep(m.HEARTBEAT_SECONDS)

    async def _prepare(self) -> None:
        """Again whenever a restarted learner brings other settings. The engine stays warm."""
        async with setup.Environments(EngineProvider(self._sample_base)) as envs, _overhearing(self._news.append):
            while await self._welcomed.wait() and (welcome := self._welcome):
                self._welcomed.clear()
                await self._take_up(welcome, envs)
                if not self._welcomed.is_set():
                    self._ready.set()
                    log.info("Joined run %s.", welcome.run)
                    await self._link.beat(self._heartbeat())

    async def _take_up(self, welcome: m.Welcome, envs: setup.Environments) -> None:
        config, earlier = setup.worker_config(welcome, self._overrides), self._player
        self._link.patience = config.rollout.patience
        self._observer.serve(config.rollout)
        if earlier and earlier.config.dtype != config.dtype:
            raise UserError(f"The run's dtype is now {config.dtype}. Start this worker again.")
        files = earlier.files if earlier else await asyncio.to_thread(setup.open_model, config, welcome)
        self._watchdog.allow(math.inf)  # an import or a set-up may take as long as it likes
        self._observer.health.rest()
        if not envs.fits(config, welcome):
            await self._drop_unfinished()
            await envs.change(config, files, welcome)
        if earlier and self._replica:
            engine, replica = earlier.engine, self._replica
        else:
            engine = await asyncio.to_thread(open_engine, config, files, welcome.run, self._report)
            replica, self._engine_started = WeightReceiver(engine, self._link.send, self._observer), time.monotonic()
            self._tasks.create_task(engine.run())
            self._tasks.create_task(replica.follow())
        await engine.ready(welcome.context)
        self._player, self._replica = (
            GroupRunner(config, files, envs.by_name, engine, replica, self._observer),
            replica,
        )
        self._watchdog.allow(min(config.rollout.block_timeout, config.longest_timeout))

    async def _sample_base(self, prompt: ModelInput, params: SamplingParams) -> Completion:
        assert self._player
        with playing(None):
            return await self._observer.sample(self._player.engine, prompt, params, BASE_VERSION)

    async def _drop_unfinished(self) -> None:
        """Their environments are about to go. The learner sends a lease again that no heartbeat names."""
        dropped, self._playing = self._playing, {}
        for key, task in dropped.items():
            task.cancel()
            del self._held[key]
        if dropped:
            await asyncio.wait(dropped.values())

    def _report(self, news: str) -> None:
        """The learner's operator is shown the first line."""
        log.info("%s", news)
        self._news.append(news.partition("\n")[0])

    def _heartbeat(self) -> m.Heartbeat:
        capacity = self._player.config.rollout.max_groups if self._player and self._ready.is_set() else 0
        news = [self._news.popleft() for _ in range(len(self._news))]
        holding = [id for id, _ in self._held][-MAX_LENGTH:]
        return m.Heartbeat(
            capacity=capacity,
            holding=holding,
            clock=self._clock(),
            news=news,
            version=self._replica.latest if self._replica else 0,
            full=self._observer.full,
            metrics=self._observer.port,
        )

    def _activity(self) -> Activity:
        if not (self._player and self._replica and self._ready.is_set()):
            return Activity(self._link.fault or "it is loading the model and setting up the environments.")
        player = self._player
        is_full = (
            self._observer.requests >= player.engine.saturation or len(self._held) >= player.config.rollout.max_groups
        )
        is_full = is_full or are_sandboxes_full() or any(env.is_full for env in player.environments.values())
        return Activity(
            self._link.fault, len(self._held), len(self._playing), self._replica.latest, is_full, player.engine
        )

    def _clock(self) -> m.Clock:
        if self._player is None:
            return m.Clock()
        return m.Clock(running=time.monotonic() - self._engine_started, idle=self._player.engine.idle_seconds)


@asynccontextmanager
async def _overhearing(tell: Callable[[str], None]) -> AsyncIterator[None]:
    """A judge's troubles, which the learner's operator should hear of before they fail any group."""

    def overhear(record: logging.LogRecord) -> bool:
        tell(record.getMessage())
        return True

    endpoint.log.addFilter(overhear)
    try:
        yield
    finally:
        endpoint.log.removeFilter(overhear)
