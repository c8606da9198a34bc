"""The workers that are connected: who is ready for leases, who is evicted, and what all of them are told."""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from asyncrl.learner.buffer import RolloutBuffer
from asyncrl.learner.metrics import LearnerMetrics
from asyncrl.learner.probes import Probes
from asyncrl.learner.scheduler import LeaseScheduler
from asyncrl.learner.versions import VersionStore
from asyncrl.protocol.learner_socket import LearnerSocket
from asyncrl.protocol.messages import Clock, Dismissed, Goodbye, Heartbeat, Published
from asyncrl.protocol.record import Record

log = logging.getLogger(__name__)

_GOODBYE_SECONDS = 3
_IMAGE_PROBE_RESEND_SECONDS = 20
_REMEMBERED_EVICTIONS = 1000


@dataclass
class WorkerState:
    """What the learner knows of one worker."""

    last_heard: float
    heartbeat: Heartbeat = field(default_factory=lambda: Heartbeat(capacity=0, holding=[], clock=Clock()))
    clock: Clock = field(default_factory=Clock)
    metrics_address: str | None = None
    is_fetching: bool = False
    must_rejoin: bool = False
    is_first_release: bool = False
    next_probe_at: float = 0.0


class WorkerPool:
    def __init__(
        self,
        socket: LearnerSocket,
        scheduler: LeaseScheduler,
        buffer: RolloutBuffer,
        versions: VersionStore,
        probes: Probes,
        metrics: LearnerMetrics,
    ) -> None:
        self.connected: dict[str, WorkerState] = {}
        self.evicted: dict[str, Dismissed] = {}
        self.wake_leaser = asyncio.Event()
        self.wake_step_loop = asyncio.Event()
        self._socket = socket
        self._scheduler = scheduler
        self._buffer = buffer
        self._versions = versions
        self._probes = probes
        self._metrics = metrics

    @property
    def ready(self) -> dict[str, int]:
        """The workers that can take leases, with how many each can hold."""
        return {
            worker: state.heartbeat.capacity
            for worker, state in self.connected.items()
            if state.heartbeat.capacity and self._probes.has_passed(worker) and self._socket.is_connected(worker)
        }

    def notify(self) -> None:
        """Wakes the tasks that wait for a change: there may be a problem to lease, or a batch to train on."""
        self.wake_leaser.set()
        self.wake_step_loop.set()

    def broadcast(self, message: Record) -> None:
        for worker in self.connected:
            self._socket.send(worker, message)

    def announce(self) -> None:
        """Tells every worker of the latest version."""
        for worker in self.connected:
            self.send_update(worker)
        self.notify()

    def send_update(self, worker: str) -> None:
        """Tells one worker of the latest version, and sends it the probe that it owes an answer to."""
        latest = self._versions.latest
        if latest is None:
            return
        self._socket.send(worker, Published(version=latest.number, pinned=sorted(self._versions.pinned)))
        state = self.connected[worker]
        now = time.monotonic()
        if not state.heartbeat.capacity or now <= state.next_probe_at:
            return
        if probe := self._probes.due(worker, latest):
            self._socket.send(worker, probe)
            if probe.images:
                state.next_probe_at = now + _IMAGE_PROBE_RESEND_SECONDS

    def approve(self, worker: str) -> None:
        """Lets a worker take leases, because its probe agreed with the learner."""
        if worker in self.connected and not self._probes.has_passed(worker):
            log.info("Worker %s is ready.", worker)
        self._probes.approve(worker)
        self.notify()

    def evict(self, worker: str, reason: str) -> None:
        """Refuses a worker whose samples are wrong. Its groups that are in no step yet are sampled again."""
        if worker not in self.connected:
            return
        log.warning("Worker %s is refused: %s", worker, reason)
        self._metrics.add("refused_workers_total", 1)
        self.evicted[worker] = Dismissed(reason=reason, at_fault=True)
        self._socket.send(worker, self.evicted[worker])
        if len(self.evicted) > _REMEMBERED_EVICTIONS:
            del self.evicted[next(iter(self.evicted))]
        self.remove(worker)
        self._buffer.requeue_groups(worker)
        self.notify()

    def remove(self, worker: str) -> None:
        """Forgets a worker, and takes back its leases at no cost to their problems."""
        self.forget(worker)
        self._scheduler.release_all(worker)

    def forget(self, worker: str) -> None:
        """Forgets a worker. Its leases run out by themselves, and count as lost."""
        del self.connected[worker]
        self._probes.forget(worker)

    async def dismiss(self, reason: str) -> None:
        """Tells the workers that the run is over, and waits briefly for their goodbyes. It reads the socket itself."""
        dismissal = Dismissed(reason=reason, at_fault=False)
        self.broadcast(dismissal)
        try:
            async with asyncio.timeout(_GOODBYE_SECONDS):
                while self.connected:
                    worker, message = await self._socket.receive()
                    if isinstance(message, Goodbye):
                        self.connected.pop(worker, None)
                    else:
                        self._socket.send(worker, dismissal)
        except TimeoutError:
            log.debug("No goodbye from %s.", ", ".join(self.connected))
