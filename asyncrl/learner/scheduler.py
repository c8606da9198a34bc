"""Who holds which problem, and how many may be out. No I/O, and no clock of its own.

The bound on lag: at most `(max_lag + 1) * groups_per_step` training problems are open, queued or in a step that is
not yet published. A problem that is tried again keeps its place, so a setback can never starve a step.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from asyncrl.types import Problem, Setback

RETRIES: Mapping[Setback, int] = {"error": 2, "stale": 3, "lost": 5}


@dataclass
class PendingProblem:
    """A problem that needs a group. With a deadline it is leased; with no worker too, it is in its grace."""

    problem: Problem
    setbacks: Counter[Setback] = field(default_factory=Counter)
    worker: str | None = None
    deadline: float | None = None
    granted: float | None = None  # when it was last leased

    @property
    def attempt(self) -> int:
        return self.setbacks.total()

    @property
    def is_training(self) -> bool:
        return self.problem.pinned is None


class LeaseScheduler:
    def __init__(self, groups_per_step: int, max_lag: int, lease_timeout: float, steps_left: int | None) -> None:
        self._per_step, self._timeout = groups_per_step, lease_timeout
        self._window = (max_lag + 1) * groups_per_step
        self._steps_left = steps_left
        self.open: dict[str, PendingProblem] = {}
        self.queued: list[str] = []
        self._in_steps: list[int] = []  # the size of each step that is formed and not yet published
        self._granted = Counter[str]()

    @property
    def room(self) -> int:
        """How many more training problems may be opened."""
        coming = self._open_for_training + len(self.queued)
        room = self._window - coming - sum(self._in_steps)
        if self._steps_left is not None:
            room = min(room, self._steps_left * self._per_step - coming)
        return max(0, room)

    @property
    def leased(self) -> int:
        return sum(ticket.deadline is not None for ticket in self.open.values())

    @property
    def in_flight(self) -> dict[str, int]:
        """The training problems, by state."""
        leased = sum(ticket.is_training and ticket.deadline is not None for ticket in self.open.values())
        waiting = {"unleased": self._open_for_training - leased, "leased": leased}
        return waiting | {"queued": len(self.queued), "training": sum(self._in_steps)}

    def add(self, ticket: PendingProblem) -> None:
        self.open[ticket.problem.id] = ticket

    def grant(self, capacities: Mapping[str, int], now: float) -> list[tuple[str, PendingProblem]]:
        """Lease what waits to the least loaded workers. Evaluation goes first, so it cannot pile up."""
        held = Counter(ticket.worker for ticket in self.open.values())
        self._granted = Counter({worker: self._granted[worker] for worker in capacities})
        grants = []
        waiting = (ticket for ticket in self.open.values() if ticket.deadline is None)
        for ticket in sorted(waiting, key=lambda ticket: ticket.is_training):
            free = [worker for worker, capacity in capacities.items() if held[worker] < capacity]
            if not free:
                break
            worker = min(free, key=lambda name: (held[name] / capacities[name], self._granted[name]))
            ticket.worker, ticket.deadline, ticket.granted = worker, now + self._timeout, now
            held[worker] += 1
            self._granted[worker] += 1
            grants.append((worker, ticket))
        return grants

    def renew(self, worker: str, ids: Iterable[str], now: float) -> None:
        """A worker also claims in this way a lease from before the learner's restart."""
        for id in ids:
            ticket = self.open.get(id)
            if ticket and (ticket.worker == worker or (ticket.worker is None and ticket.deadline is not None)):
                ticket.worker, ticket.deadline = worker, now + self._timeout

    def unclaimed(self, worker: str, before: float) -> list[PendingProblem]:
        """The worker's leases that it has not renewed since then."""
        held = (ticket for ticket in self.open.values() if ticket.worker == worker)
        return [ticket for ticket in held if (ticket.deadline or 0) < before + self._timeout]

    def extend(self, seconds: float) -> None:
        for ticket in self.open.values():
            ticket.deadline = ticket.deadline and ticket.deadline + seconds

    def expire(self, now: float) -> list[PendingProblem]:
        """Take back the leases that ran out. Gives those that a worker lost; an unclaimed grace is nobody's fault."""
        overdue = [ticket for ticket in self.open.values() if ticket.deadline is not None and ticket.deadline <= now]
        lost = [ticket for ticket in overdue if ticket.worker is not None]
        for ticket in overdue:
            ticket.worker = ticket.deadline = None
        return lost

    def hand_back(self, worker: str) -> None:
        for ticket in self.open.values():
            if ticket.worker == worker:
                ticket.worker = ticket.deadline = None

    def set_back(self, ticket: PendingProblem, setback: Setback) -> bool:
        """Put the ticket back to wait. Says whether it has retries left."""
        ticket.setbacks[setback] += 1
        ticket.worker = ticket.deadline = None
        return ticket.setbacks[setback] <= RETRIES[setback]

    def close(self, ticket: PendingProblem, queue: bool = False) -> None:
        del self.open[ticket.problem.id]
        if queue:
            self.queued.append(ticket.problem.id)

    def reopen(self, ticket: PendingProblem) -> None:
        """A queued problem needs another group after all."""
        self.queued.remove(ticket.problem.id)
        self.add(ticket)

    def is_drained(self, more_data: bool) -> bool:
        """Whether no further step will be formed."""
        return self._steps_left == 0 or not (more_data or self._open_for_training or self.queued)

    @property
    def is_idle(self) -> bool:
        """Whether nothing will happen until more problems are opened."""
        return not (self.open or self._in_steps) and len(self.queued) < self._per_step

    def has_batch(self, more_data: bool) -> bool:
        """Only the last batch is short."""
        is_last = not more_data and not self._open_for_training
        return not self.is_drained(more_data) and (len(self.queued) >= self._per_step or is_last)

    def take_batch(self) -> list[str]:
        batch, self.queued = self.queued[: self._per_step], self.queued[self._per_step :]
        self.begin_step(len(batch))
        return batch

    def begin_step(self, size: int) -> None:
        self._in_steps.append(size)
        if self._steps_left:
            self._steps_left -= 1

    def step_published(self) -> None:
        del self._in_steps[0]

    @property
    def _open_for_training(self) -> int:
        return sum(ticket.is_training for ticket in self.open.values())
