"""Attention over a pool of cached keys and values in which a sequence is any list of slots.

It plugs into transformers' attention interface, so the rest of each model family's code runs as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from asyncrl.models.network import Network

NAME = "asyncrl_tree"


class Query(NamedTuple):
    """A token to compute: the one at `position` of the sequence whose slots are `path`."""

    token: int
    position: int
    path: Sequence[int]


class Pool:
    """Keys and values by slot, for each layer. It grows on demand, and learns its shapes from the model."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[int, str], Tensor] = {}

    def store(self, name: tuple[int, str], slots_Q: Tensor, states_1_H_Q_D: Tensor, size: int) -> Tensor:
        states_Q_H_D = states_1_H_Q_D[0].transpose(0, 1)
        tensor = self._tensors.get(name, states_Q_H_D[:0])
        if len(tensor) < size:
            tensor = torch.cat([tensor, tensor.new_empty(size * 3 // 2 - len(tensor), *tensor.shape[1:])])
            self._tensors[name] = tensor
        return tensor.index_copy_(0, slots_Q, states_Q_H_D)


class Block:
    """The queries of a few sequences, and the union of their slots: a prompt that they share is read once."""

    def __init__(self, runs: Sequence[Sequence[Query]], network: Network) -> None:
        paths = [np.asarray(run[-1].path[: run[-1].position + 1]) for run in runs]
        slots_K = np.unique(np.concatenate(paths))
        positions_K = np.empty_like(slots_K)
        on_path_R_K = np.zeros((len(runs), len(slots_K)), bool)
        for on_path_K, path in zip(on_path_R_K, paths, strict=True):
            columns = np.searchsorted(slots_K, path)
            on_path_K[columns] = True
            positions_K[columns] = np.arange(len(path))
        positions_Q = np.array([query.position for run in runs for query in run])
        self.size = len(positions_Q)
        self.slots_K = torch.from_numpy(slots_K).to(network.device)
        self._distance_Q_K = positions_Q[:, None] - positions_K
        self._visible_Q_K = on_path_R_K.repeat([len(run) for run in runs], axis=0) & (self._distance_Q_K >= 0)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def mask(self, window: int | None, repeats: int, like: Tensor) -> Tensor:
        if (window, repeats) not in self._masks:
            visible = self._visible_Q_K if window is None else self._visible_Q_K & (self._distance_Q_K < window)
            additive = torch.where(torch.from_numpy(visible), 0.0, -torch.inf)
            self._masks[window, repeats] = additive.to(like).repeat(repeats, 1)
        return self._masks[window, repeats]


@dataclass
class Pass:
    """What the attention layers need to know of one forward pass."""

    pool: Pool
    size: int
    slots_Q: Tensor
    blocks: list[Block]
    windows: list[int | None]


def forward(network: Network, pool: Pool, size: int, queries: Sequence[Query]) -> Tensor:
    """The queries' hidden states. Their keys and values are left in the pool, which has `size` slots."""
    runs = [list(run) for _, run in groupby(queries, key=lambda query: id(query.path))]
    # Within a block each query is scored against every key; a GPU would rather do that than launch more kernels.
    width = 8 if network.device.type == "cpu" else 64
    blocks = [Block(runs[start : start + width], network) for start in range(0, len(runs), width)]
    columns = [(query.token, query.position, query.path[query.position]) for query in queries]
    tokens_Q, positions_Q, slots_Q = torch.tensor(columns, device=network.device).T.contiguous()
    plan = Pass(pool, size, slots_Q, blocks, network.windows or [])
    return network.hidden(tokens_Q[None], position_ids=positions_Q[None], tree_pass=plan)[0]


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("more than plain attention")
    plan: Pass = options["tree_pass"]
    keys = plan.pool.store((layer.layer_idx, "keys"), plan.slots_Q, key, plan.size)
    values = plan.pool.store((layer.layer_idx, "values"), plan.slots_Q, value, plan.size)
    heads, shared_heads = query.shape[1], key.shape[1]
    outputs = []
    for block, queries in zip(plan.blocks, query.split([block.size for block in plan.blocks], dim=2), strict=True):
        # Heads that share keys are stacked as more queries, so that the keys need not be repeated.
        output = scaled_dot_product_attention(
            queries.reshape(1, shared_heads, -1, query.shape[-1]),
            keys.index_select(0, block.slots_K).transpose(0, 1)[None],
            values.index_select(0, block.slots_K).transpose(0, 1)[None],
            attn_mask=block.mask(plan.windows[layer.layer_idx], heads // shared_heads, query),
            scale=options.get("scaling"),
        )
        outputs.append(output.reshape(1, heads, block.size, -1).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


transformers.AttentionInterface.register(NAME, _attend)
