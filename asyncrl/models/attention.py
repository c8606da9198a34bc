"""Attention over a prefix tree, for the sampler and the learner. A block of queries reads only the keys it may see.

A suffix names a tensor's axes: Q is for queries, and K for keys. The queries, keys and values that are attended with
have the axes (1, heads, tokens, head size).
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

Indices: TypeAlias = NDArray[np.int64]

_GPU_MASK_ALIGNMENT = 16  # A GPU's kernel would copy a mask of any other width, in every layer.
_HEAD_ALIGNMENT = 8


class Window(NamedTuple):
    """How far back a layer looks: at the last `size` tokens, or, if it is chunked, within a chunk of that size."""

    size: int
    is_chunked: bool = False

    def first_visible(self, positions: Indices) -> Indices:
        """Returns the earliest position that a query at each of these positions sees."""
        if self.is_chunked:
            return positions - positions % self.size
        return np.maximum(positions - self.size + 1, 0)


class Block:
    """Some consecutive queries, and the keys that any of them sees. `keys_K` are the indices of those keys."""

    def __init__(self, keys_K: Indices, visible_Q_K: NDArray[np.bool], device: torch.device) -> None:
        if device.type != "cpu":
            padding = (0, -len(keys_K) % _GPU_MASK_ALIGNMENT)
            keys_K = np.pad(keys_K, padding, "edge")
            visible_Q_K = np.pad(visible_Q_K, ((0, 0), padding))
        self.size = len(visible_Q_K)
        self.keys_K = torch.from_numpy(keys_K).to(device)
        self._visible_Q_K = visible_Q_K
        self._masks: dict[tuple[int, int], Tensor] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Returns the attention's output. Any keys before the block's own are visible to every query."""
        heads = queries.shape[1]
        kv_heads = keys.shape[1]
        # Heads that share keys are stacked as more queries, to avoid copying the keys.
        stacked_queries = queries.reshape(1, kv_heads, -1, queries.shape[-1])
        mask = self._mask(heads // kv_heads, keys.shape[2] - len(self.keys_K), queries)
        output = scaled_dot_product_attention(stacked_queries, keys, values, mask, scale=scale)
        return output.reshape(1, heads, self.size, -1)

    def _mask(self, repeats: int, extra_keys: int, like: Tensor) -> Tensor:
        """Returns the additive mask, which the layers share."""
        if (repeats, extra_keys) not in self._masks:
            additive_Q_K = torch.where(torch.from_numpy(self._visible_Q_K), 0.0, -torch.inf)
            additive_Q_K = pad(additive_Q_K, (extra_keys, 0))
            self._masks[repeats, extra_keys] = additive_Q_K.to(like).repeat(repeats, 1)
        return self._masks[repeats, extra_keys]


@dataclass(frozen=True)
class Chain:
    """Queries that follow one another, are the last of their keys, and see all the keys before them."""

    size: int
    keys_K: Tensor

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Returns the attention's output, from the causal kernel, which needs no mask and only linear memory."""
        ancestors = keys.shape[2] - self.size
        padded_queries = pad(queries, (0, 0, ancestors, 0))  # Zeros stand in for the ancestors.
        repeats = queries.shape[1] // keys.shape[1]
        keys = keys.repeat_interleave(repeats, 1)
        values = values.repeat_interleave(repeats, 1)
        output = scaled_dot_product_attention(padded_queries, keys, values, is_causal=True, scale=scale)
        return output[:, :, ancestors:]


def attend(
    block: Block | Chain, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None, sinks: Tensor | None
) -> Tensor:
    """Returns a block's attention output. `sinks` are gpt-oss's: for each head, a logit that takes part in the softmax.

    The fused kernels, whose memory is linear, know no sinks and need values of the keys' size. Padding gives them both.
    """
    value_size = values.shape[-1]
    scale = scale or queries.shape[-1] ** -0.5
    if sinks is not None:
        queries, keys, values = _with_sink_key(queries, keys, values, sinks / scale)
    if values.shape[-1] < keys.shape[-1]:
        values = pad(values, (0, keys.shape[-1] - values.shape[-1]))
    return block.attend(queries, keys, values, scale)[..., :value_size]


def _with_sink_key(queries: Tensor, keys: Tensor, values: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Puts a key first whose value is zero, and whose product with each query of a head is that head's logit.

    The queries hold the logit in a new dimension, in which only the new key is not zero.
    """
    head_size = queries.shape[-1]
    queries = pad(queries, (0, _HEAD_ALIGNMENT))
    queries[..., head_size] = logits[:, None]
    keys = pad(keys, (0, _HEAD_ALIGNMENT, 1, 0))
    keys[:, :, 0, head_size] = 1
    return queries, keys, pad(values, (0, 0, 1, 0))
