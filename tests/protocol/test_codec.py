import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.protocol import codec, messages
from asyncrl.protocol.group import Episode, Group
from tests.groups import make_group, make_turn


def frame_with(**changes):
    fields = make_group().model_dump()
    fields["episodes"][0]["turns"][0].update(changes)
    return msgpack.packb([1, "Group", fields])


def test_tokens_and_logprobs_cross_the_wire_bit_for_bit():
    logprobs = np.float32([-1e-38, -0.1234567, -103.25001])
    group = Group(
        episodes=[Episode(turns=[make_turn(tokens=[0, 70000, 2**31 - 1], logprobs=logprobs)], reward=0.1)],
        temperature=0.6,
    )
    frame = codec.encode(group)
    arrived = codec.decode(frame, [Group])
    assert logprobs.tobytes() in frame
    assert arrived.turns[0].logprobs.tobytes() == logprobs.tobytes()
    assert arrived.turns[0].tokens.tolist() == [0, 70000, 2**31 - 1]
    assert (arrived.episodes[0].reward, arrived.temperature) == (0.1, 0.6)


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


def test_other_protocol_and_other_sides_messages_are_refused():
    with pytest.raises(codec.OtherProtocol, match="same asyncrl"):
        codec.decode(msgpack.packb([2, "Hello", {}]), messages.FROM_WORKER)
    with pytest.raises(codec.BadMessage):
        codec.decode(codec.encode(messages.Rejoin()), messages.FROM_WORKER)


def test_oversized_message_is_refused_by_its_sender():
    with pytest.raises(codec.BadMessage, match="may take"):
        codec.encode(messages.Goodbye(reason="x" * codec.MAX_MESSAGE_BYTES))


@given(st.integers(0, 300), st.binary(min_size=1, max_size=8))
def test_damaged_frame_is_a_group_or_a_bad_message_and_never_a_crash(at, noise):
    frame = frame_with()
    try:
        assert isinstance(codec.decode(frame[:at] + noise + frame[at + len(noise) :], [Group]), Group)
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
    long, fork = make_turn(observed=[5] * 100_000).model_dump(), make_turn(kept=99_000).model_dump()
    fields["episodes"][0]["turns"] = [long, *[fork] * 400]
    with pytest.raises(codec.BadMessage, match="tokens in all"):
        codec.decode(msgpack.packb([1, "Group", fields]), [Group])


@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 2**31 - 1), min_size=1), st.floats(-1e37, 1e37), st.text(max_size=9)),
        min_size=1,
    ),
    st.data(),
)
def test_any_group_comes_back_equal_and_no_part_of_one_is_taken(episodes, data):
    group = Group(
        episodes=[Episode(turns=[make_turn(tokens=t)], reward=r, role=role) for t, r, role in episodes], temperature=1.0
    )
    frame = codec.encode(group)
    assert codec.decode(frame, [Group]).model_dump() == group.model_dump()
    with pytest.raises(codec.BadMessage):
        codec.decode(frame[: data.draw(st.integers(0, len(frame) - 1))], [Group])
