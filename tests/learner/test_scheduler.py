from asyncrl.learner.scheduler import LeaseScheduler, PendingProblem
from asyncrl.types import Problem


def scheduler_for(groups_per_step, max_lag=0, step=0, last_step=None):
    return LeaseScheduler(groups_per_step, max_lag, lease_timeout=10, step=step, last_step=last_step)


def pending(index=0, eval_version=None, is_loaded=True, deadline=None):
    return PendingProblem(Problem("env", 0, index, "{}", eval_version), is_loaded=is_loaded, deadline=deadline)


def test_no_more_is_leased_than_the_last_steps_need():
    assert scheduler_for(4, max_lag=2, step=5, last_step=7).free_slots == 8


def test_evaluation_takes_no_slot_and_goes_first():
    scheduler = scheduler_for(1)
    held_out = pending(eval_version=1)
    scheduler.add(pending())
    scheduler.add(held_out)
    assert scheduler.in_flight["unleased"] == 1
    assert scheduler.grant({"worker": 1}, 0) == [("worker", held_out)]


def test_problem_whose_row_is_being_read_holds_its_slot_and_is_not_leased():
    scheduler = scheduler_for(1)
    scheduler.add(pending(is_loaded=False))
    assert scheduler.free_slots == 0
    assert not scheduler.is_drained(has_more_data=False)
    assert scheduler.grant({"worker": 1}, 0) == []


def test_lease_from_before_a_restart_can_be_claimed_and_costs_nothing_if_it_is_not():
    scheduler = scheduler_for(2)
    claimed = pending(0, deadline=5)
    unclaimed = pending(1, deadline=5)
    scheduler.add(claimed)
    scheduler.add(unclaimed)
    assert scheduler.grant({"new": 9}, 0) == []

    scheduler.renew("old", [claimed.problem.id], 1)

    assert scheduler.expire(6) == []
    assert scheduler.grant({"new": 9}, 6) == [("new", unclaimed)]
