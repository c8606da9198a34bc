"""Attention in a prefix tree, for the sampler and the learner: each block of queries reads only the keys it may see.

It plugs into transformers' attention interface, so the rest of each model family's code runs as it is.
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
from asyncrl.models.vision import Seen

log = logging.getLogger(__name__)

_NAME = "asyncrl_tree"
_ALIGNMENT = 16  # a GPU's kernel would copy a mask of any other width, in every layer


class Block:
    """Some consecutive queries, and the keys that any of them sees. A distance is a difference of positions."""

    def __init__(
        self,
        keys_K: NDArray[np.int64],
        visible_Q_K: NDArray[np.bool],
        distance_Q_K: NDArray[np.int64],
        on: torch.device,
    ) -> None:
        padding = 0, -len(keys_K) % _ALIGNMENT
        if on.type != "cpu":
            keys_K = np.pad(keys_K, padding, "edge")
            visible_Q_K = np.pad(visible_Q_K, ((0, 0), padding))
            distance_Q_K = np.pad(distance_Q_K, ((0, 0), padding))
        self.size, self.keys_K = len(visible_Q_K), torch.from_numpy(keys_K).to(on)
        self._visible_Q_K, self._distance_Q_K = visible_Q_K, distance_Q_K
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float | None) -> Tensor:
        """Heads that share keys are stacked as more queries, so that the keys need not be repeated."""
        heads, shared_heads = queries.shape[1], keys.shape[1]
        stacked, mask = (
            queries.reshape(1, shared_heads, -1, queries.shape[-1]),
            self._mask(window, heads // shared_heads, queries),
        )
        return scaled_dot_product_attention(stacked, keys, values, mask, scale=scale).reshape(1, heads, self.size, -1)

    def _mask(self, window: int | None, repeats: int, like: Tensor) -> Tensor:
        if (window, repeats) not in self._masks:
            visible = self._visible_Q_K if window is None else self._visible_Q_K & (self._distance_Q_K < window)
            additive = torch.where(torch.from_numpy(visible), 0.0, -torch.inf)
            self._masks[window, repeats] = additive.to(like).repeat(repeats, 1)
        return self._masks[window, repeats]


@dataclass(frozen=True)
class Chain:
    """Queries that follow one another, and are the last of their keys. No window may reach into them."""

    size: int
    keys_K: Tensor

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float | None) -> Tensor:
        """Blank queries stand in for the ancestors, so the causal kernel serves, with no mask and in linear memory."""
        padded = torch.nn.functional.pad(queries, (0, 0, len(self.keys_K) - self.size, 0))
        keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
        return scaled_dot_product_attention(padded, keys, values, is_causal=True, scale=scale)[:, :, -self.size :]


Store = Callable[[tuple[int, str], Tensor], Tensor]
"""Takes a layer's new keys or values, and gives all that the blocks' numbers refer to."""


@dataclass(frozen=True)
class _Plan:
    blocks: Sequence[Block | Chain]
    windows: Sequence[int | None]
    store: Store


def tree_hidden(
    network: BaseModel,
    tokens_Q: Tensor,
    positions_Q: Tensor,
    blocks: Sequence[Block | Chain],
    seen: Seen | None,
    store: Store = lambda _, new: new,
) -> Tensor:
    unread = torch.zeros(1, 1, 1, 1, device=network.device)  # given a 4D mask, transformers builds none
    plan = _Plan(blocks, network.windows or [], store)
    return network.hidden(tokens_Q[None], seen, position_ids=positions_Q[None], attention_mask=unread, tree_plan=plan)[
        0
    ]


@torch.no_grad()
def adopt_trees(network: BaseModel, ours: Callable[[list[int], list[int]], Tensor]) -> bool:
    """Use this attention, if with it `ours` gives the last hidden states of two branches as the model itself does."""
    if network.windows is None:
        return False
    tokens = network.trial_tokens(24).tolist()
    branches = tokens[:16], tokens[:4] + tokens[16:]
    expected = torch.stack([network.hidden(torch.tensor([path], device=network.device))[0, -1] for path in branches])
    own_attention = network.body.config._attn_implementation
    network.body.set_attn_implementation(_NAME)
    try:
        if network.agree(ours(*branches), expected):
            return True
    except Exception:  # a model can break the interface's conventions in any way
        log.debug("Tree attention failed its trial.", exc_info=True)
    network.body.set_attn_implementation(own_attention)
    return False


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("more than plain attention")
    plan: _Plan | None = options.get("tree_plan")
    if plan is None:
        return _plain(layer, query, key, value, attention_mask, **options)[0], None
    window = plan.windows[layer.layer_idx]
    if (options.get("sliding_window") or None) != window:  # the trial is too short to feel a window
        raise NotImplementedError("the layer and the model's config name different windows")
    keys = plan.store((layer.layer_idx, "keys"), key[0].transpose(0, 1))
    values = plan.store((layer.layer_idx, "values"), value[0].transpose(0, 1))
    outputs = []
    for block, queries in zip(plan.blocks, query.split([block.size for block in plan.blocks], dim=2), strict=True):
        seen_keys, seen_values = (each.index_select(0, block.keys_K).transpose(0, 1)[None] for each in (keys, values))
        outputs.append(block.attend(queries, seen_keys, seen_values, window, options.get("scaling")).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


_plain = transformers.AttentionInterface()["sdpa"]
transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, transformers.AttentionMaskInterface()["sdpa"])
