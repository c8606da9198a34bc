import numpy as np

from asyncrl.algorithms.sequences import MIXED, build_sequences
from asyncrl.protocol.group import Episode, Group
from benchmarks.harness.groups import make_turn


def trace_turns(*turns):
    return build_sequences(Group(episodes=[Episode(turns=list(turns), reward=0.0)], temperature=0.7), [2.0])


def test_turns_that_extend_each_other_are_one_sequence_scored_only_where_sampled():
    (trace,) = trace_turns(make_turn([5, 6], [7, 8], logprobs=[-1, -2]), make_turn([3, 4], [9], kept=4, logprobs=[-3]))
    assert (trace.datum.model_input.to_ints(), trace.datum.temperature) == ([5, 6, 7, 8, 3, 4], 0.7)
    assert {name: array.tolist() for name, array in trace.datum.loss_fn_inputs.items()} == {
        "target_tokens": [6, 7, 8, 3, 4, 9],
        "mask": [0, 1, 1, 0, 0, 1],
        "logprobs": [0, -1, -2, 0, 0, -3],
        "advantages": [0, 2, 2, 0, 0, 2],
    }


def test_rewritten_history_forks_and_each_token_is_scored_once_in_its_own_context():
    first, second = trace_turns(make_turn([5, 6], [7, 8]), make_turn([4], [9], kept=3))
    assert (first.datum.model_input.to_ints(), first.datum.loss_fn_inputs["mask"].tolist()) == ([5, 6, 7], [0, 1, 1])
    assert second.datum.model_input.to_ints() == [5, 6, 7, 4]
    assert second.datum.loss_fn_inputs["mask"].tolist() == [0, 0, 0, 1]


def test_tokens_after_a_change_of_weights_cannot_tell_the_gap():
    (trace,) = trace_turns(make_turn([5], [7, 8, 9], version=[3, 3, 4]))
    assert trace.context_versions.tolist() == [3, 3, MIXED]


def test_each_sampled_token_can_have_an_advantage_of_its_own():
    turns = [make_turn([5], [7, 8]), make_turn([3], [9], kept=3)]
    group = Group(episodes=[Episode(turns=turns, reward=0.0)], temperature=1.0)
    (sequence,) = build_sequences(group, [np.float32([1, 2, 3])])
    assert sequence.datum.loss_fn_inputs["advantages"].tolist() == [1, 2, 0, 3]
