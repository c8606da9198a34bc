"""Validates the results that workers send, and acknowledges each once it is on disk.

Results are handled one at a time in the order of their arrival, in a task of their own. So heartbeats are answered
while an image is decoded or the disk is slow.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from asyncrl.learner.dispatcher import Dispatcher
from asyncrl.learner.lease_ids import LeaseIds
from asyncrl.learner.probes import Probes, could_answer_a_probe
from asyncrl.learner.scheduler import LeaseScheduler
from asyncrl.learner.validator import GroupValidator, InvalidGroup, ValidGroup
from asyncrl.learner.workers import WorkerPool
from asyncrl.protocol.learner_socket import LearnerSocket
from asyncrl.protocol.messages import Ack, Failure, ProbeResult, Result
from asyncrl.store.ledger_thread import LedgerThread
from asyncrl.types import NO_ROW


class ResultReceiver:
    """Queues the workers' results, and validates, stores and acknowledges them one at a time.

    The queue holds at most one result for each of a worker's leases, and one probe's answer. That bounds it.

    A result that finds its place taken is dropped, which is safe: a worker resends until it is acknowledged.
    """

    def __init__(
        self,
        socket: LearnerSocket,
        workers: WorkerPool,
        scheduler: LeaseScheduler,
        dispatcher: Dispatcher,
        probes: Probes,
        lease_ids: LeaseIds,
        validator: GroupValidator,
        ledger: LedgerThread,
    ) -> None:
        self._socket = socket
        self._workers = workers
        self._scheduler = scheduler
        self._dispatcher = dispatcher
        self._probes = probes
        self._lease_ids = lease_ids
        self._validator = validator
        self._ledger = ledger
        self._queue: dict[tuple[str, str | None], Callable[[], Awaitable[None]]] = {}  # by worker and problem id
        self._has_work = asyncio.Event()

    def submit_result(self, worker: str, result: Result) -> None:
        ack = Ack(lease=result.lease, attempt=result.attempt)
        problem_id = self._lease_ids.problem_id(worker, result.lease)
        if problem_id is None:
            self._socket.reject(worker, "a lease that it was not given, or from before a rollback")
            self._socket.send(worker, ack)
        elif problem_id in self._scheduler.open:
            self._enqueue(worker, problem_id, partial(self._receive_result, worker, problem_id, result, ack))
        else:  # it is a second copy, but the first may not be on disk yet
            self._enqueue(worker, problem_id, partial(self._acknowledge, worker, ack))

    def submit_probe_result(self, worker: str, result: ProbeResult) -> None:
        self._enqueue(worker, None, partial(self._receive_probe_result, worker, result))

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            await self.drain()

    async def drain(self) -> None:
        """Handles results until none is queued."""
        while self._queue:
            handle = self._queue.pop(next(iter(self._queue)))
            await handle()
            self._workers.notify()
        self._has_work.clear()

    def _enqueue(self, worker: str, problem_id: str | None, handle: Callable[[], Awaitable[None]]) -> None:
        self._queue.setdefault((worker, problem_id), handle)
        self._has_work.set()

    async def _receive_result(self, worker: str, problem_id: str, result: Result, ack: Ack) -> None:
        pending = self._scheduler.open.get(problem_id)
        if pending is not None and not pending.is_loaded:  # the lease is from before a restart or an eviction
            await self._dispatcher.open_problems(eval_capacity=0)  # This reads its row.
        if pending is not None:
            outcome = await self._validate(worker, result, pending.problem.row, pending.problem.eval_version)
            if worker in self._workers.evicted:
                return
            self._dispatcher.receive(worker, problem_id, result.attempt, outcome)
        await self._acknowledge(worker, ack)

    async def _validate(self, worker: str, result: Result, row_json: str, pinned: int | None) -> ValidGroup | Failure:
        """Returns the checked group, or a failed attempt if the group is invalid."""
        if isinstance(result.outcome, Failure):
            return result.outcome
        try:
            return await self._validator.validate(result.outcome, row_json, pinned)
        except InvalidGroup as fault:
            self._socket.reject(worker, str(fault))
            return Failure(reason=f"worker {worker} sent a group with {fault}.", retry=True)

    async def _acknowledge(self, worker: str, ack: Ack) -> None:
        await self._ledger.flush()
        self._socket.send(worker, ack)

    async def _receive_probe_result(self, worker: str, result: ProbeResult) -> None:
        try:
            if result.group is not None:
                if not could_answer_a_probe(result.group):
                    raise InvalidGroup("other replies than were asked for")
                await self._validator.validate(result.group, NO_ROW, result.version)
        except InvalidGroup as fault:
            self._workers.evict(worker, f"it answered a probe with {fault}. Check that it has the same model.")
        else:
            self._probes.receive(worker, result.version, result.group)
