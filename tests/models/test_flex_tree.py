"""FlexAttention over a prefix tree, against torch's own tiles and against the plain blocks."""

import functools
import sys

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from asyncrl.models import compiler
from asyncrl.models.attention import Blocks, Scoring, Window
from asyncrl.models.flex_tree import FlexTree
from asyncrl.models.whole_trees import attention_blocks
from asyncrl.training.packing import pack_trees
from benchmarks.harness.tiny import CPU

WINDOWS = [None, Window(200), Window(300, is_chunked=True)]


def random_tree(seed):
    """Returns the positions and subtree ends of a forest in which each sequence leaves an earlier one somewhere."""
    rng = np.random.default_rng(seed)
    sequences = [[]]
    for _ in range(5):
        parent = sequences[rng.integers(len(sequences))]
        shared = parent[: rng.integers(len(parent) + 1)]
        sequences.append(shared + rng.integers(1000, size=rng.integers(1, 500)).tolist())
    (tree,) = pack_trees(sequences[1:], sys.maxsize)
    return tree.positions_T, tree.subtree_ends_T


def tiles(counts, columns):
    return BlockMask.from_kv_blocks(counts, columns).to_dense().bool()


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("seed", range(5))
def test_no_visible_tile_is_skipped_and_no_partly_hidden_tile_goes_unmasked(seed, window):
    positions, subtree_ends = random_tree(seed)
    ours = FlexTree(positions, subtree_ends, window, CPU).mask
    exact = create_block_mask(ours.mask_mod, None, None, len(positions), len(positions), "cpu")
    partial = tiles(ours.kv_num_blocks, ours.kv_indices)
    full = tiles(ours.full_kv_num_blocks, ours.full_kv_indices)
    needed = exact.to_dense().bool()
    assert not (needed & ~(partial | full)).any()
    assert torch.equal(full, tiles(exact.full_kv_num_blocks, exact.full_kv_indices))
    assert not (partial & full).any()
    assert (partial | full).sum() <= 1.3 * needed.sum()
    assert torch.equal(tiles(ours.q_num_blocks, ours.q_indices), partial.mT)
    assert torch.equal(tiles(ours.full_q_num_blocks, ours.full_q_indices), full.mT)


@pytest.mark.system
@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (Window(200), 2.0)])
@torch.no_grad()
def test_compiled_kernel_equals_the_plain_blocks(window, soft_cap, device, monkeypatch):
    if device.type == "cpu":  # torch's C++ template garbles the name of a symbolic size that begins with another's.
        monkeypatch.setattr(compiler, "_compile", functools.partial(torch.compile, dynamic=False))
    torch.manual_seed(0)
    positions, subtree_ends = random_tree(0)
    queries = torch.randn(len(positions), 4, 16, device=device)
    keys = torch.randn(len(positions), 2, 16, device=device)
    values = torch.randn_like(keys)
    scoring = Scoring(0.3, soft_cap)
    plain = Blocks(list(attention_blocks(positions, subtree_ends, window, device, may_chain=False)))
    actual = FlexTree(positions, subtree_ends, window, device)(queries, keys, values, scoring)
    torch.testing.assert_close(actual, plain(queries, keys, values, scoring), atol=1e-5, rtol=1e-4)
