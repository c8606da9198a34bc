"""The prefix tree, which works on runs of slots, does what a walk over single tokens does."""

from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl.engines.embedded.prefix_tree import PrefixTree


class TokenByToken:
    """The straightforward tree."""

    def __init__(self):
        self.keys = []  # By slot.
        self.users = []
        self.idle = []  # Oldest first.
        self.evicted = []

    def extend(self, path, tokens, version, max_idle):
        found = 0
        for token in tokens:
            key = (path[-1] if path else None, token, version)
            if key in self.keys:
                found += 1
            elif self.idle and (self.keys[self.idle[0]][2] != version or len(self.idle) > max_idle):
                self.keys[self.idle[0]] = key
                self.evicted.append(self.idle[0])
            else:
                self.keys.append(key)
                self.users.append(0)
            slot = self.keys.index(key)
            self.idle = [other for other in self.idle if other != slot]
            self.users[slot] += 1
            path.append(slot)
        return found

    def release(self, path):
        for slot in reversed(path):
            self.users[slot] -= 1
            if not self.users[slot]:
                self.idle.append(slot)


steps = st.tuples(
    st.integers(0, 2),
    st.sampled_from(["extend", "next turn", "next turn", "release"]),
    st.lists(st.integers(0, 1), min_size=1, max_size=5),
    st.sampled_from([0, 0, 0, 1]),
)


@settings(max_examples=300, deadline=None)
@given(st.lists(steps, min_size=10, max_size=40), st.sampled_from([0, 4, 100]))
def test_tree_gives_the_slots_and_evicts_in_the_order_of_a_walk_over_single_tokens(steps, max_idle):
    evicted = []
    tree = PrefixTree(evicted.append)
    plain = TokenByToken()
    paths = {}
    histories = {}
    for sequence, action, tokens, version in steps:
        if action != "extend" and sequence in paths:
            path, plain_path = paths.pop(sequence)
            tree.release(path)
            plain.release(plain_path)
        if action != "release":
            if sequence not in paths:
                earlier = histories.pop(sequence, [])
                tokens = earlier + tokens if action == "next turn" else tokens
            histories[sequence] = histories.get(sequence, []) + tokens
            path, plain_path = paths.setdefault(sequence, (array("q"), []))
            found = tree.follow(path, tokens, 0, version)
            tree.grow(path, tokens[found:], version, max_idle)
            assert found == plain.extend(plain_path, tokens, version, max_idle)
            assert list(path) == plain_path
        assert (tree.size, tree.idle_count, evicted) == (len(plain.keys), len(plain.idle), plain.evicted)
