"""Sends leases to the workers, renews those that their heartbeats name, and gives up on workers that fall silent."""

import asyncio
import logging
import time
from contextlib import suppress

from asyncrl.learner.dispatcher import Dispatcher
from asyncrl.learner.first_release_workers import FirstReleaseWorkers
from asyncrl.learner.lease_ids import LeaseIds
from asyncrl.learner.metrics import LearnerMetrics
from asyncrl.learner.scheduler import LeaseScheduler, PendingProblem
from asyncrl.learner.versions import VersionStore
from asyncrl.learner.workers import WorkerPool
from asyncrl.protocol import messages
from asyncrl.protocol.learner_socket import LearnerSocket

log = logging.getLogger(__name__)

_NO_WORKER_WARNING_SECONDS = 60
_RECONNECT_SECONDS = 2.5  # A worker that is alive is heard again within this time of a cut.
_BACK_OFF_ROUND_SECONDS = 0.1
# A round looks at every worker, so in a large fleet one round for each group would leave no time for heartbeats.
_LARGE_FLEET = 32
_REST_SECONDS_PER_WORKER = 1e-4


class Leaser:
    """Drives the `Dispatcher`, and sends the leases that it grants over the socket."""

    def __init__(
        self,
        socket: LearnerSocket,
        workers: WorkerPool,
        scheduler: LeaseScheduler,
        dispatcher: Dispatcher,
        versions: VersionStore,
        lease_ids: LeaseIds,
        first_release: FirstReleaseWorkers,
        metrics: LearnerMetrics,
        lease_timeout: float,
    ) -> None:
        self._socket = socket
        self._workers = workers
        self._scheduler = scheduler
        self._dispatcher = dispatcher
        self._versions = versions
        self._lease_ids = lease_ids
        self._first_release = first_release
        self._metrics = metrics
        self._lease_timeout = lease_timeout
        self._last_round = time.monotonic()
        self._alone_since = time.monotonic()

    async def run(self) -> None:
        """Does a round after every change, and at least once in each heartbeat's time."""
        while True:
            self._workers.wake_leaser.clear()
            now = time.monotonic()
            self._discount_own_stall(now)
            self._forget_silent_workers(now)
            self._warn_if_alone(now)
            if self._versions.latest is not None:
                self._dispatcher.expire_leases(now)
                await self._lease_out()
            self._workers.wake_step_loop.set()
            if len(self._workers.connected) >= _LARGE_FLEET:
                await asyncio.sleep(_REST_SECONDS_PER_WORKER * len(self._workers.connected))
            with suppress(TimeoutError):
                async with asyncio.timeout(self._seconds_to_next_round()):
                    await self._workers.wake_leaser.wait()

    def give_up_evaluation(self, version: int) -> None:
        """Ends an evaluation without its missing problems, and tells their workers to drop them."""
        for pending in self._scheduler.open.values():
            if pending.problem.eval_version == version and pending.worker:
                lease_id = self._lease_ids.sign(pending.worker, pending.problem.id)
                self._socket.send(pending.worker, messages.Ack(lease=lease_id, attempt=pending.attempt))
        self._dispatcher.give_up_evaluation(version)

    def renew(self, worker: str, held_lease_ids: list[str], now: float) -> None:
        """Renews the leases that a heartbeat names, and sends again those that never reached the worker."""
        problem_ids = [self._lease_ids.problem_id(worker, lease_id) for lease_id in held_lease_ids]
        self._scheduler.renew(worker, filter(None, problem_ids), now)
        for pending in self._scheduler.not_renewed(worker, since=now - 2 * messages.HEARTBEAT_SECONDS):
            if self._socket.is_backed_up(worker):  # it is on its way, and a second copy would only crowd the link
                self._scheduler.renew(worker, [pending.problem.id], now)
            else:
                self._send_lease(worker, pending)

    def _seconds_to_next_round(self) -> float:
        now = time.monotonic()
        is_backing_off = any(pending.not_before > now for pending in self._scheduler.open.values())
        return _BACK_OFF_ROUND_SECONDS if is_backing_off else messages.HEARTBEAT_SECONDS / 2

    async def _lease_out(self) -> None:
        await self._dispatcher.open_problems(eval_capacity=sum(self._workers.ready.values()))
        await self._dispatcher.stop_if_broken()
        now = time.monotonic()
        for worker, pending in self._dispatcher.grant(self._workers.ready, now):
            state = self._workers.connected.get(worker)
            if state is None:  # It has just been refused, which has taken back all its leases.
                continue
            if state.is_first_release and (refusal := self._first_release.refusal_of(pending.problem)):
                self._workers.evict(worker, refusal)
                continue
            self._metrics.timeline.lease_granted(now)
            self._send_lease(worker, pending)

    def _send_lease(self, worker: str, pending: PendingProblem) -> None:
        latest = self._versions.latest
        if latest is None:  # a lease from before a restart has been claimed, and the model is still loading
            return
        problem = pending.problem
        lease = messages.Lease(
            id=self._lease_ids.sign(worker, problem.id),
            attempt=pending.attempt,
            env=problem.env,
            epoch=problem.epoch,
            index=problem.index,
            row=problem.row,
            version=problem.eval_version or latest.number,
            pinned=problem.eval_version is not None,
            step=latest.step,
        )
        self._socket.send(worker, lease)

    def _discount_own_stall(self, now: float) -> None:
        """Extends all deadlines if the learner was stalled.

        Time in which the learner itself stood still does not count as a worker's silence.
        """
        stall = now - self._last_round - messages.HEARTBEAT_SECONDS
        self._last_round = now
        if stall > messages.HEARTBEAT_SECONDS:
            self._scheduler.extend_leases(stall)
            for state in self._workers.connected.values():
                state.last_heard = min(now, state.last_heard + stall)

    def _forget_silent_workers(self, now: float) -> None:
        for worker, state in list(self._workers.connected.items()):
            if now - state.last_heard >= self._lease_timeout:
                log.warning(
                    "Worker %s has been silent for %.0f s, so others get its work.", worker, self._lease_timeout
                )
                self._workers.forget(worker)
            elif now - state.last_heard >= _RECONNECT_SECONDS and not self._socket.is_connected(worker):
                log.warning("Worker %s has closed its connection, so others get its work.", worker)
                self._workers.forget(worker)
                self._scheduler.expire_all(worker)

    def _warn_if_alone(self, now: float) -> None:
        if self._workers.connected:
            self._alone_since = now
        elif now - self._alone_since > _NO_WORKER_WARNING_SECONDS:
            log.warning("There is no worker. Waiting for one on %s.", self._socket.address)
            self._alone_since = now
