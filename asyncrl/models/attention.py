"""Attention over a prefix tree, for the sampler and the learner. A block of queries reads only the keys it may see.

A suffix names a tensor's axes: Q is for queries, K for keys, B for the rows of a block, H for heads, G for key-value
heads, and D for a head's size. Within a block, queries, keys and values have the axes (rows, heads, tokens, D).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from asyncrl.types import Indices

GPU_MASK_ALIGNMENT = 16  # A GPU's kernel would copy a mask of any other width, in every layer.
_HEAD_ALIGNMENT = 8
_FEW_QUERIES = 8
_FEW_KEYS = 512


class Window(NamedTuple):
    """How far back a layer looks: at the last `size` tokens, or, if it is chunked, within a chunk of that size."""

    size: int
    is_chunked: bool = False

    def first_visible(self, positions: Indices) -> Indices:
        """Returns the earliest position that a query at each of these positions sees."""
        if self.is_chunked:
            return positions - positions % self.size
        return np.maximum(positions - self.size + 1, 0)


def first_visible(positions: Indices, window: Window | None) -> Indices:
    """Returns the earliest position that a query at each of these positions sees, also where there is no window."""
    return window.first_visible(positions) if window else np.zeros_like(positions)


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into attention weights."""

    scale: float
    soft_cap: float | None = None
    """Gemma 2's: a score s becomes soft_cap * tanh(s / soft_cap)."""
    sinks_H: Tensor | None = None
    """gpt-oss's: for each head, a logit that takes part in the softmax."""


class Attention(Protocol):
    """Attends from the tokens of one forward pass, in the layers that have one kind of window."""

    def __call__(self, queries_Q_H_D: Tensor, keys_K_G_D: Tensor, values_K_G_D: Tensor, scoring: Scoring) -> Tensor:
        """Returns the output, with the axes of the queries."""


class Block:
    """Rows of consecutive queries. Each row has its own keys, whose indices are `keys_B_K`."""

    def __init__(self, keys_B_K: Tensor, visible_B_Q_K: Tensor) -> None:
        self.rows, row_length, _ = visible_B_Q_K.shape
        self.size = self.rows * row_length
        self._keys_B_K = keys_B_K
        self._keys_by_head: dict[int, Tensor] = {}
        self._visible_B_Q_K = visible_B_Q_K
        self._masks: dict[tuple[int, int], Tensor] = {}

    def gather(self, table_K_G_D: Tensor) -> Tensor:
        """Returns the keys or values that the rows read."""
        if not self._is_faster_unfused(table_K_G_D):
            gathered = table_K_G_D.index_select(0, self._keys_B_K.flatten())
            return gathered.view(*self._keys_B_K.shape, *table_K_G_D.shape[1:]).transpose(1, 2)
        # A plain product wants each head's keys side by side, and would copy them again to have that.
        _, kv_heads, head_size = table_K_G_D.shape
        if kv_heads not in self._keys_by_head:
            self._keys_by_head[kv_heads] = self._keys_B_K[:, None] * kv_heads + torch.arange(kv_heads)[:, None]
        gathered = table_K_G_D.flatten(0, 1).index_select(0, self._keys_by_head[kv_heads].flatten())
        return gathered.view(self.rows, kv_heads, -1, head_size)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Returns the attention's output. Any keys before the block's own are visible to every query."""
        rows, heads, row_length, head_size = queries.shape
        _, kv_heads, key_count, _ = keys.shape
        # Heads that share keys are stacked as more queries, to avoid copying the keys.
        stacked_queries = queries.reshape(rows, kv_heads, -1, head_size)
        mask = self._mask(heads // kv_heads, key_count - self._visible_B_Q_K.shape[2], queries.dtype)
        if scoring.soft_cap:
            scores = (stacked_queries @ keys.mT).float() * scoring.scale
            capped = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
            output = torch.softmax(capped + mask, dim=-1).to(values.dtype) @ values
        elif self._is_faster_unfused(keys):
            scores = (stacked_queries * scoring.scale) @ keys.mT
            output = torch.softmax(scores.add_(mask), dim=-1) @ values
        else:
            output = scaled_dot_product_attention(stacked_queries, keys, values, mask, scale=scoring.scale)
        return output.reshape(rows, heads, row_length, -1)

    def _is_faster_unfused(self, keys: Tensor) -> bool:
        """On a CPU, plain bfloat16 products are 2 to 3 times as fast as the fused kernel. They store all the scores."""
        _, row_length, key_count = self._visible_B_Q_K.shape
        has_few_scores = row_length <= _FEW_QUERIES or key_count <= _FEW_KEYS
        return keys.device.type == "cpu" and keys.dtype == torch.bfloat16 and has_few_scores

    def _mask(self, repeats: int, extra_keys: int, dtype: torch.dtype) -> Tensor:
        """Returns the additive mask, which the layers share."""
        if (repeats, extra_keys) not in self._masks:
            additive_B_Q_K = torch.zeros_like(self._visible_B_Q_K, dtype=dtype)
            additive_B_Q_K.masked_fill_(~self._visible_B_Q_K, -torch.inf)
            additive_B_Q_K = pad(additive_B_Q_K, (extra_keys, 0))
            self._masks[repeats, extra_keys] = additive_B_Q_K[:, None].repeat(1, 1, repeats, 1)
        return self._masks[repeats, extra_keys]


@dataclass(frozen=True)
class Chain:
    """One row of queries that follow one another, are the last of their keys, and see all the keys before them.

    `keys_K` are the indices of those keys, or None if they are all that there are. A chain cannot have a soft cap.
    """

    size: int
    keys_K: Tensor | None = None
    rows: int = 1

    def gather(self, table_K_G_D: Tensor) -> Tensor:
        """Returns the keys or values that the chain reads."""
        if self.keys_K is not None:
            table_K_G_D = table_K_G_D.index_select(0, self.keys_K)
        return table_K_G_D.transpose(0, 1)[None]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Returns the attention's output, from the causal kernel, which needs no mask and only linear memory."""
        assert not scoring.soft_cap
        ancestors = keys.shape[2] - self.size
        if ancestors:
            queries = pad(queries, (0, 0, ancestors, 0))  # Zeros stand in for the ancestors.
        repeats = queries.shape[1] // keys.shape[1]
        keys = keys.repeat_interleave(repeats, 1)
        values = values.repeat_interleave(repeats, 1)
        output = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scoring.scale)
        return output[:, :, ancestors:] if ancestors else output


@dataclass(frozen=True)
class Blocks:
    """An `Attention` that cuts the queries, in their order, into blocks. It makes one call for each."""

    blocks: Sequence[Block | Chain]

    def __call__(self, queries_Q_H_D: Tensor, keys_K_G_D: Tensor, values_K_G_D: Tensor, scoring: Scoring) -> Tensor:
        if len(self.blocks) == 1:
            return _attend(self.blocks[0], queries_Q_H_D, keys_K_G_D, values_K_G_D, scoring)
        outputs = []
        for block, queries in zip(self.blocks, queries_Q_H_D.split([each.size for each in self.blocks]), strict=True):
            outputs.append(_attend(block, queries, keys_K_G_D, values_K_G_D, scoring))
        return torch.cat(outputs)


def _attend(
    block: Block | Chain, queries_Q_H_D: Tensor, keys_K_G_D: Tensor, values_K_G_D: Tensor, scoring: Scoring
) -> Tensor:
    """Returns a block's attention output.

    The fused kernels, whose memory is linear, know no sinks and need values of the keys' size. Padding gives them both.
    """
    queries = queries_Q_H_D.unflatten(0, (block.rows, -1)).transpose(1, 2)
    keys = block.gather(keys_K_G_D)
    values = block.gather(values_K_G_D)
    value_size = values.shape[-1]
    if scoring.sinks_H is not None:
        assert not scoring.soft_cap
        queries, keys, values = _with_sink_key(queries, keys, values, scoring.sinks_H / scoring.scale)
    if value_size < keys.shape[-1]:
        values = pad(values, (0, keys.shape[-1] - value_size))
        output = block.attend(queries, keys, values, scoring)[..., :value_size]
    else:
        output = block.attend(queries, keys, values, scoring)
    return output.transpose(1, 2).flatten(0, 1)


def _with_sink_key(queries: Tensor, keys: Tensor, values: Tensor, logits_H: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Puts a key first whose value is zero, and whose product with each query of a head is that head's logit.

    The queries hold the logit in a new dimension, in which only the new key is not zero.
    """
    head_size = queries.shape[-1]
    queries = pad(queries, (0, _HEAD_ALIGNMENT))
    queries[..., head_size] = logits_H[:, None]
    keys = pad(keys, (0, _HEAD_ALIGNMENT, 1, 0))
    keys[:, :, 0, head_size].fill_(1)
    return queries, keys, pad(values, (0, 0, 1, 0))
