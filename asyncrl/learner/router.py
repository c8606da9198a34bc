"""Reads the learner's socket, and hands each message to the part that deals with it. It never waits for one of them."""

import asyncio
import json
import logging
import time
from collections.abc import Callable

from asyncrl.config import Config
from asyncrl.learner.discovery import scrape_address
from asyncrl.learner.first_release_workers import FirstReleaseWorkers
from asyncrl.learner.leaser import Leaser
from asyncrl.learner.metrics import LearnerMetrics
from asyncrl.learner.receiver import ResultReceiver
from asyncrl.learner.weight_server import WeightServer
from asyncrl.learner.workers import WorkerPool, WorkerState
from asyncrl.monitoring.status import Status
from asyncrl.protocol import messages
from asyncrl.protocol.learner_socket import LearnerSocket
from asyncrl.protocol.record import Record
from asyncrl.session.commands import CommandQueue

log = logging.getLogger(__name__)


class MessageRouter:
    def __init__(
        self,
        socket: LearnerSocket,
        welcome: messages.Welcome,
        first_release: FirstReleaseWorkers,
        workers: WorkerPool,
        leaser: Leaser,
        receiver: ResultReceiver,
        weight_server: WeightServer,
        metrics: LearnerMetrics,
        status: Callable[[], Status],
        commands: CommandQueue,
    ) -> None:
        self._socket = socket
        self._welcome = welcome
        self._first_release = first_release
        self._workers = workers
        self._leaser = leaser
        self._receiver = receiver
        self._weight_server = weight_server
        self._metrics = metrics
        self._status = status
        self._commands = commands

    def send_settings(self, config: Config) -> None:
        """Gives the workers a new config. In case that message is lost, each is asked to join again until it has."""
        self._welcome = self._welcome.model_copy(update={"config": json.dumps(config.resolved())})
        self._first_release.config = config
        for worker, state in list(self._workers.connected.items()):
            state.must_rejoin = True
            self._send_welcome(worker, state)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as downloads:
            while True:
                worker, message = await self._socket.receive()
                is_routine = self._is_routine(worker, message)
                self._route(worker, message, downloads)
                if not is_routine:
                    self._workers.notify()

    def _is_routine(self, worker: str, message: Record) -> bool:
        """Returns whether a message makes no lease and no step possible. A result does so only once it is stored."""
        state = self._workers.connected.get(worker)
        if isinstance(message, messages.Heartbeat):
            return state is not None and message.capacity == state.heartbeat.capacity
        return isinstance(message, messages.Result | messages.Fetch)

    def _route(self, worker: str, message: Record, downloads: asyncio.TaskGroup) -> None:
        if worker in self._workers.evicted:
            self._socket.send(worker, self._workers.evicted[worker])
            return
        if isinstance(message, messages.StatusQuery):  # any key holder may ask, without joining
            self._socket.send(worker, messages.StatusReport(status=self._status().model_dump_json()))
            return
        if isinstance(message, messages.Command):
            self._socket.send(worker, self._submit_command(worker, message))
            return
        now = time.monotonic()
        if isinstance(message, messages.Hello):
            joining = self._workers.connected.setdefault(worker, WorkerState(last_heard=now))
            joining.last_heard = now
            joining.must_rejoin = False
            joining.is_first_release = message.release == messages.FIRST_RELEASE
            self._send_welcome(worker, joining)
            return
        state = self._workers.connected.get(worker)
        if state is None:
            self._socket.send(worker, messages.Rejoin())
            return

        state.last_heard = now
        match message:
            case messages.Heartbeat():
                self._answer_heartbeat(worker, state, message, now)
            case messages.Result():
                self._read_clock(state, message.clock)
                self._receiver.submit_result(worker, message)
            case messages.ProbeResult():
                self._receiver.submit_probe_result(worker, message)
            case messages.Fetch() if not state.is_fetching:
                state.is_fetching = True
                downloads.create_task(self._send_weights(worker, state, message))
            case messages.Goodbye():
                log.info("Worker %s left: %.2000s", worker, message.reason)
                self._workers.remove(worker)

    def _send_welcome(self, worker: str, state: WorkerState) -> None:
        if not state.is_first_release:
            self._socket.send(worker, self._welcome)
        elif refusal := self._first_release.refusal():
            self._workers.evict(worker, refusal)
        else:
            self._socket.send(worker, self._first_release.welcome(self._welcome))

    def _submit_command(self, sender: str, command: messages.Command) -> messages.CommandReply:
        if self._socket.is_operator(sender):
            return self._commands.submit(command)
        self._socket.reject(sender, "a command from a key that is no operator's")
        text = "A worker's key cannot steer the run. Make an operator's: `asyncrl keygen RUN --operator NAME`."
        return messages.CommandReply(id=command.id, state="refused", text=text)

    def _answer_heartbeat(self, worker: str, state: WorkerState, heartbeat: messages.Heartbeat, now: float) -> None:
        for notice in heartbeat.news:
            log.info("Worker %s: %.300s", worker, notice)
        state.heartbeat = heartbeat
        state.metrics_address = scrape_address(heartbeat.metrics, self._socket.host_of(worker))
        self._read_clock(state, heartbeat.clock)
        self._leaser.renew(worker, heartbeat.holding, now)
        self._workers.send_update(worker)
        if state.must_rejoin:
            self._socket.send(worker, messages.Rejoin())

    def _read_clock(self, state: WorkerState, clock: messages.Clock) -> None:
        """Reports how long the worker's engine has run, and been idle, since its last message."""
        if state.heartbeat.capacity and clock.running > state.clock.running > 0:
            running = clock.running - state.clock.running
            idle = max(0.0, clock.idle - state.clock.idle)
            self._metrics.timeline.add_worker_time(running, idle)
        state.clock = clock

    async def _send_weights(self, worker: str, state: WorkerState, fetch: messages.Fetch) -> None:
        self._socket.send(worker, await self._weight_server.answer(fetch))
        state.is_fetching = False


async def answer_with_pause(socket: LearnerSocket) -> None:
    """Stands in for the router while the disk is full. Workers keep their results, and wait."""
    while True:
        worker, message = await socket.receive()
        if not isinstance(message, messages.Goodbye):
            socket.send(worker, messages.Paused(reason="its disk is full"))
