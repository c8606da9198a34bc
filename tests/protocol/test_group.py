"""A stored group is rebuilt without validation, and is the same group."""

import msgpack
import numpy as np

from asyncrl.protocol.group import Episode, Group, Picture
from benchmarks.harness.groups import make_group, make_turn


def stored_fields(group, **options):
    return msgpack.unpackb(msgpack.packb(group.model_dump(**options)))


def test_stored_group_comes_back_with_every_field():
    first = make_turn(observed=[5, -1, -1], logprobs=[-0.1234567, -103.25])
    second = make_turn(kept=5, version=2).model_copy(update={"masked": True})
    episode = Episode(turns=[first, second], reward=0.1, role="x", metrics={"m": 2.0}, logs={"l": "text"})
    picture = Picture(digest="0" * 64, tokens=2, data=None)
    group = Group(episodes=[episode], temperature=0.6, tags=["tag"], images=[picture])
    rebuilt = Group.from_stored(stored_fields(group))
    assert rebuilt.model_dump() == group.model_dump()
    assert rebuilt.images == [picture]
    assert rebuilt.versions.tolist() == [1, 1, 2, 2]
    assert rebuilt.turns[0].observed.tolist() == [5, -1, -1]
    assert rebuilt.turns[0].logprobs.tolist() == np.float32([-0.1234567, -103.25]).tolist()


def test_field_that_a_stored_group_lacks_gets_its_default():
    group = make_group()
    fields = stored_fields(group, exclude_unset=True)
    assert "images" not in fields
    assert Group.from_stored(fields).model_dump() == group.model_dump()


def test_stored_field_from_a_later_release_is_ignored():
    group = make_group()
    assert Group.from_stored(stored_fields(group) | {"novel": 1}).model_dump() == group.model_dump()
