"""Messages cross the wire unchanged, and a frame that is malformed or too large is rejected."""

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.protocol import codec, messages
from asyncrl.protocol.group import Episode, Group
from benchmarks.harness.groups import make_group, make_turn


def frame_with(**changes):
    fields = make_group().model_dump()
    fields["episodes"][0]["turns"][0].update(changes)
    return msgpack.packb([1, "Group", fields])


def test_tokens_and_logprobs_cross_the_wire_bit_for_bit():
    logprobs = np.float32([-1e-38, -0.1234567, -103.25001])
    turn = make_turn(tokens=[0, 70000, 2**31 - 1], logprobs=logprobs)
    group = Group(episodes=[Episode(turns=[turn], reward=0.1)], temperature=0.6)
    frame = codec.encode(group)
    arrived = codec.decode(frame, [Group])
    assert logprobs.tobytes() in frame
    assert arrived.turns[0].logprobs.tobytes() == logprobs.tobytes()
    assert arrived.turns[0].tokens.tolist() == [0, 70000, 2**31 - 1]
    assert arrived.episodes[0].reward == 0.1
    assert arrived.temperature == 0.6


@pytest.mark.parametrize(
    "changes",
    [
        {"logprobs": np.float32([-1]).tobytes()},
        {"logprobs": np.float32([-1, np.nan]).tobytes()},
        {"logprobs": np.float32([-1, 0.5]).tobytes()},
        {"tokens": np.int32([3, -1]).tobytes()},
        {"tokens": b"odd"},
        {"tokens": [1, 2]},
        {"observed": b""},
        {"kept": 1},
        {"truncated": "no"},
    ],
)
def test_malformed_group_is_rejected(changes):
    with pytest.raises(codec.BadMessage):
        codec.decode(frame_with(**changes), [Group])


def test_field_from_a_later_release_is_ignored():
    assert codec.decode(frame_with(novel=1), [Group]).turns[0].tokens.tolist() == [10, 11]


def test_other_protocol_is_refused():
    with pytest.raises(codec.OtherProtocol, match="same asyncrl"):
        codec.decode(msgpack.packb([2, "Hello", {}]), messages.FROM_WORKER)


def test_message_that_only_the_other_side_takes_is_refused():
    with pytest.raises(codec.BadMessage):
        codec.decode(codec.encode(messages.Rejoin()), messages.FROM_WORKER)


def test_oversized_message_is_refused_by_its_sender():
    with pytest.raises(codec.BadMessage, match="may take"):
        codec.encode(messages.Goodbye(reason="x" * codec.MAX_MESSAGE_BYTES))


@given(st.integers(0, 300), st.binary(min_size=1, max_size=8))
def test_damaged_frame_is_a_group_or_a_bad_message_and_never_a_crash(at, noise):
    frame = frame_with()
    damaged = frame[:at] + noise + frame[at + len(noise) :]
    try:
        assert isinstance(codec.decode(damaged, [Group]), Group)
    except codec.BadMessage as error:
        assert str(error)


@pytest.mark.parametrize(
    "field", [[0] * 5000, [[{}] * 4000] * 200, msgpack.ExtType(1, b"x")], ids=["long", "many", "ext"]
)
def test_small_frame_that_would_take_much_memory_is_rejected(field):
    with pytest.raises(codec.BadMessage):
        codec.decode(msgpack.packb([1, "Hello", {"unknown": field}]), messages.FROM_WORKER)


def test_sender_refuses_too_many_items_as_the_receiver_would():
    with pytest.raises(codec.BadMessage, match="limits"):
        codec.encode(messages.Heartbeat(capacity=0, holding=["id"] * 5000, clock=messages.Clock()))


def test_group_that_unfolds_to_too_many_tokens_is_rejected():
    fields = make_group().model_dump()
    long = make_turn(observed=[5] * 100_000).model_dump()
    fork = make_turn(kept=99_000).model_dump()
    fields["episodes"][0]["turns"] = [long, *[fork] * 400]
    with pytest.raises(codec.BadMessage, match="tokens in all"):
        codec.decode(msgpack.packb([1, "Group", fields]), [Group])


@st.composite
def episodes(draw):
    tokens = draw(st.lists(st.integers(0, 2**31 - 1), min_size=1))
    reward = draw(st.floats(-1e37, 1e37))
    role = draw(st.text(max_size=9))
    return Episode(turns=[make_turn(tokens=tokens)], reward=reward, role=role)


GROUPS = st.builds(Group, episodes=st.lists(episodes(), min_size=1), temperature=st.just(1.0))


@given(GROUPS)
def test_any_group_comes_back_equal(group):
    assert codec.decode(codec.encode(group), [Group]).model_dump() == group.model_dump()


@given(GROUPS, st.data())
def test_frame_that_is_cut_short_is_rejected(group, data):
    frame = codec.encode(group)
    length = data.draw(st.integers(0, len(frame) - 1))
    with pytest.raises(codec.BadMessage):
        codec.decode(frame[:length], [Group])
