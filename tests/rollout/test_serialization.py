"""The worker builds a group without validation, and still never sends one that the learner cannot decode."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.protocol import codec
from asyncrl.protocol.group import MAX_NAME_LENGTH, Group
from asyncrl.rollout.serialization import to_group
from asyncrl.runtime.errors import UserError
from asyncrl.types import Completion, ModelInput, Trajectory, TrajectoryGroup, Transition

LONG_NAME = "n" * (MAX_NAME_LENGTH + 1)


def serialize(reward=1, logprob=-1.0, metric=("m", 1), log="log", role="", tag="tag", prompts=([5, 6],)):
    completion = Completion([7, 8], [-1.0, logprob], [1, 1], "stop")
    transitions = [Transition(ModelInput.from_ints(prompt), completion, 0, True, logs={log: 1}) for prompt in prompts]
    played = TrajectoryGroup([Trajectory(transitions, ModelInput())], [reward], [dict([metric])])
    return to_group(played, [role], [tag], temperature=1, decode=str)


def test_group_is_encoded_exactly_as_its_validated_copy():
    frame = codec.encode(serialize(prompts=[[5, 6], [5, 6, 7, 8, 9], [5, 4]]))
    assert codec.encode(codec.decode(frame, [Group])) == frame


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"reward": math.nan}, "reward"),
        ({"reward": -1e38}, "reward"),
        ({"metric": ("speed", math.inf)}, "speed"),
        ({"logprob": math.nan}, "logprob"),
        ({"logprob": -math.inf}, "logprob"),
        ({"logprob": 0.5}, "logprob"),
        ({"metric": (LONG_NAME, 1)}, "nnn"),
        ({"log": LONG_NAME}, "nnn"),
        ({"role": LONG_NAME}, "nnn"),
        ({"tag": LONG_NAME}, "nnn"),
        ({"prompts": []}, "no turn"),
    ],
)
def test_group_that_the_learner_would_reject_fails_with_its_reason(changes, named):
    with pytest.raises(UserError, match=named):
        serialize(**changes)


def test_group_that_unfolds_to_too_many_tokens_fails_with_its_reason(monkeypatch):
    monkeypatch.setattr("asyncrl.rollout.serialization.MAX_UNFOLDED_TOKENS", 7)
    serialize(prompts=[[5, 6], [5, 6, 7, 8, 9]])  # The second turn extends the first, into one sequence of 7.
    with pytest.raises(UserError, match="group_size"):
        serialize(prompts=[[5, 6], [5, 4]])


@pytest.mark.filterwarnings("ignore:overflow encountered")
@given(
    number=st.floats() | st.integers(-9, 9) | st.booleans(),
    logprob=st.floats(-9, 0.002) | st.floats(),
    name=st.text() | st.text(min_size=MAX_NAME_LENGTH - 1),
)
def test_any_group_that_the_worker_builds_is_decoded(number, logprob, name):
    for changes in ({"reward": number}, {"metric": (name, number)}, {"logprob": logprob}, {"role": name}):
        try:
            group = serialize(**changes)
        except UserError:
            continue
        arrived = codec.decode(codec.encode(group), [Group])
        assert arrived.model_dump() == group.model_dump()
