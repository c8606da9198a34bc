"""A replica that fetches from a real publisher, over a link that the test can spoil."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from asyncrl.learner import publisher as publishing
from asyncrl.protocol.messages import Chunk, Published
from asyncrl.rollout import weights as replicating
from asyncrl.rollout.monitor import Observer
from asyncrl.weights.adapter import Adapter
from tests.runs import until


def weights(version):
    return Adapter(random.Random(version).randbytes(1000))


class Pair:
    def __init__(self, spoil):
        self.loaded, self.chunks, self._spoil = {}, [], spoil
        self.publisher, self.replica = publishing.Publisher(), replicating.WeightReceiver(self, self._ask, Observer())

    async def load(self, version, adapter):
        self.loaded[version] = adapter

    async def unload(self, version):
        del self.loaded[version]

    async def _ask(self, fetch):
        self.chunks.append(await self.publisher.answer(fetch))
        for answer in self._spoil(self.chunks):
            self.replica.hear(answer)

    async def publish(self, *versions, pinned=()):
        for version in versions:
            self.publisher.add(version, weights(version), pinned)
        self.replica.hear(Published(version=version, pinned=list(pinned)))
        await until(lambda: version in self.loaded)


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr(publishing, "CHUNK_BYTES", 300)
    monkeypatch.setattr(replicating, "_ASK_AGAIN_SECONDS", 0.01)

    @asynccontextmanager
    async def following(spoil=lambda chunks: chunks[-1:]):
        pair = Pair(spoil)
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(pair.replica.follow())
            yield pair
            task.cancel()

    return following


async def test_follower_gets_deltas_and_one_that_is_far_behind_a_snapshot(pair):
    async with pair() as link:
        for versions, base in (([1], None), ([2], 1), ([3, 4], 2), (range(5, 15), None)):
            await link.publish(*versions)
            assert link.chunks[-1].base == base
            assert link.loaded == {versions[-1]: weights(versions[-1])}


async def test_lost_repeated_and_late_chunks_still_give_the_exact_weights(pair):
    chance = random.Random(0)
    async with pair(lambda chunks: chance.choices(chunks[-6:], k=chance.randrange(4))) as link:
        for version in range(1, 8):
            await link.publish(version)
            assert link.loaded[version] == weights(version)


async def test_damaged_delta_is_replaced_by_a_snapshot(pair):
    def spoil(chunks):
        chunk = chunks[-1]
        return [Chunk(**chunk.model_dump() | {"data": chunk.data[::-1]}) if chunk.base else chunk]

    async with pair(spoil) as link:
        await link.publish(1)
        await link.publish(2)
    assert (link.loaded, link.chunks[-1].base) == ({2: weights(2)}, None)


async def test_version_in_use_outlives_many_updates_and_no_others_pile_up(pair):
    async with pair() as link:
        await link.publish(1)
        async with link.replica.using(1, pinned=True):
            for version in range(2, 30):
                await link.publish(version)
            assert link.loaded.keys() == {1, 29}
        await link.publish(30)
    assert link.loaded.keys() == {30}
    assert len(link.publisher.adapters) == 4


async def test_pinned_version_is_fetched_late_or_said_to_be_gone(pair):
    async with pair() as link:
        await link.publish(*range(1, 10), pinned=[2])
        async with link.replica.using(2, pinned=True):
            assert link.loaded[2] == weights(2)
        with pytest.raises(replicating.VersionGone):
            async with link.replica.using(3, pinned=True):
                pass
