"""Runs a model's body over whole sequences, with no cache: as one prefix tree, or as padded rows.

A tree's nodes are in depth-first order. Node j is visible to the nodes i with j <= i < subtree_ends[j].
Shape suffixes: T is the nodes, Q those of one attention block, K the nodes that they see, and H the hidden size.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.attention import GPU_MASK_ALIGNMENT, Attention, Block, Blocks, Chain, Window, first_visible
from asyncrl.models.base import BaseModel
from asyncrl.models.compiler import MIN_COMPILED_TOKENS
from asyncrl.models.device import upload
from asyncrl.models.fast_paths import FastPath
from asyncrl.models.flex_tree import FlexTree
from asyncrl.models.recurrence import NO_PARENT, Recurrence
from asyncrl.models.routing import Routing
from asyncrl.models.tree_pass import Tree, tree_hidden
from asyncrl.models.vision import ImageInputs
from asyncrl.types import Indices

# The most nodes that attend together under one explicit mask.
CPU_BLOCK = 128
GPU_BLOCK = 1024
# An unbranched run of at least this many nodes uses plain causal attention, with no explicit mask.
MIN_CHAIN = 256


def hidden_of_rows(
    model: BaseModel, tokens_B_T: Tensor, images: ImageInputs | None, routing: Routing | None = None
) -> Tensor:
    """Returns the last hidden state of every token of the rows, end to end. A model that uses trees takes one row."""
    if model.uses_trees:
        (tokens_T,) = tokens_B_T
        length = len(tokens_T)
        return hidden_of_tree(model, tokens_T, np.arange(length), np.full(length, length), images, routing)
    return model.hidden(tokens_B_T, images, routing).flatten(0, 1)


def hidden_of_tree(
    model: BaseModel,
    tokens_T: Tensor,
    positions_T: Indices,
    subtree_ends_T: Indices,
    images: ImageInputs | None,
    routing: Routing | None = None,
) -> Tensor:
    """Returns the last hidden state of every node."""
    windows = model.layout.distinct_windows
    attention = {window: _attention(model, positions_T, subtree_ends_T, window) for window in windows}
    recurrence = Recurrence(_parents(positions_T), model.device) if model.layout.recurrent else None
    tree = Tree(upload(positions_T, model.device), attention, recurrence)
    return tree_hidden(model, tokens_T, tree, images, routing)


def uses_flex_attention(model: BaseModel, nodes: int) -> bool:
    """Returns whether a tree of this many nodes takes FlexAttention."""
    return FastPath.FLEX_ATTENTION in model.fast_paths and nodes >= MIN_COMPILED_TOKENS


def _attention(model: BaseModel, positions_T: Indices, subtree_ends_T: Indices, window: Window | None) -> Attention:
    """Returns the fastest way to attend over these nodes."""
    length = len(positions_T)
    if uses_flex_attention(model, length):  # FlashAttention's deterministic form is slower, even for one sequence.
        return FlexTree(positions_T, subtree_ends_T, window, model.device)
    may_chain = not model.layout.has_soft_cap
    is_one_sequence = positions_T[-1] == length - 1
    if may_chain and is_one_sequence and not first_visible(positions_T, window).any():
        return Blocks([Chain(length)])
    return Blocks(list(attention_blocks(positions_T, subtree_ends_T, window, model.device, may_chain)))


def _parents(positions_T: Indices) -> Indices:
    """Returns each node's parent, which in depth-first order is the last node before it that is one position back."""
    last_at = {-1: NO_PARENT}  # By position.
    parents = []
    for node, position in enumerate(positions_T.tolist()):
        parents.append(last_at[position - 1])
        last_at[position] = node
    return np.array(parents)


def attention_blocks(
    positions_T: Indices, subtree_ends_T: Indices, window: Window | None, device: torch.device, may_chain: bool
) -> Iterator[Block | Chain]:
    """Cuts the nodes into consecutive ranges that attend together.

    A range sees only itself and the ancestors of its first node. With a window it reads only the ancestors that are
    near enough, so memory grows linearly.
    """
    first_visible_T = first_visible(positions_T, window)

    def keys_of(start: int, stop: int) -> Indices:
        return np.flatnonzero(subtree_ends_T[:stop] > start)

    def masked_blocks(start: int, stop: int) -> Iterator[Block]:
        block_size = CPU_BLOCK if device.type == "cpu" else GPU_BLOCK
        for block_start in range(start, stop, block_size):
            block_stop = min(block_start + block_size, stop)
            queries_Q_1 = np.arange(block_start, block_stop)[:, None]
            keys_K = keys_of(block_start, block_stop)
            is_ancestor_Q_K = (keys_K <= queries_Q_1) & (queries_Q_1 < subtree_ends_T[keys_K])
            visible_Q_K = is_ancestor_Q_K & (positions_T[keys_K] >= first_visible_T[queries_Q_1])
            is_read_K = visible_Q_K.any(axis=0)
            padding = (0, 0 if device.type == "cpu" else -is_read_K.sum() % GPU_MASK_ALIGNMENT)
            keys_K = np.pad(keys_K[is_read_K], padding, "edge")
            visible_Q_K = np.pad(visible_Q_K[:, is_read_K], ((0, 0), padding))
            yield Block(upload(keys_K[None], device), upload(visible_Q_K[None], device))

    covered = 0
    for start, stop in _long_chains(positions_T):
        if may_chain and first_visible_T[stop - 1] == 0:  # A chain cannot hide what is outside a window.
            yield from masked_blocks(covered, start)
            yield Chain(stop - start, upload(keys_of(start, stop), device))
            covered = stop
    yield from masked_blocks(covered, len(positions_T))


def _long_chains(positions_T: Indices) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of each unbranched run of nodes that is cheaper to compute without a mask."""
    branch_starts = np.flatnonzero(np.diff(positions_T) != 1) + 1
    for start, stop in pairwise([0, *branch_starts.tolist(), len(positions_T)]):
        # Causal attention over a chain also pays for its ancestors, so the chain has to be long beside them.
        ancestors = positions_T[start]
        if stop - start >= max(MIN_CHAIN, ancestors / 4):
            yield start, stop
