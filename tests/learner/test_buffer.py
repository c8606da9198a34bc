"""The ledger and admission together, under any order of events."""

from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from asyncrl.algorithms.advantages import has_signal
from asyncrl.config import Config
from asyncrl.envs.sources import Source, Sources
from asyncrl.learner.buffer import RolloutBuffer
from asyncrl.learner.validator import GroupValidator
from asyncrl.protocol.messages import Clock, Failure, Result
from asyncrl.store.ledger import Ledger
from tests.groups import make_group

CAPACITIES = {"big": 5, "small": 1}
WORKERS = st.sampled_from(list(CAPACITIES))
MODEL = SimpleNamespace(context=100, vocab_size=100)


class AnythingHappens(RuleBasedStateMachine):
    """Each group has a mark of its own as its reward, and the "weights" are the list of marks trained on."""

    @initialize(
        per_step=st.integers(1, 3),
        max_lag=st.sampled_from([0, 0, 1, 2]),
        size=st.integers(1, 12),
        epochs=st.integers(1, 2),
        refill=st.booleans(),
        signal_every=st.sampled_from([1, 10]),
    )
    def begin(self, per_step, max_lag, size, epochs, refill, signal_every):
        self.config = Config(
            **{"model": "m", "run_dir": "r", "env": {"env": {"kind": "k"}}, "epochs": epochs, "refill": refill},
            **{"groups_per_step": per_step, "max_lag": max_lag, "max_age": max_lag},
            learner={"lease_timeout": 10, "max_failures": 10**6},
        )
        env = SimpleNamespace(name="env", settings=self.config.env["env"], shuffled=True)
        rows = SimpleNamespace(indices=range(size), row=lambda index: {"n": index}, where=str)
        self.sources, self.signal_every = Sources({"env": Source(env, rows, False)}, {}), signal_every
        self.ids = {f"env/{epoch}/{index}" for epoch in range(epochs) for index in range(size)}
        self.stack = ExitStack()
        self.ledger = self.stack.enter_context(Ledger.open(":memory:"))
        self.now, self.marks, self.leases, self.sent = 0, 0, [], []
        self.checkpoints, self.history, self.acknowledged, self.void = {0: []}, {}, {}, set()
        self.restart()

    @rule()
    def restart(self):
        step = max(self.checkpoints)
        self.ledger.rewind(step)
        self.weights, self.batch = list(self.checkpoints[step]), None
        self.intake = RolloutBuffer(
            self.config, GroupValidator(MODEL, self.ledger), self.sources, self.ledger, step, self.now
        )
        self.version = self.ledger.add_version(step, "")

    @rule()
    def lease(self):
        for worker, ticket in self.intake.grant(CAPACITIES, self.now):
            id = self.intake.vetting.lease_id(worker, ticket.problem)
            self.leases.append((worker, id, ticket.attempt, self.version))

    @precondition(lambda self: self.leases)
    @rule(data=st.data(), fails=st.sampled_from([False, False, False, True]))
    def answer(self, data, fails):
        self.send(data.draw(st.sampled_from(self.leases)), fails)

    @rule(count=st.integers(1, 4))
    def run_smoothly(self, count):
        for _ in range(count):
            self.lease()
            for lease in list(self.leases):
                self.send(lease)
            self.step()
            self.step()

    @precondition(lambda self: self.sent)
    @rule(data=st.data())
    def message_comes_again(self, data):
        self.deliver(*data.draw(st.sampled_from(self.sent)))

    @rule(worker=WORKERS)
    def only_one_worker_is_heard_from(self, worker):
        self.now += 6
        held = [self.intake.vetting.problem_id(worker, id) for name, id, *_ in self.leases if name == worker]
        self.intake.admission.renew(worker, filter(None, held), self.now)

    @rule(worker=WORKERS)
    def goodbye(self, worker):
        self.leases = [lease for lease in self.leases if lease[0] != worker]
        self.intake.admission.hand_back(worker)

    @rule()
    def step(self):
        """In two halves, so that anything may happen while it runs."""
        if batch := self.batch:
            marks = [group.episodes[0].reward for group in batch.groups]
            assert self.history.setdefault(batch.step, marks) == marks
            fates = ["trained" if has_signal(group) else "no_signal" for group in batch.groups]
            self.weights += [mark for mark, fate in zip(marks, fates, strict=True) if fate == "trained"]
            self.version, self.batch = self.ledger.add_version(batch.step, ""), None
            line = self.intake.step_published(batch) | {"step": batch.step}
            self.ledger.finish_step(
                batch.step, dict(zip([e.problem.id for e in batch.entries], fates, strict=True)), line
            )
        elif self.intake.has_batch:
            self.batch = self.intake.take_batch("{}")

    @rule()
    def checkpoint_and_trim(self):
        self.checkpoints[self.intake.step] = list(self.weights)
        self.ledger.trim(0, self.intake.step)

    @rule(data=st.data())
    def roll_back(self, data):
        step = data.draw(st.sampled_from(list(self.checkpoints)))
        self.ledger.roll_back(step)
        self.checkpoints = {each: weights for each, weights in self.checkpoints.items() if each <= step}
        self.history = {each: marks for each, marks in self.history.items() if each <= step}
        self.void |= {id for _, id, *_ in self.leases} | {result.lease for _, result in self.sent}
        stored = self.stored()
        assert {mark for marks in self.history.values() for mark in marks} <= set(stored.values())
        assert stored.items() <= self.acknowledged.items()
        self.acknowledged = stored
        self.restart()

    def send(self, lease, fails=False):
        self.leases.remove(lease)
        worker, id, attempt, version = lease
        self.marks += 1
        group = make_group([self.marks, self.marks + (self.marks % self.signal_every == 0)], version)
        outcome = Failure(reason="no", retry=True) if fails else group
        self.sent.append((worker, Result(lease=id, attempt=attempt, outcome=outcome, clock=Clock())))
        self.deliver(*self.sent[-1])

    def deliver(self, worker, result):
        id, outcome = result.lease.partition("#")[0], result.outcome
        is_wanted = id in self.intake.admission.open and result.lease not in self.void
        sampled_at = None if isinstance(outcome, Failure) else self.ledger.version(int(outcome.versions[0])).step
        is_fresh = sampled_at is not None and self.intake.step - sampled_at <= self.config.max_age
        assert bool(self.intake.receive(worker, result)) == (result.lease in self.void)
        if is_wanted and is_fresh:
            assert id not in self.acknowledged
            self.acknowledged[id] = outcome.episodes[0].reward

    def stored(self):
        return {entry.problem.id: entry.rewards[0] for entry in self.ledger.entries() if entry.rewards}

    @invariant()
    def nothing_is_lost_or_doubled(self):
        assert self.stored() == self.acknowledged
        assert sorted(self.weights) == sorted(e.rewards[0] for e in self.ledger.entries() if e.fate == "trained")
        assert [line["step"] for line in self.ledger.step_metrics(0)] == list(range(1, self.intake.step + 1))
        assert self.ledger.can_redo(after=max(self.checkpoints))

    @invariant()
    def lag_is_bounded(self):
        admission, bound = self.intake.admission, (self.config.max_lag + 1) * self.config.groups_per_step
        unpublished = sum((entry.step or 0) > self.intake.step for entry in self.ledger.entries())
        if admission.open:  # or else it is only doing recorded steps again
            assert len(admission.open) + len(admission.queued) + unpublished <= bound
        if self.config.max_lag == 0:
            assert {line["lag"] for line in self.ledger.step_metrics(0)} <= {0}

    def teardown(self):
        """From any state the run can be finished."""
        if not hasattr(self, "intake"):
            return
        with self.stack:
            for _ in range(150):
                if self.intake.is_drained and not self.batch:
                    break
                self.now += 3
                self.run_smoothly(1)
            self.nothing_is_lost_or_doubled()
            assert Counter(e.problem.id for e in self.ledger.entries() if e.fate) == Counter(self.ids)


TestAnythingHappens = AnythingHappens.TestCase
TestAnythingHappens.settings = settings(max_examples=150, stateful_step_count=40, deadline=None, derandomize=True)
