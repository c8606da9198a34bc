"""A group's routes cross the wire whole, though each is sent only once."""

import numpy as np
import pytest
from pydantic import ValidationError

from asyncrl.algorithms.sequences import MIXED, build_sequences
from asyncrl.protocol import codec
from asyncrl.protocol.group import Group, Turn
from asyncrl.protocol.routes import PackedRoutes
from asyncrl.rollout import routes as routes_module
from asyncrl.rollout.routes import RouteTrimmer
from asyncrl.rollout.serialization import to_group
from asyncrl.types import Completion, ModelInput, Trajectory, TrajectoryGroup, Transition
from benchmarks.harness.groups import make_turn


def routes_of(tokens, shift=0):
    """Returns routes of 3 layers and 2 experts a token, which depend on the token and its position."""
    base = np.array(tokens) + np.arange(len(tokens)) + shift
    return (base[:, None, None] + np.arange(6).reshape(3, 2)).astype(np.int16)


def received(*episodes):
    """Sends episodes whose turns are each (prompt, reply, version), and returns the group as the learner decodes it.

    A later version routes the same tokens differently.
    """
    trimmer = RouteTrimmer()
    trajectories = []
    for number, turns in enumerate(episodes):
        transitions = []
        for prompt, reply, version in turns:
            routes = routes_of(prompt + reply[:-1], shift=version - 1)
            completion = Completion(reply, [-1.0] * len(reply), [version] * len(reply), "stop", routes=routes)
            observation = ModelInput.from_ints(prompt)
            transitions.append(Transition(observation, trimmer.trim(number, observation, completion), 0.0, False))
        trajectories.append(Trajectory(transitions, ModelInput()))
    played = TrajectoryGroup(trajectories, [0.0] * len(episodes), [{} for _ in episodes])
    group = to_group(played, [""] * len(episodes), [], 1.0, str)
    return codec.decode(codec.encode(group), [Group])


def sequences_of(group):
    return build_sequences(group, [1.0] * len(group.episodes))


@pytest.mark.parametrize("first_token", [5, 500], ids=["one byte", "two bytes"])
def test_shared_prompt_and_history_are_sent_once_and_arrive_whole(first_token):
    prompt = [first_token, 6, 7]
    chat = [(prompt, [8, 9], 1), ([*prompt, 8, 9, 10], [11], 1), ([*prompt, 20], [21, 22], 1)]  # The last rewrites it.
    group = received(chat, [(prompt, [12], 1)])
    assert [turn.routes.tokens for turn in group.turns] == [4, 2, 2, 0]
    for stored in (group, Group.from_stored(group.model_dump())):
        for sequence in sequences_of(stored):
            assert np.array_equal(sequence.datum.routes, routes_of(sequence.datum.model_input.to_ints()))


def test_episode_whose_prompt_took_other_experts_keeps_its_own():
    first, second = sequences_of(received([([5, 6], [7, 8], 1)], [([5, 6], [7, 8], 2)]))
    assert np.array_equal(first.datum.routes, routes_of([5, 6, 7]))
    assert np.array_equal(second.datum.routes, routes_of([5, 6, 7], shift=1))


def test_earlier_turn_keeps_its_experts_and_the_later_one_is_not_held_to_parity():
    (sequence,) = sequences_of(received([([5], [6, 7], 1), ([5, 6, 7, 8], [9], 2)]))
    assert np.array_equal(sequence.datum.routes[:2], routes_of([5, 6]))
    assert np.array_equal(sequence.datum.routes[2:], routes_of([5, 6, 7, 8], shift=1)[2:])
    assert sequence.context_versions.tolist() == [1, 1, MIXED, MIXED]


def test_group_whose_routes_would_not_fit_in_a_message_is_sent_with_some(monkeypatch, caplog):
    monkeypatch.setattr(routes_module, "_MAX_GROUP_BYTES", 25)
    first, second = sequences_of(received([([5, 6], [7, 8], 1)], [([5, 6], [9, 10, 11], 1)]))
    assert np.array_equal(first.datum.routes, routes_of([5, 6, 7]))
    assert np.array_equal(second.datum.routes[:2], routes_of([5, 6]))
    assert (second.datum.routes[2:] == -1).all()
    assert "group_size" in caplog.text


@pytest.mark.parametrize(("tokens", "size"), [(2, 11), (5, 30)], ids=["wrong size", "more than were computed"])
def test_malformed_routes_are_refused(tokens, size):
    routes = {"tokens": tokens, "layers": 3, "top_k": 2, "data": bytes(size)}
    with pytest.raises(ValidationError, match="routes"):
        Turn.model_validate(make_turn().model_dump() | {"routes": routes})


def test_experts_below_256_take_one_byte_each():
    assert len(PackedRoutes.pack(np.full((2, 3, 2), 255, np.int16)).data) == 12
