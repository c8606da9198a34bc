"""The learner's side of the conversation with its workers."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from asyncrl.config.services import Learner
from asyncrl.learner.buffer import RolloutBuffer
from asyncrl.learner.discovery import reachable
from asyncrl.learner.probes import LONGEST_PROMPT, Probes
from asyncrl.learner.publisher import Publisher
from asyncrl.learner.scheduler import PendingProblem
from asyncrl.protocol import messages as m
from asyncrl.protocol.group import Group, Record
from asyncrl.protocol.sockets import LearnerSocket

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 3
_LONELY_SECONDS = 60
_PICTURED_PROBE_SECONDS = 20  # before a probe with images is sent again
_REMEMBERED_REFUSALS = 1000
_PROBE_ANSWER_TOKENS = 5 * LONGEST_PROMPT


@dataclass
class Peer:
    heard: float
    clock: m.Clock = field(default_factory=m.Clock)
    fetching: bool = False
    beat: m.Heartbeat = field(default_factory=lambda: m.Heartbeat(capacity=0, holding=[], clock=m.Clock()))
    metrics_address: str | None = None
    no_probe_before: float = 0.0


class WorkerPool:
    def __init__(
        self, socket: LearnerSocket, welcome: m.Welcome, intake: RolloutBuffer, probes: Probes, settings: Learner
    ) -> None:
        self._socket, self._welcome, self._intake, self._silence = socket, welcome, intake, settings.lease_timeout
        self.publisher, self.probes = Publisher(probes.revise if settings.deltas == "quantised" else None), probes
        self.changed = asyncio.Event()
        self.first_lease: float | None = None
        self.peers: dict[str, Peer] = {}
        self._put_out: dict[str, m.Dismissed] = {}
        self._running = self._idle = 0.0
        self._counted: dict[str, int] = {}
        self.take_link_counts()
        self._news, self._rejected = Counter[str](), socket.rejected
        self.status: Callable[[], str] | None = None
        self._due = asyncio.Event()
        self._looked = time.monotonic()

    @property
    def ready(self) -> dict[str, int]:
        """The workers that can take leases, with their capacities."""
        return {
            worker: peer.beat.capacity
            for worker, peer in self.peers.items()
            if peer.beat.capacity and self.probes.has_passed(worker)
        }

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._lease_out())
            tasks.create_task(self._intake.supply.follow(self._due.set))
            while True:
                self._handle(*await self._socket.receive(), tasks)
                self._due.set()

    def announce(self) -> None:
        for worker in self.peers:
            self._bring_up_to_date(worker)
        self._due.set()

    def send(self, worker: str, message: Record) -> None:
        self._socket.send(worker, message)

    def tell_all(self, message: Record) -> None:
        for worker in self.peers:
            self.send(worker, message)

    def approve(self, worker: str) -> None:
        """Its probe agreed with the learner."""
        if worker in self.peers and not self.probes.has_passed(worker):
            log.info("Worker %s is ready.", worker)
        self.probes.approve(worker)
        self._due.set()

    def evict(self, worker: str, reason: str) -> None:
        if worker in self.peers:
            log.warning("Worker %s is refused: %s", worker, reason)
            self._put_out[worker] = m.Dismissed(reason=reason, at_fault=True)
            self.send(worker, self._put_out[worker])
            if len(self._put_out) > _REMEMBERED_REFUSALS:
                del self._put_out[next(iter(self._put_out))]
            self._news["refused_workers_total"] += 1
            self._remove(worker)
            self._intake.requeue_groups(worker)

    def take_idle_share(self) -> float | None:
        """The share of their time that the workers reported as idle, since this was last asked."""
        running, idle, self._running, self._idle = self._running, self._idle, 0.0, 0.0
        return min(1.0, idle / running) if running else None

    def take_link_counts(self) -> dict[str, int]:
        counts = {"rejected": self._socket.rejected, "disconnects": self._socket.connections.ended}
        counted, self._counted = self._counted, counts
        return {name: count - counted.get(name, 0) for name, count in counts.items()}

    def take_news(self) -> Counter[str]:
        """What its counters have gained."""
        self._news["rejected_messages_total"] = self._socket.rejected - self._rejected
        news, self._news, self._rejected = self._news, Counter(), self._socket.rejected
        return news

    async def dismiss(self, reason: str) -> None:
        """Tell the workers that the run is over, and give them a moment to say goodbye. Not while serving."""
        farewell = m.Dismissed(reason=reason, at_fault=False)
        self.tell_all(farewell)
        try:
            async with asyncio.timeout(_FAREWELL_SECONDS):
                while self.peers:
                    worker, message = await self._socket.receive()
                    if isinstance(message, m.Goodbye):
                        self.peers.pop(worker, None)
                    else:
                        self.send(worker, farewell)
        except TimeoutError:
            log.debug("No goodbye from %s.", ", ".join(self.peers))

    def _handle(self, worker: str, message: Record, tasks: asyncio.TaskGroup) -> None:
        now = time.monotonic()
        if worker in self._put_out:
            self.send(worker, self._put_out[worker])
            return
        if isinstance(message, m.StatusQuery) and self.status:
            self.send(worker, m.StatusReport(status=self.status()))
            return
        if isinstance(message, m.Hello):
            self.peers.setdefault(worker, Peer(now))
            self.send(worker, self._welcome)
        if (peer := self.peers.get(worker)) is None:
            self.send(worker, m.Rejoin())
            return
        peer.heard = now
        match message:
            case m.Heartbeat():
                for news in message.news:
                    log.info("Worker %s: %.300s", worker, news)
                peer.beat, peer.metrics_address = message, reachable(message.metrics, self._socket.host_of(worker))
                self._read_clock(peer, message.clock)
                self._renew(worker, message.holding, now)
                self._bring_up_to_date(worker)
            case m.Result():
                self._read_clock(peer, message.clock)
                if fault := self._intake.receive(worker, message):
                    self._socket.reject(worker, fault)
                self.send(worker, m.Ack(lease=message.lease, attempt=message.attempt))
            case m.Fetch() if not peer.fetching:
                peer.fetching = True
                tasks.create_task(self._send_weights(worker, peer, message))
            case m.ProbeResult(group=group):
                if group is not None and (fault := self._fault_in_probe(group, message.version)):
                    self.evict(worker, f"it answered a probe with {fault}. Check that it has the same model.")
                self.probes.receive(worker, message.version, group)
            case m.Goodbye():
                log.info("Worker %s left: %.2000s", worker, message.reason)
                self._remove(worker)

    async def _lease_out(self) -> None:
        """After every message, and every heartbeat's time without one."""
        accompanied = time.monotonic()
        while True:
            now = self._discount_own_stall()
            for worker in [worker for worker, peer in self.peers.items() if now - peer.heard >= self._silence]:
                log.warning("Worker %s has been silent for %.0f s, and is given up.", worker, self._silence)
                self._forget(worker)  # its leases run out by themselves, and count as lost
            if self.peers or now - accompanied > _LONELY_SECONDS:
                accompanied = now
                if not self.peers:
                    log.warning("There is no worker. Waiting for one on %s.", self._socket.address)
            if (latest := self.publisher.latest) is not None:
                self._grant(latest, now)
            self.changed.set()
            self._due.clear()
            timer = asyncio.get_running_loop().call_later(m.HEARTBEAT_SECONDS, self._due.set)
            await self._due.wait()
            timer.cancel()

    def _grant(self, latest: int, now: float) -> None:
        for worker, ticket in self._intake.grant(self.ready, now):
            self.first_lease = self.first_lease or now
            self._send_lease(worker, ticket, latest)

    def _renew(self, worker: str, holding: list[str], now: float) -> None:
        admission, vetting = self._intake.admission, self._intake.vetting
        admission.renew(worker, [id for lease in holding if (id := vetting.problem_id(worker, lease))], now)
        if latest := self.publisher.latest:
            for ticket in admission.unclaimed(worker, now - 2 * m.HEARTBEAT_SECONDS):
                if self._socket.is_backed_up(worker):  # it is on its way, and a second copy would only crowd the link
                    admission.renew(worker, [ticket.problem.id], now)
                else:
                    self._send_lease(worker, ticket, latest)

    def _send_lease(self, worker: str, ticket: PendingProblem, latest: int) -> None:
        problem = ticket.problem
        lease = m.Lease(
            id=self._intake.vetting.lease_id(worker, problem),
            attempt=ticket.attempt,
            env=problem.env,
            epoch=problem.epoch,
            index=problem.index,
            row=problem.row,
            version=problem.pinned or latest,
            pinned=not ticket.is_training,
        )
        self.send(worker, lease)

    def _discount_own_stall(self) -> float:
        """Time in which the learner did not listen is no worker's silence. Gives the time."""
        now = time.monotonic()
        stall, self._looked = now - self._looked - m.HEARTBEAT_SECONDS, now
        if stall > m.HEARTBEAT_SECONDS:
            self._intake.admission.extend(stall)
            for peer in self.peers.values():
                peer.heard = min(now, peer.heard + stall)
        return now

    def _fault_in_probe(self, group: Group, version: int) -> str | None:
        is_silent = any(each.excluded or not each.turns or each.turns[0].masked for each in group.episodes)
        if is_silent or group.temperature == 0 or sum(turn.length for turn in group.turns) > _PROBE_ANSWER_TOKENS:
            return "other replies than were asked for"
        return self._intake.vetting.fault_in(group, version)

    async def _send_weights(self, worker: str, peer: Peer, fetch: m.Fetch) -> None:
        self.send(worker, answer := await self.publisher.answer(fetch))
        self._news["weights_sent_bytes_total"] += len(answer.data) if isinstance(answer, m.Chunk) else 0
        peer.fetching = False

    def _bring_up_to_date(self, worker: str) -> None:
        if (latest := self.publisher.latest) is not None:
            self.send(worker, m.Published(version=latest, pinned=list(self._intake.evaluations.running)))
        peer, now = self.peers[worker], time.monotonic()
        if peer.beat.capacity and now > peer.no_probe_before and (probe := self.probes.due(worker)):
            self.send(worker, probe)
            peer.no_probe_before = now + _PICTURED_PROBE_SECONDS * bool(probe.images)

    def _read_clock(self, peer: Peer, clock: m.Clock) -> None:
        if self.first_lease and peer.beat.capacity and clock.running > peer.clock.running > 0:
            self._running += clock.running - peer.clock.running
            self._idle += max(0.0, clock.idle - peer.clock.idle)
        peer.clock = clock

    def _remove(self, worker: str) -> None:
        self._forget(worker)
        self._intake.admission.hand_back(worker)

    def _forget(self, worker: str) -> None:
        del self.peers[worker]
        self.probes.forget(worker)
