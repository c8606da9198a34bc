import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.training.packing import pack_rows, pack_trees, share_out

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=10)


@pytest.mark.parametrize("pack", [pack_trees, pack_rows])
@given(SEQUENCES, st.integers(1, 30))
def test_every_sequence_is_packed_once_and_within_the_budget(pack, sequences, budget):
    packs = list(pack(sequences, budget))
    assert sorted(index for each in packs for index in each.places) == list(range(len(sequences)))
    for each in packs:
        longest = max(len(sequences[index]) for index in each.places)
        assert each.tokens_B_T.size <= (budget if longest <= budget else max(longest, min(2 * longest, 8 * budget)))
        for index, places in each.places.items():
            assert each.tokens_B_T.flatten()[places].tolist() == sequences[index]


@given(SEQUENCES)
def test_a_tree_has_each_prefix_once_and_a_node_sees_exactly_its_own(sequences):
    (tree,) = pack_trees(sequences, 1000)
    size = tree.tokens_B_T.size
    assert size == len({tuple(each[:end]) for each in sequences for end in range(1, len(each) + 1)})
    ends = [size] * size if tree.subtree_ends_T is None else tree.subtree_ends_T
    for places in tree.places.values():
        for position, node in enumerate(places):
            assert [j for j in range(size) if j <= node < ends[j]] == places[: position + 1].tolist()
            assert position == (node if tree.positions_T is None else tree.positions_T[node])


def test_prompt_that_is_longer_than_the_budget_is_computed_once():
    assert [pack.tokens_B_T.size for pack in pack_trees([[1] * 100 + [n] * 10 for n in range(2, 10)], 50)] == [180]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 5))
def test_shares_hold_whole_bundles_and_differ_by_no_more_than_two_of_them(lengths, count):
    sequences = [[n // 2] + [n] * length for n, length in enumerate(lengths)]
    shares = share_out(sequences, [n // 2 for n in range(len(lengths))], count)
    assert sorted(index for share in shares for index in share) == list(range(len(lengths)))
    assert all(index ^ 1 in share for share in shares for index in share if index ^ 1 < len(lengths))
    sizes = [sum(pack.tokens_B_T.size for pack in pack_trees([sequences[n] for n in share], 10**6)) for share in shares]
    assert max(sizes) - min(sizes) <= 2 * (1 + 2 * max(lengths))
