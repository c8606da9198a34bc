"""Attention over a whole prefix tree in one call of FlexAttention, with any window, soft cap or sinks.

The kernel works on tiles of queries and keys. It skips a tile in which no query sees a key, and applies the mask only
in a tile that is partly visible. Which tiles those are follows from the tree's own arrays, so no mask is ever stored.

Shape suffixes: T is the nodes, Q the tiles of queries, K the tiles of keys, H the heads, and D a head's size.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from asyncrl.models.attention import Scoring, Window, first_visible
from asyncrl.models.compiler import compiled, fix_sizes
from asyncrl.models.device import upload
from asyncrl.types import Indices

TILE = 128
_MIN_HEAD_SIZE = 16  # The kernel takes no smaller head.


class FlexTree:
    """An `Attention` for nodes in depth-first order: node j is visible to the nodes i with j <= i < subtree_ends[j]."""

    def __init__(self, positions_T: Indices, subtree_ends_T: Indices, window: Window | None, device: torch.device):
        length = len(positions_T)
        padding = (0, -length % TILE)
        positions_T = np.pad(positions_T, padding, "edge")
        subtree_ends_T = np.pad(subtree_ends_T, padding)
        first_visible_T = first_visible(positions_T, window)
        positions, subtree_ends, first_positions = (
            upload(array.astype(np.int32), device) for array in (positions_T, subtree_ends_T, first_visible_T)
        )

        def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < subtree_ends[key])

        def is_in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return is_ancestor(batch, head, query, key) & (positions[key] >= first_positions[query])

        is_partial_Q_K, is_full_Q_K = _classify_tiles(positions_T, subtree_ends_T, first_visible_T)
        self.mask = BlockMask(
            (length, length),
            *_tile_lists(is_partial_Q_K, device),
            *_tile_lists(is_full_Q_K, device),
            *_tile_lists(is_partial_Q_K.T, device),  # The backward pass goes through the tiles by key.
            *_tile_lists(is_full_Q_K.T, device),
            BLOCK_SIZE=(TILE, TILE),
            mask_mod=is_in_window if window else is_ancestor,
        )
        self._has_whole_tiles = length % TILE == 0

    def __call__(self, queries_Q_H_D: Tensor, keys_K_G_D: Tensor, values_K_G_D: Tensor, scoring: Scoring) -> Tensor:
        queries, keys, values = map(_in_kernel_layout, (queries_Q_H_D, keys_K_G_D, values_K_G_D))
        output_1_H_Q_D = _compiled_attend(queries, keys, values, self.mask, scoring, self._has_whole_tiles)
        output_Q_H_D = output_1_H_Q_D.squeeze(0).transpose(0, 1)
        value_size = values_K_G_D.shape[-1]
        return output_Q_H_D if value_size >= _MIN_HEAD_SIZE else output_Q_H_D[:, :, :value_size]


def _attend(
    queries_1_H_T_D: Tensor, keys: Tensor, values: Tensor, mask: BlockMask, scoring: Scoring, has_whole_tiles: bool
) -> Tensor:
    for states_1_H_T_D in (queries_1_H_T_D, keys, values):
        fix_sizes(states_1_H_T_D, 1, 3)
    options: Any = {"IS_DIVISIBLE": has_whole_tiles}  # The kernel then checks no bounds, which saves a quarter.
    soft_cap = scoring.soft_cap

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return soft_cap * torch.tanh(score / soft_cap) if soft_cap else score

    output_1_H_T_D, extra = flex_attention(
        queries_1_H_T_D,
        keys,
        values,
        score_mod=capped,
        block_mask=mask,
        scale=scoring.scale,
        enable_gqa=True,
        kernel_options=options,
        return_aux=AuxRequest(lse=scoring.sinks_H is not None),
    )
    if scoring.sinks_H is None:
        return output_1_H_T_D
    assert extra.lse is not None
    # A sink takes its share of the softmax, and adds nothing to the output.
    kept_1_H_T = torch.sigmoid(extra.lse - scoring.sinks_H[:, None].float())
    return (output_1_H_T_D * kept_1_H_T[..., None]).to(output_1_H_T_D.dtype)


_compiled_attend = compiled(_attend)


def _in_kernel_layout(states_T_H_D: Tensor) -> Tensor:
    if states_T_H_D.shape[-1] < _MIN_HEAD_SIZE:
        states_T_H_D = pad(states_T_H_D, (0, _MIN_HEAD_SIZE - states_T_H_D.shape[-1]))
    return states_T_H_D.transpose(0, 1)[None]


def _classify_tiles(
    positions_T: Indices, subtree_ends_T: Indices, first_visible_T: Indices
) -> tuple[NDArray[np.bool], NDArray[np.bool]]:
    """Returns the tiles that need the mask, and those in which every query sees every key."""
    positions = positions_T.reshape(-1, TILE)
    subtree_ends = subtree_ends_T.reshape(-1, TILE)
    first_positions = first_visible_T.reshape(-1, TILE)
    starts_K = np.arange(0, len(positions_T), TILE)
    starts_Q_1 = starts_K[:, None]

    may_see_any_Q_K = (starts_K <= starts_Q_1) & (subtree_ends.max(1) > starts_Q_1)
    may_see_any_Q_K &= positions.max(1) >= first_positions.min(1, keepdims=True)
    sees_all_Q_K = (starts_K < starts_Q_1) & (subtree_ends.min(1) >= starts_Q_1 + TILE)
    sees_all_Q_K &= positions.min(1) >= first_positions.max(1, keepdims=True)
    return may_see_any_Q_K & ~sees_all_Q_K, sees_all_Q_K


def _tile_lists(is_listed: NDArray[np.bool], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns how many tiles each row lists, and the row's columns with the listed ones first."""
    counts = is_listed.sum(1, dtype=np.int32)
    columns = np.argsort(~is_listed, axis=1, kind="stable").astype(np.int32)
    return upload(counts[None, None], device), upload(columns[None, None], device)
