"""Laying sequences out for forward passes of bounded size. One that is longer than the budget goes alone."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from asyncrl.types import common_prefix

Indices: TypeAlias = NDArray[np.int64]

_OVERSIZE = 8  # budgets. Such a pack keeps only each layer's input, which is less than an eighth.


@dataclass(frozen=True)
class Microbatch:
    """One forward pass. `places[i]` says where in the flattened tokens each token of sequence i went."""

    tokens_B_T: Indices
    places: dict[int, Indices]
    positions_T: Indices | None = None
    subtree_ends_T: Indices | None = None  # in a tree that branches: node j is seen by the nodes j <= i < end


Packer: TypeAlias = Callable[[Sequence[list[int]], int], Iterator[Microbatch]]


def pack_trees(sequences: Sequence[list[int]], budget: int) -> Iterator[Microbatch]:
    """Prefix trees of at most `budget` nodes, in which a prefix that sequences share stands once.

    In sorted order a sequence shares most with the one before it, and the nodes come out depth first. A tree that is
    past the budget anyway may grow to twice a long prompt, which would otherwise be computed again for each reply.
    """
    places: dict[int, Indices] = {}
    previous, size = 0, 0
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        tokens = sequences[index]
        shared = common_prefix(sequences[previous], tokens) if places else 0
        room = max(budget, min(2 * shared, _OVERSIZE * budget)) if max(size, len(tokens)) > budget else budget
        if places and len(tokens) > shared and size + len(tokens) - shared > room:
            yield _tree(sequences, places, size)
            places, shared, size = {}, 0, 0
        fresh = np.arange(size, size + len(tokens) - shared)
        places[index] = np.concatenate([places[previous][:shared], fresh]) if shared else fresh
        previous, size = index, size + len(fresh)
    if places:
        yield _tree(sequences, places, size)


def pack_rows(sequences: Sequence[list[int]], budget: int) -> Iterator[Microbatch]:
    """A row a sequence. Padding is on the right, where no causal model looks, so it needs no mask."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while order:
        width = len(sequences[order[0]])
        count = max(1, budget // width)
        chosen, order = order[:count], order[count:]
        places = {index: row * width + np.arange(len(sequences[index])) for row, index in enumerate(chosen)}
        yield Microbatch(_scatter(sequences, places, len(chosen) * width).reshape(-1, width), places)


def pack_bundles(
    packer: Packer, sequences: Sequence[list[int]], bundle_of: Sequence[Hashable], budget: int
) -> Iterator[Microbatch]:
    """The sequences of a bundle, which one loss compares, stay in one pack."""

    def packed(indices: list[int]) -> Microbatch:
        (pack,) = packer([sequences[index] for index in indices], sys.maxsize)
        return replace(pack, places={indices[place]: nodes for place, nodes in pack.places.items()})

    bundles: dict[Hashable, list[int]] = {}
    for index, bundle in enumerate(bundle_of):
        bundles.setdefault(bundle, []).append(index)
    chosen, size = list[int](), 0
    for members in sorted(bundles.values(), key=lambda members: sequences[members[0]]):
        size += (own := packed(members).tokens_B_T.size)
        # The sum is quick, and counts twice what they share.
        if chosen and size > budget and (size := packed(chosen + members).tokens_B_T.size) > budget:
            yield packed(chosen)
            chosen, size = [], own
        chosen += members
    if chosen:
        yield packed(chosen)


def share_out(sequences: Sequence[list[int]], bundle_of: Sequence[Hashable], count: int) -> list[list[int]]:
    """Into shares with about as many tree nodes each. Neighbours in the tree stay together, and so do bundles."""
    nodes, previous = dict[Hashable, int](), list[int]()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        fresh = len(sequences[index]) - common_prefix(previous, previous := sequences[index])
        nodes[bundle_of[index]] = nodes.get(bundle_of[index], 0) + fresh
    total, before, share_of = max(1, sum(nodes.values())), 0, dict[Hashable, int]()
    for bundle, size in nodes.items():
        share_of[bundle], before = min(count - 1, int((before + size / 2) * count / total)), before + size
    return [[index for index, bundle in enumerate(bundle_of) if share_of[bundle] == share] for share in range(count)]


def _tree(sequences: Sequence[list[int]], places: dict[int, Indices], size: int) -> Microbatch:
    tokens_1_T = _scatter(sequences, places, size)[None]
    if any(len(nodes) == size for nodes in places.values()):  # one chain: the ordinary causal mask serves
        return Microbatch(tokens_1_T, places)
    positions_T, ends_T = np.zeros(size, np.int64), np.zeros(size, np.int64)
    for nodes in places.values():
        positions_T[nodes] = np.arange(len(nodes))
        ends_T[nodes] = np.maximum(ends_T[nodes], nodes[-1] + 1)
    return Microbatch(tokens_1_T, places, positions_T, ends_T)


def _scatter(sequences: Sequence[list[int]], places: dict[int, Indices], size: int) -> Indices:
    tokens = np.zeros(size, np.int64)
    for index, nodes in places.items():
        tokens[nodes] = sequences[index]
    return tokens
