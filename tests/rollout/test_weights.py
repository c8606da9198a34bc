"""A `WeightReceiver` fetches from a real `WeightServer`, over a link that the test can disturb."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from asyncrl.learner import weight_server
from asyncrl.learner.versions import PolicyVersion, VersionStore
from asyncrl.monitoring.metrics_sink import NullSink
from asyncrl.protocol.messages import Chunk, Published
from asyncrl.rollout import weights
from asyncrl.weights.adapter import Adapter
from benchmarks.harness.runs import until


def adapter_of(version):
    return Adapter(random.Random(version).randbytes(1000))


class Transfer:
    """A weight server and a receiver, for which it is also the engine. `deliver` picks the chunks that arrive."""

    def __init__(self, deliver):
        self.loaded = {}
        self.chunks = []
        self.versions = VersionStore()
        self.server = weight_server.WeightServer(self.versions, NullSink())
        self.receiver = weights.WeightReceiver(self, self._answer, NullSink())
        self._deliver = deliver

    async def load(self, version, adapter):
        self.loaded[version] = adapter

    async def unload(self, version):
        del self.loaded[version]

    async def _answer(self, fetch):
        self.chunks.append(await self.server.answer(fetch))
        for answer in self._deliver(self.chunks):
            self.receiver.handle(answer)

    async def publish(self, *versions, pinned=()):
        self.versions.pinned = set(pinned)
        for version in versions:
            self.versions.add(PolicyVersion.exact(version, version, adapter_of(version)))
        self.receiver.handle(Published(version=versions[-1], pinned=list(pinned)))
        await until(lambda: versions[-1] in self.loaded)


@pytest.fixture(autouse=True)
def _small_chunks_and_quick_retries(monkeypatch):
    monkeypatch.setattr(weight_server, "CHUNK_BYTES", 300)
    monkeypatch.setattr(weights, "_REFETCH_SECONDS", 0.01)


@asynccontextmanager
async def following(deliver=lambda chunks: chunks[-1:]):
    transfer = Transfer(deliver)
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(transfer.receiver.follow())
        yield transfer
        task.cancel()


async def test_receiver_gets_deltas_and_a_snapshot_when_it_is_far_behind():
    async with following() as transfer:
        for versions, base in (([1], None), ([2], 1), ([3, 4], 2), (range(5, 15), None)):
            await transfer.publish(*versions)
            assert transfer.chunks[-1].base == base
            assert transfer.loaded == {versions[-1]: adapter_of(versions[-1])}


async def test_lost_repeated_and_late_chunks_still_give_the_exact_weights():
    rng = random.Random(0)
    async with following(lambda chunks: rng.choices(chunks[-6:], k=rng.randrange(4))) as transfer:
        for version in range(1, 8):
            await transfer.publish(version)
            assert transfer.loaded[version] == adapter_of(version)


async def test_damaged_delta_is_replaced_by_a_snapshot():
    def damage_deltas(chunks):
        chunk = chunks[-1]
        if chunk.base:
            chunk = Chunk(**chunk.model_dump() | {"data": chunk.data[::-1]})
        return [chunk]

    async with following(damage_deltas) as transfer:
        await transfer.publish(1)
        await transfer.publish(2)
    assert transfer.loaded == {2: adapter_of(2)}
    assert transfer.chunks[-1].base is None


async def test_version_in_use_outlives_many_updates_and_no_others_pile_up():
    async with following() as transfer:
        await transfer.publish(1)
        async with transfer.receiver.using(1, pinned=True):
            for version in range(2, 30):
                await transfer.publish(version)
            assert transfer.loaded.keys() == {1, 29}
        await transfer.publish(30)
    assert transfer.loaded.keys() == {30}
    assert len(transfer.versions) == 4


async def test_pinned_version_is_fetched_late_or_said_to_be_gone():
    async with following() as transfer:
        await transfer.publish(*range(1, 10), pinned=[2])
        async with transfer.receiver.using(2, pinned=True):
            assert transfer.loaded[2] == adapter_of(2)
        with pytest.raises(weights.VersionGone):
            async with transfer.receiver.using(3, pinned=True):
                pass
