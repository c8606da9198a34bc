"""Properties of microbatches, and of the split among ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.training.packing import pack_rankings, pack_rows, pack_trees, split_among_ranks

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=10)


def assert_holds_its_sequences(microbatch, sequences):
    tokens = microbatch.tokens_B_T.flatten()
    for index, nodes in microbatch.nodes_by_datum.items():
        assert tokens[nodes].tolist() == sequences[index]


@pytest.mark.parametrize("packer", [pack_trees, pack_rows])
@given(SEQUENCES, st.integers(1, 30))
def test_every_sequence_is_packed_once_and_within_the_budget(packer, sequences, budget):
    packed_indices = []
    for microbatch in packer(sequences, budget):
        packed_indices += microbatch.nodes_by_datum
        assert_holds_its_sequences(microbatch, sequences)
        longest = max(len(sequences[index]) for index in microbatch.nodes_by_datum)
        if longest <= budget:
            assert microbatch.size <= budget
        else:
            assert microbatch.size <= max(longest, min(2 * longest, 8 * budget))
    assert sorted(packed_indices) == list(range(len(sequences)))


@given(SEQUENCES)
def test_a_tree_has_each_prefix_once_and_a_node_sees_exactly_its_own(sequences):
    (tree,) = pack_trees(sequences, 1000)
    prefixes = {tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)}
    assert tree.size == len(prefixes)

    subtree_ends = [tree.size] * tree.size if tree.subtree_ends_T is None else tree.subtree_ends_T
    positions = range(tree.size) if tree.positions_T is None else tree.positions_T
    for path in tree.nodes_by_datum.values():
        for position, node in enumerate(path):
            visible = [other for other in range(tree.size) if other <= node < subtree_ends[other]]
            assert visible == path[: position + 1].tolist()
            assert positions[node] == position


def test_prompt_that_is_longer_than_the_budget_is_computed_once():
    sequences = [[1] * 100 + [token] * 10 for token in range(2, 10)]
    assert [tree.size for tree in pack_trees(sequences, 50)] == [180]


@pytest.mark.parametrize(("packer", "first_size"), [(pack_trees, 13), (pack_rows, 24)])
def test_ranking_stays_in_one_microbatch_and_a_tree_holds_its_prompt_once(packer, first_size):
    ranking_ids = [0, 0, 1, 1, 2, 2, 3, 3]
    sequences = [[ranking] * 10 + [50 + index] * (index + 1) for index, ranking in enumerate(ranking_ids)]
    microbatches = list(pack_rankings(packer, sequences, ranking_ids, 20))
    assert [sorted(microbatch.nodes_by_datum) for microbatch in microbatches] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert microbatches[0].size == first_size
    for microbatch in microbatches:
        assert_holds_its_sequences(microbatch, sequences)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 5))
def test_ranks_get_whole_rankings_and_their_loads_differ_by_at_most_two_rankings(lengths, ranks):
    ranking_ids = [index // 2 for index in range(len(lengths))]
    sequences = [[ranking_ids[index]] + [index] * length for index, length in enumerate(lengths)]
    assigned_indices = []
    rank_of_ranking = {}
    loads = []
    for rank, indices in enumerate(split_among_ranks(sequences, ranking_ids, ranks)):
        assigned_indices += indices
        for index in indices:
            assert rank_of_ranking.setdefault(ranking_ids[index], rank) == rank
        trees = pack_trees([sequences[index] for index in indices], 10**6)
        loads.append(sum(tree.size for tree in trees))
    assert sorted(assigned_indices) == list(range(len(lengths)))
    largest_ranking = 1 + 2 * max(lengths)
    assert max(loads) - min(loads) <= 2 * largest_ranking
