"""The scheduler, the dispatcher, the buffer and the ledger together, under any order of events."""

import asyncio
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from asyncrl.algorithms.advantages import has_signal
from asyncrl.algorithms.step_settings import StepSettings
from asyncrl.config import Config
from asyncrl.envs.sources import Source, Sources
from asyncrl.learner.buffer import RolloutBuffer
from asyncrl.learner.dispatcher import Dispatcher
from asyncrl.learner.evaluation import Evaluations
from asyncrl.learner.lease_ids import LeaseIds
from asyncrl.learner.metrics import LearnerMetrics
from asyncrl.learner.receiver import ResultReceiver
from asyncrl.learner.sampler import ProblemSampler
from asyncrl.learner.scheduler import LeaseScheduler
from asyncrl.learner.validator import GroupValidator
from asyncrl.monitoring import catalogue
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.prometheus import PrometheusMetrics
from asyncrl.protocol.messages import Ack, Clock, Failure, Result
from asyncrl.store.ledger import Ledger
from asyncrl.store.ledger_thread import LedgerThread
from benchmarks.harness.groups import make_group

CAPACITIES = {"big": 5, "small": 1}
WORKERS = st.sampled_from(list(CAPACITIES))
MODEL = SimpleNamespace(context=100, vocab_size=100)
STEP_SETTINGS = StepSettings(learning_rate=1, optimizer={}, loss={}, advantage={})


class InlineExecutor(ThreadPoolExecutor):
    """Runs each call at once, which makes the many examples quick."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


class RecordingSocket:
    def __init__(self):
        self.sent = []
        self.rejected = 0

    def send(self, worker, message):
        self.sent.append((worker, message))

    def reject(self, worker, reason):
        self.rejected += 1


class HeldLease(NamedTuple):
    worker: str
    id: str
    attempt: int
    version: int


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
            model="m",
            run_dir="r",
            env={"env": {"kind": "k"}},
            epochs=epochs,
            refill=refill,
            groups_per_step=per_step,
            max_lag=max_lag,
            max_age=max_lag,
            learner={"max_failures": 10**6},
        )
        env = SimpleNamespace(name="env", settings=self.config.env["env"], shuffled=True, setup_checksum="")
        rows = SimpleNamespace(indices=range(size), row=lambda index: {"n": index}, where=str)
        self.sources = Sources({"env": Source(env, rows, False)}, {})
        self.signal_every = signal_every
        self.problem_ids = {f"env/{epoch}/{index}" for epoch in range(epochs) for index in range(size)}

        self.stack = ExitStack()
        self.ledger = self.stack.enter_context(Ledger.open(":memory:"))
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(InlineExecutor())
        self.stack.callback(self.loop.close)
        self.wait = self.loop.run_until_complete

        self.now = 0
        self.marks = 0
        self.leases = []
        self.results = []
        self.checkpoints = {0: []}
        self.marks_by_step = {}
        self.acknowledged = {}
        self.void_leases = set()
        self.restart()

    @rule()
    def restart(self):
        config = self.config
        step = max(self.checkpoints)
        self.ledger.rewind(step)
        self.weights = list(self.checkpoints[step])
        self.batch = None

        ledger = LedgerThread(self.ledger, InlineExecutor())
        metrics = LearnerMetrics(config.env, PrometheusMetrics(catalogue.LEARNER, Health(60)), Health(60), {}, 0)
        sampler = ProblemSampler(self.ledger, config, self.sources, self.now)
        evaluations = Evaluations(config, {})
        self.scheduler = LeaseScheduler(config.groups_per_step, config.max_lag, 10, step, None)
        self.buffer = RolloutBuffer(config, self.scheduler, sampler, ledger, metrics)
        self.dispatcher = Dispatcher(
            config, self.sources, self.scheduler, sampler, self.buffer, evaluations, ledger, metrics, lambda: self.now
        )
        self.lease_ids = LeaseIds(self.ledger.lease_secret())
        self.socket = RecordingSocket()
        workers = SimpleNamespace(evicted={}, notify=lambda: None)
        validator = GroupValidator(MODEL, ledger)
        self.receiver = ResultReceiver(
            self.socket, workers, self.scheduler, self.dispatcher, None, self.lease_ids, validator, ledger
        )
        self.wait(self.buffer.restore())
        self.wait(self.dispatcher.open_problems(0))
        self.version = self.ledger.add_version(step, "")

    @rule()
    def lease(self):
        self.dispatcher.expire_leases(self.now)
        self.wait(self.dispatcher.open_problems(0))
        for worker, pending in self.dispatcher.grant(CAPACITIES, self.now):
            lease_id = self.lease_ids.sign(worker, pending.problem.id)
            self.leases.append(HeldLease(worker, lease_id, pending.attempt, self.version))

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
            self.half_a_step()
            self.half_a_step()

    @precondition(lambda self: self.results)
    @rule(data=st.data())
    def message_comes_again(self, data):
        self.deliver(*data.draw(st.sampled_from(self.results)))

    @rule(worker=WORKERS)
    def only_one_worker_is_heard_from(self, worker):
        self.now += 6
        held = [self.lease_ids.problem_id(worker, lease.id) for lease in self.leases if lease.worker == worker]
        self.scheduler.renew(worker, filter(None, held), self.now)

    @rule(worker=WORKERS)
    def goodbye(self, worker):
        self.leases = [lease for lease in self.leases if lease.worker != worker]
        self.scheduler.release_all(worker)

    @precondition(lambda self: self.step >= max(self.marks_by_step, default=0))
    @rule(worker=WORKERS)
    def evict(self, worker):
        """A replayed step finds the same workers faulty as it did before, so no eviction is new during a replay."""
        for entry in self.ledger.unbatched():
            if entry.worker == worker:
                del self.acknowledged[entry.problem.id]
        self.goodbye(worker)
        self.buffer.requeue_groups(worker)

    @rule()
    def half_a_step(self):
        """A step comes in two halves, so that anything may happen while it runs."""
        if batch := self.batch:
            marks = [group.episodes[0].reward for group in batch.groups]
            assert self.marks_by_step.setdefault(batch.step, marks) == marks
            fates = ["trained" if has_signal(group) else "no_signal" for group in batch.groups]
            self.weights += [mark for mark, fate in zip(marks, fates, strict=True) if fate == "trained"]
            self.version = self.ledger.add_version(batch.step, "")
            self.batch = None
            self.buffer.step_published()
            self.ledger.finish_step(batch.step, batch.fates_by_problem(fates), {"step": batch.step, "lag": batch.lag})
        elif self.buffer.has_batch:
            self.batch = self.wait(self.buffer.take_batch(STEP_SETTINGS))

    @rule()
    def checkpoint_and_trim(self):
        self.checkpoints[self.step] = list(self.weights)
        self.ledger.trim(0, self.step)

    @rule(data=st.data())
    def roll_back(self, data):
        step = data.draw(st.sampled_from(list(self.checkpoints)))
        self.ledger.roll_back(step)
        self.checkpoints = {each: weights for each, weights in self.checkpoints.items() if each <= step}
        self.marks_by_step = {each: marks for each, marks in self.marks_by_step.items() if each <= step}
        self.void_leases |= {lease.id for lease in self.leases}
        self.void_leases |= {result.lease for _, result in self.results}
        stored = self.stored_marks()
        assert {mark for marks in self.marks_by_step.values() for mark in marks} <= set(stored.values())
        assert stored.items() <= self.acknowledged.items()
        self.acknowledged = stored
        self.restart()

    @property
    def step(self):
        return self.scheduler.published_step

    def send(self, lease, fails=False):
        self.leases.remove(lease)
        self.marks += 1
        other_reward = self.marks + 1 if self.marks % self.signal_every == 0 else self.marks
        group = make_group([self.marks, other_reward], lease.version)
        outcome = Failure(reason="no", retry=True) if fails else group
        result = Result(lease=lease.id, attempt=lease.attempt, outcome=outcome, clock=Clock())
        self.results.append((lease.worker, result))
        self.deliver(lease.worker, result)

    def deliver(self, worker, result):
        problem_id = result.lease.partition("#")[0]
        is_void = result.lease in self.void_leases
        is_wanted = problem_id in self.scheduler.open and not is_void
        self.socket.rejected = 0

        self.receiver.submit_result(worker, result)
        self.wait(self.receiver.drain())

        assert self.socket.sent.pop() == (worker, Ack(lease=result.lease, attempt=result.attempt))
        assert (self.socket.rejected > 0) == is_void
        if is_wanted and self.is_fresh_group(result.outcome):
            assert problem_id not in self.acknowledged
            self.acknowledged[problem_id] = result.outcome.episodes[0].reward

    def is_fresh_group(self, outcome):
        if isinstance(outcome, Failure):
            return False
        (version,) = self.ledger.versions([int(outcome.versions[0])]).values()
        return self.step - version.step <= self.config.max_age

    def stored_marks(self):
        return {entry.problem.id: entry.rewards[0] for entry in self.ledger.entries() if entry.rewards}

    @invariant()
    def nothing_is_lost_or_doubled(self):
        trained = [entry.rewards[0] for entry in self.ledger.entries() if entry.fate == "trained"]
        assert self.stored_marks() == self.acknowledged
        assert sorted(self.weights) == sorted(trained)
        assert [line["step"] for line in self.ledger.step_metrics(0)] == list(range(1, self.step + 1))
        assert self.scheduler.formed_step == self.ledger.last_recorded_step()
        assert self.ledger.can_redo(after=max(self.checkpoints))

    @invariant()
    def lag_is_bounded(self):
        unpublished = [entry for entry in self.ledger.entries() if (entry.step or 0) > self.step]
        if self.scheduler.open:  # or else it is only replaying recorded steps
            assert len(self.scheduler.open) + len(self.scheduler.queued) + len(unpublished) <= self.config.window
        if self.config.max_lag == 0:
            assert {line["lag"] for line in self.ledger.step_metrics(0)} <= {0}

    def teardown(self):
        """From any state the run can be finished."""
        if not hasattr(self, "buffer"):
            return
        with self.stack:
            for _ in range(150):
                if self.buffer.is_drained and not self.batch:
                    break
                self.now += 3
                self.run_smoothly(1)
            self.nothing_is_lost_or_doubled()
            finished = [entry.problem.id for entry in self.ledger.entries() if entry.fate]
            assert Counter(finished) == Counter(self.problem_ids)


TestAnythingHappens = AnythingHappens.TestCase
TestAnythingHappens.settings = settings(max_examples=150, stateful_step_count=40, deadline=None, derandomize=True)
