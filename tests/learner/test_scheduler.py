from asyncrl.learner.scheduler import LeaseScheduler, PendingProblem
from asyncrl.types import Problem


def test_no_more_is_leased_than_the_last_steps_need():
    assert LeaseScheduler(4, 2, 10, steps_left=2).room == 8


def test_evaluation_takes_no_room_and_goes_first():
    admission = LeaseScheduler(1, 0, 10, None)
    admission.add(held_out := PendingProblem(Problem("env", 0, 0, "{}", pinned=1)))
    assert admission.room == 1
    admission.add(PendingProblem(Problem("env", 0, 0, "{}")))
    assert admission.grant({"worker": 1}, 0) == [("worker", held_out)]


def test_lease_from_before_a_restart_can_be_claimed_and_costs_nothing_if_it_is_not():
    admission = LeaseScheduler(2, 0, 10, None)
    claimed, unclaimed = (PendingProblem(Problem("env", 0, index, "{}"), deadline=5) for index in (0, 1))
    admission.add(claimed)
    admission.add(unclaimed)
    assert admission.grant({"new": 9}, 0) == []
    admission.renew("old", [claimed.problem.id], 1)
    assert admission.expire(6) == []
    assert admission.grant({"new": 9}, 6) == [("new", unclaimed)]
