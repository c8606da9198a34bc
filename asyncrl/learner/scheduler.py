"""Decides which worker holds which problem, and how many problems may be in flight. It has no I/O and no clock.

This is what bounds staleness: at most `(max_lag + 1) * groups_per_step` training problems are open, queued or in a
step that is not yet published. A problem that is retried keeps its slot, so a failure can never starve a step.

It also finds a row that kills its worker. A problem that has been lost twice shares its next worker with fewer others,
and after a third loss with none. The sound problems that were lost with it then finish, and it fails alone.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from asyncrl.types import Problem, Setback

RETRIES: Mapping[Setback, int] = {"error": 2, "stale": 3, "lost": 4}
_LEASES_OF_A_SUSPECTS_WORKER = 8
_UNKNOWN_LEASE_SECONDS = 30.0
_SHORTEST_OVERDUE_SECONDS = 10.0


@dataclass
class PendingProblem:
    """A problem that needs a group.

    It is leased while it has a deadline. With a deadline and no worker, it is from before a restart of the learner,
    and the worker that held it then may still claim it.
    """

    problem: Problem
    setbacks: Counter[Setback] = field(default_factory=Counter)
    is_loaded: bool = False
    """Whether its row has been read and the ledger knows it. Until then it cannot be leased."""
    worker: str | None = None
    deadline: float | None = None
    leased_at: float | None = None
    not_before: float = 0.0
    """It is not leased again before this time."""
    is_canary: bool = False
    """Whether it only tests if its environment works. Its group is thrown away."""
    unjudged_failures: int = 0
    """Its failures that are not yet known to be its own fault or an outage's. Until then they count as an outage's."""

    @property
    def attempt(self) -> int:
        return self.setbacks.total()

    @property
    def is_training(self) -> bool:
        return self.problem.eval_version is None and not self.is_canary

    @property
    def awaits_verdict(self) -> bool:
        """Whether its next failure could be its last. It then waits until its environment is known to work."""
        return self.unjudged_failures > 0 and self.setbacks["error"] + self.unjudged_failures >= RETRIES["error"]

    @property
    def most_leases(self) -> float:
        """How many leases its worker may hold, including this one."""
        losses = self.setbacks["lost"]
        return math.inf if losses < 2 else _LEASES_OF_A_SUSPECTS_WORKER if losses == 2 else 1

    @property
    def is_leased(self) -> bool:
        return self.deadline is not None

    def release(self) -> None:
        self.worker = None
        self.deadline = None


@dataclass
class _WorkerLoad:
    """The leases that one worker holds. One that hangs is not recent, and keeps no other problem away."""

    leases: int = 0
    recent_leases: int = 0
    most_leases: float = math.inf

    def add(self, pending: PendingProblem, is_recent: bool) -> None:
        self.leases += 1
        if is_recent:
            self.recent_leases += 1
            self.most_leases = min(self.most_leases, pending.most_leases)

    def has_room_for(self, pending: PendingProblem) -> bool:
        return self.recent_leases < min(self.most_leases, pending.most_leases)


class LeaseScheduler:
    """Holds the state of every problem in flight, and decides which worker gets which.

    A problem is open until it has a group, then queued, and then in a step until that step is published.
    """

    def __init__(
        self, groups_per_step: int, max_lag: int, lease_timeout: float, step: int, last_step: int | None
    ) -> None:
        self.published_step = step
        self.open: dict[str, PendingProblem] = {}  # by problem id
        self.queued: list[str] = []  # problem ids, in the order in which their groups arrived
        self.set_limits(groups_per_step, max_lag, last_step)
        self._lease_timeout = lease_timeout
        self._longest_lease: float | None = None  # in seconds, of the recent ones that gave a group
        self._unpublished_sizes: list[int] = []  # of each step that is formed and not yet published
        self._grants = Counter[str]()  # by worker
        # Each worker's leases, so that a heartbeat need not look at every problem. Some of them may have ended.
        self._leases_by_worker = defaultdict[str, list[PendingProblem]](list)

    def set_limits(self, groups_per_step: int, max_lag: int, last_step: int | None) -> None:
        """Sets the size of a step, the bound on staleness and the run's end. Problems in flight stay in flight."""
        self._groups_per_step = groups_per_step
        self._max_in_flight = (max_lag + 1) * groups_per_step
        self._last_step = last_step

    # Problems

    @property
    def free_slots(self) -> int:
        """How many more training problems may be opened."""
        unbatched = self.open_for_training + len(self.queued)
        free = self._max_in_flight - unbatched - sum(self._unpublished_sizes)
        if self._steps_left is not None:
            free = min(free, self._steps_left * self._groups_per_step - unbatched)
        return max(0, free)

    @property
    def open_for_training(self) -> int:
        return sum(1 for pending in self.open.values() if pending.is_training)

    @property
    def in_flight(self) -> dict[str, int]:
        """The number of training problems in each state."""
        leased = sum(1 for pending in self.open.values() if pending.is_training and pending.is_leased)
        return {
            "unleased": self.open_for_training - leased,
            "leased": leased,
            "queued": len(self.queued),
            "training": sum(self._unpublished_sizes),
        }

    def add(self, pending: PendingProblem) -> None:
        self.open[pending.problem.id] = pending

    def close(self, pending: PendingProblem) -> None:
        """Frees the slot of a problem that will be in no step."""
        del self.open[pending.problem.id]

    def enqueue(self, pending: PendingProblem) -> None:
        """Queues a problem whose group has arrived."""
        self.close(pending)
        self.queued.append(pending.problem.id)

    def reopen(self, pending: PendingProblem) -> None:
        """Takes a problem out of the queue, because it needs another group after all."""
        self.queued.remove(pending.problem.id)
        self.add(pending)

    def set_back(self, pending: PendingProblem, setback: Setback) -> bool:
        """Counts a failed attempt and ends its lease. Returns whether the problem has retries left."""
        pending.setbacks[setback] += 1
        pending.release()
        return pending.setbacks[setback] <= RETRIES.get(setback, math.inf)

    # Leases

    @property
    def has_leases(self) -> bool:
        return any(pending.is_leased for pending in self.open.values())

    @property
    def overdue_seconds(self) -> float:
        """The age at which a lease is taken to hang, judged by how long the others take."""
        longest = _UNKNOWN_LEASE_SECONDS if self._longest_lease is None else self._longest_lease
        return max(_SHORTEST_OVERDUE_SECONDS, 2 * longest)

    def record_duration(self, seconds: float) -> None:
        """Notes how long a lease took to give its group."""
        self._longest_lease = max(seconds, 0.99 * (self._longest_lease or 0.0))

    def grant(
        self,
        capacities: Mapping[str, int],
        now: float,
        may_lease: Callable[[PendingProblem], bool] = lambda pending: True,
    ) -> list[tuple[str, PendingProblem]]:
        """Leases the waiting problems to the least loaded workers. Evaluation goes first, so that it cannot pile up."""
        self._grants = Counter({worker: self._grants[worker] for worker in capacities})
        self._leases_by_worker.clear()
        for pending in self.open.values():
            if pending.worker is not None:
                self._leases_by_worker[pending.worker].append(pending)
        loads = self._loads(now)
        waiting = [pending for pending in self.open.values() if pending.is_loaded and not pending.is_leased]
        waiting = [pending for pending in waiting if pending.not_before <= now and may_lease(pending)]
        waiting.sort(key=lambda pending: (pending.most_leases, pending.is_training, pending.setbacks["lost"]))

        grants = []
        draining = None  # This worker gets nothing, so that it will have room for a problem that must be alone.
        free = [worker for worker, capacity in capacities.items() if loads[worker].leases < capacity]
        for pending in waiting:
            if not free:
                break
            fitting = [worker for worker in free if worker != draining and loads[worker].has_room_for(pending)]
            if not fitting and pending.most_leases == math.inf:
                break
            if not fitting:
                draining = draining or min(free, key=lambda name: loads[name].recent_leases)
                continue
            worker = min(fitting, key=lambda name: (loads[name].leases / capacities[name], self._grants[name]))
            pending.worker = worker
            pending.deadline = now + self._lease_timeout
            pending.leased_at = now
            self._leases_by_worker[worker].append(pending)
            loads[worker].add(pending, is_recent=True)
            if loads[worker].leases == capacities[worker]:
                free.remove(worker)
            self._grants[worker] += 1
            grants.append((worker, pending))
        return grants

    def _loads(self, now: float) -> defaultdict[str, _WorkerLoad]:
        loads = defaultdict[str, _WorkerLoad](_WorkerLoad)
        oldest_recent = now - self.overdue_seconds
        for pending in self.open.values():
            if pending.worker is not None:
                is_recent = pending.leased_at is None or pending.leased_at > oldest_recent
                loads[pending.worker].add(pending, is_recent)
        return loads

    def renew(self, worker: str, problem_ids: Iterable[str], now: float) -> None:
        """Extends a worker's leases. This is also how it claims one from before a restart of the learner."""
        for problem_id in problem_ids:
            pending = self.open.get(problem_id)
            if pending is not None and pending.is_leased and pending.worker in (worker, None):
                if pending.worker is None:
                    self._leases_by_worker[worker].append(pending)
                pending.worker = worker
                pending.deadline = now + self._lease_timeout

    def not_renewed(self, worker: str, since: float) -> list[PendingProblem]:
        """Returns the worker's leases that were last granted or renewed before `since`."""
        held = [
            pending
            for pending in self._leases_by_worker.get(worker, ())
            if pending.worker == worker and pending.is_loaded and self.open.get(pending.problem.id) is pending
        ]
        deadline_if_renewed = since + self._lease_timeout
        return [pending for pending in held if (pending.deadline or 0) < deadline_if_renewed]

    def extend_leases(self, seconds: float) -> None:
        for pending in self.open.values():
            if pending.deadline is not None:
                pending.deadline += seconds

    def expire(self, now: float) -> list[PendingProblem]:
        """Ends the leases that have run out, and returns those that a worker held. An unclaimed one costs nothing."""
        lost = []
        for pending in self.open.values():
            if pending.deadline is not None and pending.deadline <= now:
                if pending.worker is not None:
                    lost.append(pending)
                pending.release()
        return lost

    def expire_all(self, worker: str) -> None:
        """Makes a worker's leases run out at the next call of `expire`."""
        for pending in self.open.values():
            if pending.worker == worker:
                pending.deadline = -math.inf

    def release_all(self, worker: str) -> None:
        """Ends a worker's leases without counting an attempt."""
        for pending in self.open.values():
            if pending.worker == worker:
                pending.release()

    # Steps

    @property
    def formed_step(self) -> int:
        """The last step whose batch has been chosen."""
        return self.published_step + len(self._unpublished_sizes)

    @property
    def is_idle(self) -> bool:
        """Whether no step will be taken until more problems are opened."""
        return not self.open_for_training and not self._unpublished_sizes and len(self.queued) < self._groups_per_step

    def is_drained(self, has_more_data: bool) -> bool:
        """Says whether no further step will be formed."""
        return self._steps_left == 0 or not (has_more_data or self.open_for_training or self.queued)

    def has_batch(self, has_more_data: bool) -> bool:
        """Says whether a step can be formed. Only the last batch of a run may be short."""
        if self.is_drained(has_more_data):
            return False
        is_last = not has_more_data and not self.open_for_training
        return is_last or len(self.queued) >= self._groups_per_step

    def take_batch(self) -> list[str]:
        """Forms the next step from the oldest queued problems, and returns their ids."""
        batch = self.queued[: self._groups_per_step]
        del self.queued[: self._groups_per_step]
        self.add_step(len(batch))
        return batch

    def add_step(self, size: int) -> None:
        """Counts a step that has been formed. It holds its slots until it is published."""
        self._unpublished_sizes.append(size)

    def step_published(self) -> None:
        del self._unpublished_sizes[0]
        self.published_step += 1

    @property
    def _steps_left(self) -> int | None:
        return None if self._last_step is None else max(0, self._last_step - self.formed_step)
