"""Attention over a prefix tree, for the sampler and the learner. A block of queries reads only the keys it may see.

It plugs into transformers' attention interface, so the rest of each model family's code runs as it is.
A suffix names a tensor's axes: Q is for queries, and K for keys.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from asyncrl.models.base import BaseModel
from asyncrl.models.vision import ImageInputs

log = logging.getLogger(__name__)

_IMPLEMENTATION = "asyncrl_tree"
_GPU_MASK_ALIGNMENT = 16  # A GPU's kernel would copy a mask of any other width, in every layer.


class Block:
    """Some consecutive queries, and the keys that any of them sees.

    `keys_K` are the indices of those keys. `distance_Q_K` is a query's position minus a key's.
    """

    def __init__(
        self,
        keys_K: NDArray[np.int64],
        visible_Q_K: NDArray[np.bool],
        distance_Q_K: NDArray[np.int64],
        device: torch.device,
    ) -> None:
        if device.type != "cpu":
            padding = (0, -len(keys_K) % _GPU_MASK_ALIGNMENT)
            keys_K = np.pad(keys_K, padding, "edge")
            visible_Q_K = np.pad(visible_Q_K, ((0, 0), padding))
            distance_Q_K = np.pad(distance_Q_K, ((0, 0), padding))
        self.size = len(visible_Q_K)
        self.keys_K = torch.from_numpy(keys_K).to(device)
        self._visible_Q_K = visible_Q_K
        self._distance_Q_K = distance_Q_K
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float | None) -> Tensor:
        """Returns the attention's output. Heads that share keys are stacked as more queries, to avoid copying keys."""
        heads = queries.shape[1]
        kv_heads = keys.shape[1]
        stacked_queries = queries.reshape(1, kv_heads, -1, queries.shape[-1])
        mask = self._mask(window, heads // kv_heads, queries)
        output = scaled_dot_product_attention(stacked_queries, keys, values, mask, scale=scale)
        return output.reshape(1, heads, self.size, -1)

    def _mask(self, window: int | None, repeats: int, like: Tensor) -> Tensor:
        """Returns the additive mask, which all layers with the same window share."""
        if (window, repeats) not in self._masks:
            visible_Q_K = self._visible_Q_K
            if window is not None:
                visible_Q_K = visible_Q_K & (self._distance_Q_K < window)
            additive_Q_K = torch.where(torch.from_numpy(visible_Q_K), 0.0, -torch.inf)
            self._masks[window, repeats] = additive_Q_K.to(like).repeat(repeats, 1)
        return self._masks[window, repeats]


@dataclass(frozen=True)
class Chain:
    """Queries that follow one another, and are the last of their keys. They must all fit in any sliding window."""

    size: int
    keys_K: Tensor

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float | None) -> Tensor:
        """Returns the attention's output, from the causal kernel, which needs no mask and only linear memory."""
        ancestors = len(self.keys_K) - self.size
        padded_queries = torch.nn.functional.pad(queries, (0, 0, ancestors, 0))  # Zeros stand in for the ancestors.
        repeats = queries.shape[1] // keys.shape[1]
        keys = keys.repeat_interleave(repeats, 1)
        values = values.repeat_interleave(repeats, 1)
        output = scaled_dot_product_attention(padded_queries, keys, values, is_causal=True, scale=scale)
        return output[:, :, ancestors:]


KvStore = Callable[[tuple[int, str], Tensor], Tensor]
"""Takes a layer's new keys or values, and returns the whole table that the blocks' `keys_K` index."""


@dataclass(frozen=True)
class _TreePlan:
    """What every attention layer of one forward pass needs to know."""

    blocks: Sequence[Block | Chain]
    windows: Sequence[int | None]
    store: KvStore


def tree_hidden(
    model: BaseModel,
    tokens_Q: Tensor,
    positions_Q: Tensor,
    blocks: Sequence[Block | Chain],
    images: ImageInputs | None,
    store: KvStore = lambda _, new: new,
) -> Tensor:
    """Returns the last hidden state of each token, with attention as the blocks describe it."""
    unused_mask = torch.zeros(1, 1, 1, 1, device=model.device)  # Given a 4D mask, transformers builds none.
    plan = _TreePlan(blocks, model.windows or [], store)
    hidden_1_Q_H = model.hidden(
        tokens_Q[None], images, position_ids=positions_Q[None], attention_mask=unused_mask, tree_plan=plan
    )
    return hidden_1_Q_H[0]


@torch.no_grad()
def enable_tree_attention(model: BaseModel, run_branches: Callable[[list[int], list[int]], Tensor]) -> bool:
    """Switches the model to tree attention if that passes a trial, and returns whether it did.

    `run_branches` takes two sequences with a common prefix, and returns the hidden state of each one's last token.
    """
    if model.windows is None:
        return False
    tokens = model.trial_tokens(24).tolist()
    branches = (tokens[:16], tokens[:4] + tokens[16:])
    expected = [model.hidden(torch.tensor([branch], device=model.device))[0, -1] for branch in branches]
    previous_implementation = model.body.config._attn_implementation
    model.body.set_attn_implementation(_IMPLEMENTATION)
    try:
        if model.agree(run_branches(*branches), torch.stack(expected)):
            return True
    except Exception:  # A model can break the interface's conventions in any way.
        log.debug("Tree attention failed its trial.", exc_info=True)
    model.body.set_attn_implementation(previous_implementation)
    return False


def _tree_attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface. A pass that has no plan gets ordinary attention."""
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("more than plain attention")
    plan: _TreePlan | None = options.get("tree_plan")
    if plan is None:
        return _sdpa(layer, query, key, value, attention_mask, **options)[0], None
    window = plan.windows[layer.layer_idx]
    if (options.get("sliding_window") or None) != window:  # The trial is too short to show a wrong window.
        raise NotImplementedError("the layer and the model's config name different windows")

    all_keys = plan.store((layer.layer_idx, "keys"), key[0].transpose(0, 1))
    all_values = plan.store((layer.layer_idx, "values"), value[0].transpose(0, 1))
    queries_by_block = query.split([block.size for block in plan.blocks], dim=2)
    outputs = []
    for block, queries in zip(plan.blocks, queries_by_block, strict=True):
        keys = all_keys.index_select(0, block.keys_K).transpose(0, 1)[None]
        values = all_values.index_select(0, block.keys_K).transpose(0, 1)[None]
        output = block.attend(queries, keys, values, window, options.get("scaling"))
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


_sdpa = transformers.AttentionInterface()["sdpa"]
transformers.AttentionInterface.register(_IMPLEMENTATION, _tree_attention)
transformers.AttentionMaskInterface.register(_IMPLEMENTATION, transformers.AttentionMaskInterface()["sdpa"])
