"""A real learner, and workers whose every message the test writes."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from asyncrl.learner import parity
from asyncrl.protocol import messages as m
from asyncrl.protocol.sockets import connect
from tests.groups import make_group
from tests.runs import until


class Puppet:
    def __init__(self, socket):
        self.send, self._socket, self.inbox = socket.send, socket, []

    async def next(self, kind):
        async with asyncio.timeout(30):
            while not (found := [message for message in self.inbox if isinstance(message, kind)]):
                self.inbox.append(message := await self._socket.receive())
                if isinstance(message, m.Probe) and kind is not m.Probe:
                    await self.send(m.ProbeResult(version=message.version, group=make_group(version=message.version)))
        self.inbox.remove(found[0])
        return found[0]

    async def answer(self, lease, outcome=None):
        outcome = outcome or make_group(version=lease.version)
        await self.send(m.Result(lease=lease.id, attempt=lease.attempt, outcome=outcome, clock=m.Clock()))
        assert (await self.next(m.Ack)).lease == lease.id


@asynccontextmanager
async def puppet(learner):
    with connect(learner.address.result(), learner.key) as socket:
        await anext(socket.handshakes())
        await socket.send(m.Hello())
        await socket.send(m.Heartbeat(capacity=100, holding=[], clock=m.Clock()))
        yield Puppet(socket)
        await socket.send(m.Goodbye(reason="done"))


@pytest.fixture(autouse=True)
def invented_logprobs_pass(monkeypatch):
    monkeypatch.setitem(parity.TOLERANCE, "float32", 1e9)


async def test_group_sent_twice_is_trained_once_and_the_first_wins(project):
    async with project.learner("steps=1") as learner, puppet(learner) as worker:
        first, second = await worker.next(m.Lease), await worker.next(m.Lease)
        await worker.answer(first, make_group([0, 1]))
        await worker.answer(first, make_group([0, 2]))
        await worker.answer(second, make_group([0, 3]))
        await worker.next(m.Dismissed)
    assert [(each["id"], each["rewards"]) for each in project.rollouts()] == [(first.id, [0, 1]), (second.id, [0, 3])]


async def test_acknowledged_group_survives_a_restart(project):
    async with project.learner("steps=1") as learner, puppet(learner) as worker:
        first, second = await worker.next(m.Lease), await worker.next(m.Lease)
        await worker.answer(first, make_group([0, 7]))
    async with project.learner("steps=1") as learner, puppet(learner) as worker:
        await worker.answer(second)  # sampled before the restart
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
    assert [(lease.id, lease.attempt) for lease in (second, third)] == [(first.id, 0), (first.id, 1)]


async def test_group_under_a_version_that_was_never_published_is_not_trained(project):
    async with project.learner("steps=1", "groups_per_step=1") as learner, puppet(learner) as worker:
        lease = await worker.next(m.Lease)
        await worker.answer(lease, make_group(version=99))
        again = await worker.next(m.Lease)
    assert (again.id, again.attempt, project.rollouts()) == (lease.id, 1, [])


@pytest.mark.parametrize("passes_the_probe", [False, True])
async def test_worker_with_wrong_logprobs_is_put_out_with_the_reason(project, caplog, monkeypatch, passes_the_probe):
    async with project.learner() as learner, puppet(learner) as worker:
        leases = [await worker.next(m.Lease) for _ in range(6 * passes_the_probe)]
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
