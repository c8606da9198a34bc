from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from asyncrl.learner.admission import Admission, Ticket
from asyncrl.types import Problem

CAPACITIES = {"big": 5, "small": 1}
WORKERS = st.sampled_from(list(CAPACITIES))


class AnythingHappens(RuleBasedStateMachine):
    """Lag stays bounded, and the run can always be finished with one fate for each problem."""

    @initialize(per_step=st.integers(1, 3), max_lag=st.integers(0, 2), problems=st.integers(1, 20))
    def begin(self, per_step, max_lag, problems):
        self.admission = Admission(per_step, max_lag, 10, None)
        self.per_step, self.bound, self.size = per_step, (max_lag + 1) * per_step, problems
        self.undrawn = [Problem("env", 0, index, "{}") for index in range(problems)]
        self.now, self.stepping, self.fates, self.batches = 0, [], Counter(), []

    @property
    def leased(self):
        return [ticket for ticket in self.admission.open.values() if ticket.worker]

    @rule()
    def lease(self):
        while self.admission.room and self.undrawn:
            self.admission.add(Ticket(self.undrawn.pop()))
        self.admission.grant(CAPACITIES, self.now)

    @precondition(lambda self: self.leased)
    @rule(data=st.data(), setback=st.sampled_from([None, "error", "stale"]))
    def answer(self, data, setback):
        ticket = data.draw(st.sampled_from(self.leased))
        self.set_back(ticket, setback) if setback else self.admission.close(ticket, queue=True)

    @rule(worker=WORKERS)
    def only_one_worker_is_heard_from(self, worker):
        self.now += 6
        self.admission.renew(worker, list(self.admission.open), self.now)
        held = [ticket for ticket in self.leased if ticket.worker == worker]
        for ticket in self.admission.expire(self.now):
            assert ticket not in held
            self.set_back(ticket, "lost")

    @rule(worker=WORKERS)
    def goodbye(self, worker):
        self.admission.hand_back(worker)
        assert worker not in [ticket.worker for ticket in self.leased]

    @rule()
    def step(self):
        if self.stepping:
            self.admission.step_published()
            self.fates.update(self.stepping)
            self.stepping = []
        elif self.admission.has_batch(bool(self.undrawn)):
            self.stepping = self.admission.take_batch()
            self.batches.append(len(self.stepping))

    def set_back(self, ticket, setback):
        if not self.admission.set_back(ticket, setback):
            self.admission.close(ticket)
            self.fates[ticket.problem.id] += 1

    @invariant()
    def bounds_hold(self):
        assert self.size - len(self.undrawn) - len(self.fates) <= self.bound
        assert all(held <= CAPACITIES[name] for name, held in Counter(t.worker for t in self.leased).items())

    def teardown(self):
        if not hasattr(self, "admission"):
            return
        for _ in range(100):
            self.lease()
            for ticket in self.leased:
                self.admission.close(ticket, queue=True)
            self.step()
        assert self.admission.is_drained(bool(self.undrawn))
        assert list(self.fates.values()) == [1] * self.size
        assert set(self.batches[:-1]) <= {self.per_step}


TestAnythingHappens = AnythingHappens.TestCase


def test_no_more_is_leased_than_the_last_steps_need():
    assert Admission(4, 2, 10, steps_left=2).room == 8


def test_evaluation_takes_no_room_and_goes_first():
    admission = Admission(1, 0, 10, None)
    admission.add(held_out := Ticket(Problem("env", 0, 0, "{}", pinned=1)))
    assert admission.room == 1
    admission.add(Ticket(Problem("env", 0, 0, "{}")))
    assert admission.grant({"worker": 1}, 0) == [("worker", held_out)]


def test_lease_from_before_a_restart_can_be_claimed_and_costs_nothing_if_it_is_not():
    admission = Admission(2, 0, 10, None)
    claimed, unclaimed = (Ticket(Problem("env", 0, index, "{}"), deadline=5) for index in (0, 1))
    admission.add(claimed)
    admission.add(unclaimed)
    assert admission.grant({"new": 9}, 0) == []
    admission.renew("old", [claimed.problem.id], 1)
    assert admission.expire(6) == []
    assert admission.grant({"new": 9}, 6) == [("new", unclaimed)]
