"""A result is sent until it is acknowledged."""

import asyncio

import pytest

from asyncrl.protocol import codec
from asyncrl.protocol.group import Group
from asyncrl.protocol.messages import FROM_WORKER, Ack, Clock, Lease
from asyncrl.rollout import delivery
from asyncrl.rollout.leases import HeldLeases
from benchmarks.harness.groups import make_group

LEASE = Lease(id="a", attempt=1, env="letters", epoch=0, index=0, row="{}", version=1, pinned=False)


class Learner:
    """Stands in for the link. It decodes each result, and answers with the next of its `acks`."""

    def __init__(self, acks):
        self.leases = HeldLeases()
        self.outcomes = []
        self._acks = iter(acks)

    async def send(self, message):
        result = codec.decode(codec.encode(message), FROM_WORKER)
        self.outcomes.append(result.outcome)
        self.leases.acknowledge(next(self._acks))

    async def receive_from_worker(self, group):
        sender = delivery.ResultSender(self, self.leases, Clock)
        async with asyncio.timeout(60):
            await sender.deliver(self.leases.add(LEASE), group)


@pytest.fixture(autouse=True)
def _quick_resends(monkeypatch):
    monkeypatch.setattr(delivery, "_RESEND_SECONDS", (0.01,))


async def test_result_is_resent_until_its_own_lease_and_attempt_are_acknowledged():
    learner = Learner([Ack(lease="b", attempt=1), Ack(lease="a", attempt=0), Ack(lease="a", attempt=1)])
    await learner.receive_from_worker(make_group())
    assert [type(outcome) for outcome in learner.outcomes] == [Group] * 3


@pytest.mark.parametrize(("limit", "value"), [("MAX_MESSAGE_BYTES", 1000), ("MAX_LENGTH", 10), ("MAX_ITEMS", 100)])
async def test_group_beyond_a_wire_limit_fails_its_problem_and_says_why(monkeypatch, limit, value):
    monkeypatch.setattr(codec, limit, value)
    learner = Learner([Ack(lease="a", attempt=1)])
    await learner.receive_from_worker(make_group(rewards=range(11)))
    (failure,) = learner.outcomes
    assert "group_size" in failure.reason
    assert not failure.retry
