"""A real learner, and workers whose every message the test writes."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from asyncrl.learner import parity
from asyncrl.protocol import messages as m
from asyncrl.protocol.group import Episode, Group
from asyncrl.protocol.worker_socket import connect
from asyncrl.store.ledger import Ledger
from benchmarks.harness.groups import make_group, make_turn
from benchmarks.harness.runs import until


class Puppet:
    def __init__(self, socket):
        self.send = socket.send
        self.inbox = []
        self._socket = socket

    async def join(self):
        await anext(self._socket.handshakes())
        await self.send(m.Hello())
        await self.send(m.Heartbeat(capacity=100, holding=[], clock=m.Clock()))

    async def next(self, kind):
        async with asyncio.timeout(30):
            while not (found := [message for message in self.inbox if isinstance(message, kind)]):
                message = await self._socket.receive()
                self.inbox.append(message)
                if isinstance(message, m.Probe) and kind is not m.Probe:
                    await self.send(m.ProbeResult(version=message.version, group=make_group(version=message.version)))
        self.inbox.remove(found[0])
        return found[0]

    async def answer(self, lease, outcome=None):
        outcome = outcome or make_group(version=lease.version)
        await self.send(m.Result(lease=lease.id, attempt=lease.attempt, outcome=outcome, clock=m.Clock()))
        assert (await self.next(m.Ack)).lease == lease.id


def problem(lease):
    return f"{lease.env}/{lease.epoch}/{lease.index}"


@asynccontextmanager
async def puppet(learner):
    with connect(learner.address.result(), learner.key) as socket:
        worker = Puppet(socket)
        await worker.join()
        yield worker
        await socket.send(m.Goodbye(reason="done"))


@pytest.fixture(autouse=True)
def invented_logprobs_pass(monkeypatch):
    monkeypatch.setitem(parity.TOLERANCE, "float32", 1e9)


async def test_group_sent_twice_is_trained_once_and_the_first_wins(project):
    async with project.learner("steps=1") as learner, puppet(learner) as worker:
        first = await worker.next(m.Lease)
        second = await worker.next(m.Lease)
        await worker.answer(first, make_group([0, 1]))
        await worker.answer(first, make_group([0, 2]))
        await worker.answer(second, make_group([0, 3]))
        await worker.next(m.Dismissed)
    assert [(each["id"], each["rewards"]) for each in project.rollouts()] == [
        (problem(first), [0, 1]),
        (problem(second), [0, 3]),
    ]


async def test_acknowledged_group_survives_a_restart_and_so_does_a_lease(project):
    async with AsyncExitStack() as stack:
        async with project.learner("steps=1") as learner:
            worker = await stack.enter_async_context(puppet(learner))
            first = await worker.next(m.Lease)
            second = await worker.next(m.Lease)
            await worker.answer(first, make_group([0, 7]))
        async with project.learner("steps=1", f"learner.listen={learner.address.result()}"):
            await worker.join()
            await worker.answer(second)
            await worker.next(m.Dismissed)
    assert [each["rewards"] for each in project.rollouts()] == [[0, 7], [0, 1]]


@pytest.mark.parametrize("max_lag", [0, 2])
async def test_leases_stop_at_the_lag_bound_and_then_name_the_new_version(project, max_lag):
    async with project.learner("steps=50", f"max_lag={max_lag}") as learner, puppet(learner) as worker:
        leases = [await worker.next(m.Lease) for _ in range(2 * (max_lag + 1))]
        await worker.answer(leases[0])
        await worker.answer(leases[1])
        following = await worker.next(m.Lease)
    assert ([lease.version for lease in leases], following.version) == ([1] * len(leases), 2)


async def test_stale_group_is_dropped_and_its_problem_leased_again(project):
    settings = "steps=3", "groups_per_step=1", "max_lag=1", "max_age=1"
    async with project.learner(*settings) as learner, puppet(learner) as worker:
        slow = await worker.next(m.Lease)
        for _ in range(2):
            await worker.answer(await worker.next(m.Lease))
        await until(lambda: len(project.metrics()) == 2)
        await worker.answer(slow)
        again = await worker.next(m.Lease)
        await worker.answer(again)
        await worker.next(m.Dismissed)
    assert (again.id, again.attempt, again.version) == (slow.id, 1, 3)
    assert [(line["lag"], line["stale"]) for line in project.metrics()] == [(0, 0), (0, 0), (0, 1)]
    assert project.metrics()[2]["stale_reply_tokens"] == 2.5


async def test_lag_is_counted_in_steps(project):
    async with project.learner("groups_per_step=1") as learner, puppet(learner) as worker:
        for lease in [await worker.next(m.Lease) for _ in range(3)]:
            await worker.answer(lease)
        await worker.next(m.Dismissed)
    assert [line["lag"] for line in project.metrics()] == [0, 1, 2]


async def test_goodbye_costs_no_attempt_and_silence_costs_one(project):
    async with project.learner("steps=1", "groups_per_step=1", "learner.lease_timeout=3") as learner:
        async with puppet(learner) as leaving:
            first = await leaving.next(m.Lease)
        async with puppet(learner) as silent:
            second = await silent.next(m.Lease)
            async with puppet(learner) as heir:
                while not any(isinstance(message, m.Lease) for message in heir.inbox):
                    await heir.send(m.Heartbeat(capacity=1, holding=[], clock=m.Clock()))
                    await heir.next(m.Published)
                third = await heir.next(m.Lease)
    assert [(problem(each), each.attempt) for each in (second, third)] == [(problem(first), 0), (problem(first), 1)]


async def test_group_under_a_version_that_was_never_published_is_not_trained(project):
    async with project.learner("steps=1", "groups_per_step=1") as learner, puppet(learner) as worker:
        lease = await worker.next(m.Lease)
        await worker.answer(lease, make_group(version=99))
        again = await worker.next(m.Lease)
    assert (again.id, again.attempt, project.rollouts()) == (lease.id, 1, [])


@pytest.mark.parametrize("passes_the_probe", [False, True])
async def test_worker_with_wrong_logprobs_is_evicted_with_the_reason(project, caplog, monkeypatch, passes_the_probe):
    async with project.learner() as learner, puppet(learner) as worker:
        leases = [await worker.next(m.Lease) for _ in range(6 if passes_the_probe else 0)]
        monkeypatch.undo()
        for lease in leases[:2]:
            await worker.answer(lease)
        dismissal = await worker.next(m.Dismissed)
    assert not any(isinstance(message, m.Lease) for message in worker.inbox)
    assert dismissal.at_fault
    assert "logprobs differ" in dismissal.reason
    assert dismissal.reason in caplog.text


async def test_refused_workers_queued_group_is_sampled_again(project, monkeypatch):
    async with project.learner("steps=2") as learner:
        async with puppet(learner) as broken:
            leases = [await broken.next(m.Lease) for _ in range(4)]
            for lease in leases[:2]:
                await broken.answer(lease)
            probe = await broken.next(m.Probe)
            await broken.answer(leases[2], make_group([0, 9]))
            monkeypatch.undo()
            await broken.send(m.ProbeResult(version=probe.version, group=make_group(version=probe.version)))
            await broken.next(m.Dismissed)
        learner.add_worker()
        await learner.finished
    assert [len(each["rewards"]) for each in project.rollouts()] == [2, 2, 4, 4]


async def test_unanswered_probe_is_sent_again_and_no_work_before_it(project):
    async with project.learner() as learner, puppet(learner) as worker:
        first = await worker.next(m.Probe)
        await worker.send(m.Heartbeat(capacity=100, holding=[], clock=m.Clock()))
        second = await worker.next(m.Probe)
    assert first.model_dump() == second.model_dump()
    assert first.temperature != 1
    assert not any(isinstance(message, m.Lease) for message in worker.inbox)


async def test_only_the_worker_that_was_given_a_lease_can_fill_it(project):
    async with project.learner("steps=1") as learner, puppet(learner) as holder:
        first = await holder.next(m.Lease)
        second = await holder.next(m.Lease)
        async with puppet(learner) as other:
            await other.answer(first, make_group([0, 5]))
        await holder.answer(first.model_copy(update={"id": problem(first)}), make_group([0, 6]))
        for lease in (first, second):
            await holder.answer(lease)
        await holder.next(m.Dismissed)
    assert [each["rewards"] for each in project.rollouts()] == [[0, 1], [0, 1]]
    assert project.metrics()[0]["rejected"] == 2


@pytest.mark.parametrize("turn", [make_turn(tokens=[5, 10**6]), make_turn(observed=[5] * 300)], ids=["token", "length"])
async def test_group_that_the_model_cannot_have_sampled_is_counted_and_leased_again(project, turn):
    async with project.learner("steps=1", "groups_per_step=1") as learner, puppet(learner) as worker:
        await worker.answer(
            await worker.next(m.Lease), Group(episodes=[Episode(turns=[turn], reward=1.0)], temperature=1.0)
        )
        await worker.answer(await worker.next(m.Lease))
        await worker.next(m.Dismissed)
    assert (project.metrics()[0]["rejected"], project.rollouts()[0]["rewards"]) == (1, [0, 1])


async def test_lease_that_never_arrived_is_sent_again_at_no_cost(project):
    async with project.learner("steps=1") as learner, puppet(learner) as worker:
        held = await worker.next(m.Lease)
        missed = await worker.next(m.Lease)
        while not any(isinstance(message, m.Lease) for message in worker.inbox):
            await worker.send(m.Heartbeat(capacity=100, holding=[held.id], clock=m.Clock()))
            await worker.next(m.Published)
        assert await worker.next(m.Lease) == missed


async def test_learner_that_was_frozen_blames_no_worker(project):
    async with project.learner("steps=1", "learner.lease_timeout=3") as learner, puppet(learner) as worker:
        leases = [await worker.next(m.Lease) for _ in range(2)]
        time.sleep(3.5)  # the freeze itself
        await asyncio.sleep(0.1)
        for lease in leases:
            await worker.answer(lease)
        await worker.next(m.Dismissed)
    assert project.metrics()[0]["lost"] == 0


async def test_update_that_is_not_finite_is_counted_and_its_groups_are_not_called_trained(project):
    def group(logprob):
        turns = [make_turn(logprobs=[logprob] * 2), make_turn(tokens=[3, 4])]
        return Group(episodes=[Episode(turns=[t], reward=-1e37 * g) for g, t in enumerate(turns)], temperature=1.0)

    settings = "steps=2", "groups_per_step=1", "max_lag=0", "loss.name=importance_sampling"
    async with project.learner(*settings) as learner, puppet(learner) as worker:
        await worker.answer(await worker.next(m.Lease), group(-200.0))
        await worker.answer(await worker.next(m.Lease))
        await worker.next(m.Dismissed)
    assert [(line["skipped_updates"], line["failed"], line["trained"]) for line in project.metrics()] == [
        (1, 1, 0),
        (0, 0, 1),
    ]
    assert "not finite" in project.rollouts()[0]["reason"]


async def test_heartbeats_are_answered_while_the_disk_stalls_and_no_group_is_acknowledged(project, monkeypatch):
    add_group = Ledger.add_group
    is_writing = threading.Event()
    disk_is_back = threading.Event()

    def stalling(*arguments):
        is_writing.set()
        disk_is_back.wait(60)
        add_group(*arguments)

    monkeypatch.setattr(Ledger, "add_group", stalling)
    async with project.learner("steps=1") as learner, puppet(learner) as worker:
        lease = await worker.next(m.Lease)
        result = m.Result(lease=lease.id, attempt=0, outcome=make_group(), clock=m.Clock())
        await worker.send(result)
        await until(is_writing.is_set)
        await worker.send(result)  # the second copy must wait too
        worker.inbox.clear()
        for _ in range(5):
            await worker.send(m.Heartbeat(capacity=100, holding=[lease.id], clock=m.Clock()))
            await worker.next(m.Published)
        was_acknowledged = any(isinstance(message, m.Ack) for message in worker.inbox)
        disk_is_back.set()
        await worker.next(m.Ack)
        with Ledger.open(project.run / "ledger.sqlite") as ledger:
            assert [entry.rewards for entry in ledger.entries() if entry.stored] == [[0, 1]]
    assert not was_acknowledged
