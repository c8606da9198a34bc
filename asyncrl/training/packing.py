"""Packs sequences into microbatches of a bounded number of tokens, and splits them among ranks.

A microbatch is either a prefix tree, in which a prefix that sequences share is computed once, or padded rows. A node
is one token of the flattened microbatch. A sequence is never cut: one that exceeds the budget makes an oversized
microbatch, which the trainer computes with activation checkpointing.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from asyncrl.types import Indices, common_prefix

# An oversized tree grows to at most this many budgets. Activation checkpointing keeps only each layer's input, which
# is less than an eighth of the activations.
_MAX_OVERSIZE = 8


@dataclass(frozen=True)
class Microbatch:
    """The tokens of one forward pass. Only a tree that branches has positions and subtree ends."""

    tokens_B_T: Indices
    nodes_by_datum: dict[int, Indices]
    """For each sequence, by its index in the batch, the node that holds each of its tokens."""
    positions_T: Indices | None = None
    """Each node's position within its sequences."""
    subtree_ends_T: Indices | None = None
    """Node j is visible to the nodes i with j <= i < subtree_ends_T[j]."""

    @property
    def size(self) -> int:
        """The number of tokens that the model computes, including padding."""
        return self.tokens_B_T.size


Packer: TypeAlias = Callable[[Sequence[list[int]], int], Iterator[Microbatch]]
"""Packs sequences within a token budget: `pack_trees` or `pack_rows`."""


def pack_trees(sequences: Sequence[list[int]], budget: int) -> Iterator[Microbatch]:
    """Packs the sequences into prefix trees of at most `budget` nodes.

    In sorted order a sequence shares its longest prefix with the one before it, and the nodes come out depth first.
    """
    nodes: dict[int, Indices] = {}
    previous = 0
    size = 0
    for index in _sorted_indices(sequences):
        tokens = sequences[index]
        shared = common_prefix(sequences[previous], tokens) if nodes else 0
        added = len(tokens) - shared

        limit = budget
        if max(size, len(tokens)) > budget:
            # This tree is oversized anyway. It may grow to twice a long prompt, which would otherwise be computed
            # again for each reply.
            limit = max(budget, min(2 * shared, _MAX_OVERSIZE * budget))
        if nodes and added > 0 and size + added > limit:
            yield _build_tree(sequences, nodes, size)
            nodes = {}
            size = 0
            shared = 0
            added = len(tokens)

        new_nodes = np.arange(size, size + added)
        nodes[index] = np.concatenate([nodes[previous][:shared], new_nodes]) if shared else new_nodes
        previous = index
        size += added
    if nodes:
        yield _build_tree(sequences, nodes, size)


def padded_tree(tree: Microbatch, multiple: int) -> Microbatch:
    """Fills a tree up to a multiple of this many nodes. The added nodes are a sequence that no datum refers to."""
    added = -tree.size % multiple
    positions_T = np.arange(tree.size) if tree.positions_T is None else tree.positions_T
    subtree_ends_T = np.full(tree.size, tree.size) if tree.subtree_ends_T is None else tree.subtree_ends_T
    return replace(
        tree,
        tokens_B_T=np.pad(tree.tokens_B_T, ((0, 0), (0, added))),
        positions_T=np.concatenate([positions_T, np.arange(added)]),
        subtree_ends_T=np.pad(subtree_ends_T, (0, added), constant_values=tree.size + added),
    )


def pack_rows(sequences: Sequence[list[int]], budget: int) -> Iterator[Microbatch]:
    """Packs each sequence into a row of its own, longest first.

    The padding is on the right, where no causal model looks, so it needs no attention mask.
    """
    remaining = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while remaining:
        width = len(sequences[remaining[0]])
        max_rows = max(1, budget // width)
        rows = remaining[:max_rows]
        remaining = remaining[max_rows:]
        nodes = {index: row * width + np.arange(len(sequences[index])) for row, index in enumerate(rows)}
        tokens = _scatter_tokens(sequences, nodes, len(rows) * width)
        yield Microbatch(tokens.reshape(-1, width), nodes)


def pack_rankings(
    packer: Packer, sequences: Sequence[list[int]], ranking_ids: Sequence[Hashable], budget: int
) -> Iterator[Microbatch]:
    """Packs the sequences so that those of one ranking, which the loss compares, are in the same microbatch."""

    def pack_together(indices: list[int]) -> Microbatch:
        (microbatch,) = packer([sequences[index] for index in indices], sys.maxsize)
        nodes_by_batch_index = {indices[local]: nodes for local, nodes in microbatch.nodes_by_datum.items()}
        return replace(microbatch, nodes_by_datum=nodes_by_batch_index)

    rankings: dict[Hashable, list[int]] = {}
    for index, ranking_id in enumerate(ranking_ids):
        rankings.setdefault(ranking_id, []).append(index)

    pending: list[int] = []
    size = 0
    for members in sorted(rankings.values(), key=lambda members: sequences[members[0]]):
        ranking_size = pack_together(members).size
        size += ranking_size  # This estimate is cheap, but it counts twice what rankings share.
        if pending and size > budget:
            size = pack_together(pending + members).size
            if size > budget:
                yield pack_together(pending)
                pending = []
                size = ranking_size
        pending += members
    if pending:
        yield pack_together(pending)


def with_tokens(microbatch: Microbatch, sequences: Sequence[list[int]]) -> Microbatch:
    """Returns the microbatch with these sequences' tokens, in place of the numbers by which they were packed."""
    tokens = _scatter_tokens(sequences, microbatch.nodes_by_datum, microbatch.size)
    return replace(microbatch, tokens_B_T=tokens.reshape(microbatch.tokens_B_T.shape))


def split_among_ranks(sequences: Sequence[list[int]], ranking_ids: Sequence[Hashable], ranks: int) -> list[list[int]]:
    """Returns the indices of each rank's sequences, such that all ranks get about as many tree nodes.

    Neighbours in the prefix tree stay together, and the sequences of one ranking are never separated.
    """
    node_counts: dict[Hashable, int] = {}
    previous: list[int] = []
    for index in _sorted_indices(sequences):
        tokens = sequences[index]
        added = len(tokens) - common_prefix(previous, tokens)
        node_counts[ranking_ids[index]] = node_counts.get(ranking_ids[index], 0) + added
        previous = tokens

    # The rankings are laid end to end, and each goes to the rank in whose part its midpoint falls.
    total = max(1, sum(node_counts.values()))
    rank_of: dict[Hashable, int] = {}
    start = 0
    for ranking_id, count in node_counts.items():
        midpoint = start + count / 2
        rank_of[ranking_id] = min(ranks - 1, int(midpoint * ranks / total))
        start += count

    indices_by_rank: list[list[int]] = [[] for _ in range(ranks)]
    for index, ranking_id in enumerate(ranking_ids):
        indices_by_rank[rank_of[ranking_id]].append(index)
    return indices_by_rank


def _sorted_indices(sequences: Sequence[list[int]]) -> list[int]:
    return sorted(range(len(sequences)), key=lambda index: sequences[index])


def _build_tree(sequences: Sequence[list[int]], nodes: dict[int, Indices], size: int) -> Microbatch:
    tokens_1_T = _scatter_tokens(sequences, nodes, size)[None]
    if any(len(path) == size for path in nodes.values()):  # It does not branch, so the ordinary causal mask serves.
        return Microbatch(tokens_1_T, nodes)
    positions_T = np.zeros(size, np.int64)
    subtree_ends_T = np.zeros(size, np.int64)
    for path in nodes.values():
        positions_T[path] = np.arange(len(path))
        subtree_ends_T[path] = np.maximum(subtree_ends_T[path], path[-1] + 1)
    return Microbatch(tokens_1_T, nodes, positions_T, subtree_ends_T)


def _scatter_tokens(sequences: Sequence[list[int]], nodes: dict[int, Indices], size: int) -> Indices:
    """Returns the token at each node, with 0 as padding."""
    tokens = np.zeros(size, np.int64)
    for index, path in nodes.items():
        tokens[path] = sequences[index]
    return tokens
