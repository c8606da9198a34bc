"""A problem's way from the data to a batch. `LeaseScheduler` decides, and the ledger has it before anyone is told."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, replace

from asyncrl.algorithms.advantages import has_signal
from asyncrl.config import Config
from asyncrl.envs.sources import Source, Sources
from asyncrl.images.rows import carried
from asyncrl.learner.evaluation import Evaluations
from asyncrl.learner.failures import FailureStreaks
from asyncrl.learner.sampler import ProblemSampler
from asyncrl.learner.scheduler import LeaseScheduler, PendingProblem
from asyncrl.learner.validator import GroupValidator
from asyncrl.monitoring.accumulator import MetricAccumulator
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import HEARTBEAT_SECONDS, Failure, Result
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.store.entry import Entry
from asyncrl.store.ledger import Ledger
from asyncrl.types import Setback

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5 * HEARTBEAT_SECONDS  # for a worker to reconnect, and claim what it held before a restart
_REASON_LENGTH = 20_000


@dataclass(frozen=True)
class Batch:
    step: int
    entries: list[Entry]
    groups: list[Group]
    settings: str
    sampled: tuple[float, float] | None = None  # from its first lease to its last group, where that is known


class RolloutBuffer:
    def __init__(
        self, config: Config, vetting: GroupValidator, sources: Sources, ledger: Ledger, step: int, now: float
    ) -> None:
        self._config, self.vetting, self._sources, self._ledger = config, vetting, sources, ledger
        self.step = step  # the last one that is published
        self.evaluations = Evaluations(config, sources.held_out)
        self._tally, self._counts = MetricAccumulator(), Counter[str]()
        self._failures = FailureStreaks(config.learner.max_failures)
        self._without_signal = 0
        self.news = Counter[tuple[str, str]]()  # events by environment, until they are collected
        self._sampled: dict[str, tuple[float, float]] = {}  # when each queued group was leased, and when it came
        steps_left = None if config.steps is None else max(0, config.steps - step)
        self.admission = LeaseScheduler(
            config.groups_per_step, config.max_lag, config.learner.lease_timeout, steps_left
        )
        for recorded in range(step + 1, ledger.last_recorded_step() + 1):
            self.admission.begin_step(len(ledger.recorded_step(recorded)[0]))
        entries = ledger.unbatched()
        self.admission.queued = [entry.problem.id for entry in entries if entry.stored]
        left_open = [
            PendingProblem(entry.problem, entry.setbacks, deadline=now + _GRACE_SECONDS)
            for entry in entries
            if not entry.stored and entry.problem.env in sources.train
        ]
        self.supply = ProblemSampler(config, sources, ledger, left_open)
        self._open_more(0)  # now, because a worker may bring a finished group while the model is still loading

    @property
    def has_batch(self) -> bool:
        return self.step < self._ledger.last_recorded_step() or self.admission.has_batch(self.supply.has_more)

    @property
    def is_drained(self) -> bool:
        return self.step == self._ledger.last_recorded_step() and self.admission.is_drained(self.supply.has_more)

    @property
    def waits_for_data(self) -> bool:
        return self.admission.is_idle and not (self.supply.is_ready or self.is_drained)

    @property
    def has_no_signal(self) -> bool:
        return self._without_signal >= 32

    @property
    def lacks_data(self) -> bool:
        """Whether more problems could be in flight and more may come, or none that comes can fill a step."""
        is_dry = self.admission.room > 0 and self.supply.has_more and not self.supply.is_ready
        return is_dry or (self._config.refill and self.has_no_signal)

    def grant(self, capacities: dict[str, int], now: float) -> list[tuple[str, PendingProblem]]:
        for ticket in self.admission.expire(now):
            self._set_back(ticket, "lost", "its worker was lost each time that it was handed out.")
        self._open_more(sum(capacities.values()))
        nothing_came = self._failures.longest and self.step == 0 and self.is_drained
        if nothing_came or (self._failures.is_long and not self.admission.leased):
            ids, reasons = zip(*self._failures.longest, strict=True)
            self._ledger.reopen(ids)  # the fault was the environment's, so these problems get another turn
            raise UserError(
                f"Stopped, because an environment's last {len(ids)} attempts all failed. Mend the cause and run the "
                f"same command again. The last was {reasons[-1]}"
            )
        return [] if self._failures.is_long else self.admission.grant(capacities, now)

    def receive(self, worker: str, result: Result) -> str | None:
        """Gives its fault, if any. The first valid group wins. A setback counts once: for the attempt that is out."""
        if (id := self.vetting.problem_id(worker, result.lease)) is None:
            return "a lease that it was not given, or from before a rollback"
        if (ticket := self.admission.open.get(id)) is None:
            return None
        outcome, fault = result.outcome, None
        if isinstance(outcome, Group) and outcome.images:
            outcome = outcome.with_images(carried(ticket.problem.row))
        if isinstance(outcome, Group) and (fault := self.vetting.fault_in(outcome, ticket.problem.pinned)):
            outcome = Failure(reason=f"worker {worker} sent a group with {fault}.", retry=True)
        if isinstance(outcome, Group) and not (
            ticket.is_training and max(self.ages(outcome), default=0) > self._config.age_limit
        ):
            self._accept(worker, ticket, outcome)
        elif result.attempt != ticket.attempt or ticket.worker not in (worker, None):
            pass
        elif isinstance(outcome, Group):
            self._tally.add("stale_reply_tokens", outcome.sampled_tokens / len(outcome.turns), len(outcome.turns))
            self._set_back(ticket, "stale", "its group was older than max_age each time that it came back.")
        else:
            self._error(ticket, outcome.reason[-_REASON_LENGTH:], outcome.retry)
        return fault

    def requeue_groups(self, worker: str) -> None:
        """Its groups that are in no step yet are sampled again."""
        entries = [e for e in self._ledger.unbatched() if e.worker == worker and e.problem.env in self._sources.train]
        self._ledger.drop_groups(entry.problem.id for entry in entries)
        for entry in entries:
            self.admission.reopen(ticket := PendingProblem(entry.problem, entry.setbacks))
            if fault := self._read_row(ticket):
                self._error(ticket, fault, retry=False)

    def take_batch(self, settings: str) -> Batch:
        """The next step's. One that was recorded before a restart comes as it was recorded."""
        step = self.step + 1
        if step > self._ledger.last_recorded_step():
            self._ledger.record_step(step, self.admission.take_batch(), settings)
        entries, settings = self._ledger.recorded_step(step)
        times = [moment for entry in entries for moment in self._sampled.pop(entry.problem.id, ())]
        groups = [group for entry in entries if (group := entry.group)]
        return Batch(step, entries, groups, settings, (min(times), max(times)) if times else None)

    def step_published(self, batch: Batch) -> dict[str, float]:
        """Gives the metrics of the batch, and of what was turned away since the last."""
        tally, counts = self._tally, self._counts
        self._tally, self._counts = MetricAccumulator(), Counter()
        for entry, group in zip(batch.entries, batch.groups, strict=True):
            tally.add_group(entry.problem.env, group)
            counts["sampled_tokens"] += group.sampled_tokens
            for age, tokens in self.ages(group).items():
                tally.add("lag", age, tokens)
        self.step = batch.step
        self.admission.step_published()
        counted = ("sampled_tokens", "failed", "error", "stale", "lost", "refilled")
        return {"lag": 0.0} | tally.means() | {name: counts[name] for name in counted}

    def ages(self, group: Group) -> Counter[int]:
        """The group's tokens, by how many steps behind the published weights they were sampled."""
        ages = Counter[int]()
        for number, tokens in Counter(group.versions.tolist()).items():
            if version := self._ledger.version(number):
                ages[max(0, self.step - version.step)] += tokens
        return ages

    def _open_more(self, capacity: int) -> None:
        while not self._failures.is_long:
            tickets = self.supply.take(self.admission.room)
            evaluating = sum(not ticket.is_training for ticket in self.admission.open.values())
            while evaluating < capacity and (problem := self.evaluations.draw()):
                tickets.append(PendingProblem(problem))
                evaluating += 1
            if not tickets:
                return
            faults = [self._read_row(ticket) for ticket in tickets]
            self._ledger.add_problems([ticket.problem for ticket in tickets if ticket.is_training])
            for ticket, fault in zip(tickets, faults, strict=True):
                self.admission.add(ticket)
                if fault:
                    self._error(ticket, fault, retry=False)

    def _read_row(self, ticket: PendingProblem) -> str | None:
        """Also after a restart, so that a row which the user has mended is taken as it now is."""
        source, index = self._source(ticket), ticket.problem.index
        if index not in source.indices:
            return "it is no longer in the data."
        try:
            ticket.problem = replace(ticket.problem, row=source.row_json(index))
        except ProblemError as error:
            return str(error)
        return None

    def _accept(self, worker: str, ticket: PendingProblem, group: Group) -> None:
        self._failures.success(ticket.problem)
        self.news[ticket.problem.env, "accepted"] += 1
        if not ticket.is_training:
            self.evaluations.count(ticket.problem, group)
            self.admission.close(ticket)
            return
        self._without_signal = 0 if has_signal(group) else self._without_signal + 1
        if self.has_no_signal and self._without_signal.bit_count() == 1:
            log.warning(
                "No signal: in each of the last %d groups every episode got the same reward, so nothing is learnt. "
                "Check the reward with `asyncrl rollouts`, and that the problems are neither too hard nor too easy.",
                self._without_signal,
            )
        refill = self._config.refill and self._without_signal > 0
        self._ledger.add_group(ticket.problem.id, worker, group, "no_signal" if refill else None)
        self.admission.close(ticket, queue=not refill)
        self.supply.note(ticket.problem, group)
        if refill:
            self._tally.add_group(ticket.problem.env, group)
            self._counts.update(refilled=1, sampled_tokens=group.sampled_tokens)
            self.news[ticket.problem.env, "no_signal"] += 1
        elif ticket.granted is not None:
            self._sampled[ticket.problem.id] = ticket.granted, time.monotonic()

    def _error(self, ticket: PendingProblem, reason: str, retry: bool) -> None:
        """A row that is gone, or a bad one among those that keep coming, says nothing of the environment."""
        source, index = self._source(ticket), ticket.problem.index
        is_telling = index in source.indices and (retry or source.held_out or not source.env.settings.follow)
        self._failures.failure(ticket.problem, source.where(index), reason, is_telling)
        self._set_back(ticket, "error", reason, retry)

    def _set_back(self, ticket: PendingProblem, setback: Setback, reason: str, retry: bool = True) -> None:
        retry = self.admission.set_back(ticket, setback) and retry
        if ticket.is_training:
            self._counts.update({setback: 1, "failed": int(not retry)})
            self.news.update({(ticket.problem.env, setback): 1, (ticket.problem.env, "failed"): int(not retry)})
            self._ledger.set_back(ticket.problem.id, ticket.setbacks, None if retry else reason)
        elif not retry:
            self.evaluations.count(ticket.problem, None)
        if not retry:
            self.admission.close(ticket)

    def _source(self, ticket: PendingProblem) -> Source:
        return (self._sources.train if ticket.is_training else self._sources.held_out)[ticket.problem.env]
