"""Runs the model's body over a microbatch, with the attention masks that a prefix tree needs."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from asyncrl.images.chunks import ImageChunk, images_in
from asyncrl.models.attention import Block, Chain, enable_tree_attention, tree_hidden
from asyncrl.models.base import BaseModel
from asyncrl.models.vision import ImageInputs
from asyncrl.training.packing import Indices, Microbatch, Packer, pack_rows, pack_trees
from asyncrl.types import Datum

log = logging.getLogger(__name__)

# The most nodes that attend together under one explicit mask.
CPU_BLOCK = 128
GPU_BLOCK = 1024
# An unbranched run of at least this many nodes uses plain causal attention, with no explicit mask.
MIN_CHAIN = 256


def choose_packing(model: BaseModel) -> Packer:
    """Returns `pack_trees` and switches the model to tree attention, if a trial shows that this gives its own results.

    Otherwise it returns `pack_rows`.
    """

    def last_hidden_states(first: list[int], second: list[int]) -> Tensor:
        (tree,) = pack_trees([first, second], budget=64)
        last_nodes = [tree.nodes_by_datum[0][-1], tree.nodes_by_datum[1][-1]]
        return _run_body(model, tree, None)[last_nodes]

    if enable_tree_attention(model, last_hidden_states):
        return pack_trees
    log.info("A prefix tree's mask is not valid for this architecture, so each sequence is trained on its own row.")
    return pack_rows


def hidden_states(model: BaseModel, microbatch: Microbatch, data: Sequence[Datum], nodes: np.ndarray) -> Tensor:
    """Runs the microbatch through the model's body, and returns the last hidden state of each of the `nodes`."""
    hidden_T_H = _run_body(model, microbatch, _image_inputs(model, microbatch, data))
    return hidden_T_H[torch.tensor(nodes, dtype=torch.long, device=model.device)]


def _image_inputs(model: BaseModel, microbatch: Microbatch, data: Sequence[Datum]) -> ImageInputs | None:
    """Returns the microbatch's images and how they shift each node's position, or None if it has only text."""
    if microbatch.tokens_B_T.min() >= 0:  # An image's tokens are negative.
        return None
    images: list[ImageChunk] = []
    shifts_B_T = np.zeros_like(microbatch.tokens_B_T)
    for index, nodes in microbatch.nodes_by_datum.items():
        tokens = data[index].model_input.to_ints()
        images += images_in(tokens)
        shifts_B_T.flat[nodes] = model.vision.shifts(tokens)[:-1]
    distinct_images = list(dict.fromkeys(images))
    return ImageInputs(distinct_images, shifts_B_T)


def _run_body(model: BaseModel, microbatch: Microbatch, images: ImageInputs | None) -> Tensor:
    """Returns the last hidden state of every node."""
    tokens_B_T = torch.tensor(microbatch.tokens_B_T, device=model.device)
    if microbatch.positions_T is None or microbatch.subtree_ends_T is None:
        return model.hidden(tokens_B_T, images).flatten(0, 1)
    windows = [window for window in model.windows or () if window]
    smallest_window = min(windows, default=None)
    blocks = list(_attention_blocks(microbatch.positions_T, microbatch.subtree_ends_T, smallest_window, model.device))
    positions_T = torch.tensor(microbatch.positions_T, device=model.device)
    return tree_hidden(model, tokens_B_T[0], positions_T, blocks, images)


def _attention_blocks(
    positions_T: Indices, subtree_ends_T: Indices, window: int | None, device: torch.device
) -> Iterator[Block | Chain]:
    """Cuts a tree's nodes into consecutive ranges that attend together.

    The nodes are in depth-first order, so a range of them sees only itself and the ancestors of its first node.
    """

    def keys_of(start: int, stop: int) -> Indices:
        return np.flatnonzero(subtree_ends_T[:stop] > start)

    def masked_blocks(start: int, stop: int) -> Iterator[Block]:
        block_size = CPU_BLOCK if device.type == "cpu" else GPU_BLOCK
        for block_start in range(start, stop, block_size):
            block_stop = min(block_start + block_size, stop)
            queries_Q_1 = np.arange(block_start, block_stop)[:, None]
            keys_K = keys_of(block_start, block_stop)
            visible_Q_K = (keys_K <= queries_Q_1) & (queries_Q_1 < subtree_ends_T[keys_K])
            distances_Q_K = positions_T[queries_Q_1] - positions_T[keys_K]
            yield Block(keys_K, visible_Q_K, distances_Q_K, device)

    covered = 0
    for start, stop in _long_chains(positions_T, window):
        yield from masked_blocks(covered, start)
        yield Chain(stop - start, torch.tensor(keys_of(start, stop), device=device))
        covered = stop
    yield from masked_blocks(covered, len(positions_T))


def _long_chains(positions_T: Indices, window: int | None) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of each unbranched run of nodes that is cheaper to compute without a mask."""
    size = len(positions_T)
    branch_starts = np.flatnonzero(np.diff(positions_T) != 1) + 1
    for start, stop in pairwise([0, *branch_starts.tolist(), size]):
        # Causal attention over a chain also pays for its ancestors, so the chain has to be long beside them.
        ancestors = positions_T[start]
        is_long = stop - start >= max(MIN_CHAIN, ancestors / 4)
        is_within_window = positions_T[stop - 1] < (window or size)
        if is_long and is_within_window:
            yield start, stop
