"""The worker's loop: leases in, episodes played, groups out."""

import asyncio
import errno
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing

from asyncrl.config import override_rollout
from asyncrl.config.services import Rollout
from asyncrl.protocol import messages
from asyncrl.protocol.keys import WorkerKey
from asyncrl.protocol.worker_socket import connect
from asyncrl.rollout.delivery import ResultSender
from asyncrl.rollout.heartbeat import HeartbeatSender
from asyncrl.rollout.joining import LoadedPolicy, RunJoiner
from asyncrl.rollout.leases import HeldLease, HeldLeases
from asyncrl.rollout.link import Link
from asyncrl.rollout.monitor import WorkerMonitor
from asyncrl.rollout.probe import answer_probe
from asyncrl.rollout.runner import GroupRunner
from asyncrl.rollout.watchdog import Watchdog
from asyncrl.runtime.errors import UserError, first_cause
from asyncrl.runtime.open_files import open_file_limit, open_files
from asyncrl.runtime.process import WAS_DISMISSED, WAS_LEASED

log = logging.getLogger(__name__)

_USABLE_SHARE_OF_FILES = 0.9


class _CleanExit(Exception):
    """Ends all of the worker's tasks when nothing is wrong."""


async def run_worker(
    address: str,
    key: WorkerKey,
    overrides: Sequence[str],
    stop: asyncio.Event,
    tell_launcher: Callable[[str], None] = lambda message: None,
) -> None:
    """Works for the learner at `address`, until `stop` is set or the learner dismisses this worker."""
    settings = override_rollout(Rollout(), overrides)
    with connect(address, key) as socket, closing(WorkerMonitor()) as monitor:
        monitor.serve(settings)
        link = Link(socket, address, settings.patience)
        reason = "it was stopped."
        try:
            async with asyncio.TaskGroup() as tasks:
                worker = Worker(link, overrides, monitor, tasks, tell_launcher)
                worker.start()
                await stop.wait()
                await worker.results.flush()
                raise _CleanExit(reason)
        except ExceptionGroup as errors:
            cause = first_cause(errors)
            reason = str(cause)
            if not isinstance(cause, _CleanExit):
                raise
            log.info("Leaving: %s", reason)
        finally:
            await link.send(messages.Goodbye(reason=reason))


class Worker:
    """Plays each lease that the learner sends, and delivers the result. All of its work runs in `tasks`."""

    def __init__(
        self,
        link: Link,
        overrides: Sequence[str],
        monitor: WorkerMonitor,
        tasks: asyncio.TaskGroup,
        tell_launcher: Callable[[str], None],
    ) -> None:
        self._tell_launcher = tell_launcher
        self._was_leased = False
        news = deque[str](maxlen=messages.MAX_NEWS)
        self._link = link
        self._monitor = monitor
        self._tasks = tasks
        self._leases = HeldLeases()
        self._watchdog = Watchdog()
        self._joiner = RunJoiner(link, overrides, monitor, self._watchdog, self._leases, tasks, on_news=news.append)
        self._heartbeats = HeartbeatSender(link, self._joiner, self._leases, monitor, news)
        self._probe_task: asyncio.Task[None] | None = None
        self.results = ResultSender(link, self._leases, self._joiner.clock)

    def start(self) -> None:
        self._tasks.create_task(self._loop())
        self._tasks.create_task(self._heartbeats.run())
        self._tasks.create_task(self._joiner.run(on_joined=self._heartbeats.send))
        self._tasks.create_task(self._link.watch_handshakes())
        self._tasks.create_task(self._watchdog.run())
        self._tasks.create_task(_end_before_files_run_out())
        self._tasks.create_task(self._monitor.run(self._heartbeats.activity))

    async def _loop(self) -> None:
        """Handles the learner's messages. One that comes too early is ignored, because the learner repeats it."""
        while True:
            message = await self._link.receive()
            runner = self._joiner.runner
            policy = self._joiner.policy
            match message:
                case messages.Lease() if runner and message not in self._leases:
                    self._start_playing(runner, message)
                case messages.Ack():
                    self._leases.acknowledge(message)
                case messages.Published() | messages.Chunk() | messages.Located() | messages.Gone() if policy:
                    policy.weights.handle(message)
                case messages.Probe() if policy and (self._probe_task is None or self._probe_task.done()):
                    self._probe_task = self._tasks.create_task(self._answer_probe(policy, message))
                case messages.Welcome():
                    self._joiner.accept(message)
                    await self._heartbeats.send()
                    await self.results.resend_all()
                case messages.Dismissed(at_fault=True):
                    raise UserError(f"Refused by the learner: {message.reason}")
                case messages.Dismissed():
                    self._tell_launcher(WAS_DISMISSED)
                    raise _CleanExit(message.reason)

    def _start_playing(self, runner: GroupRunner, lease: messages.Lease) -> None:
        if not self._was_leased:
            self._was_leased = True
            self._tell_launcher(WAS_LEASED)
        held = self._leases.add(lease)
        held.playing = self._tasks.create_task(self._play_and_deliver(runner, held))

    async def _play_and_deliver(self, runner: GroupRunner, held: HeldLease) -> None:
        outcome = await runner.play(held.lease)
        held.playing = None
        self._monitor.health.progressed()
        await self.results.deliver(held, outcome)
        self._leases.remove(held.lease)

    async def _answer_probe(self, policy: LoadedPolicy, probe: messages.Probe) -> None:
        result = await answer_probe(probe, policy.engine, policy.weights, policy.files)
        await self._link.send(result)


async def _end_before_files_run_out() -> None:
    """Ends the worker, as a crash that hands its leases back, if async code or a tool has leaked most of its files."""
    while open_files() < _USABLE_SHARE_OF_FILES * open_file_limit():
        await asyncio.sleep(1)
    raise OSError(errno.EMFILE, f"The worker has nearly {open_file_limit()} files open. Does an environment leak them?")
