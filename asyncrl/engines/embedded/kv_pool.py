"""The memory of the KV cache: a pool of slots that each hold one token. A sequence is any list of slots.

Shape suffixes: Q is the tokens being computed, K the cached tokens that they attend to, S the sequences, H the
key-value heads, and D a head's size.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.images.chunks import images_in
from asyncrl.models.attention import Block, Window
from asyncrl.models.base import BaseModel
from asyncrl.models.recurrence import Recurrence
from asyncrl.models.routing import Routing
from asyncrl.models.tree_pass import Tree, tree_hidden
from asyncrl.models.vision import ImageInputs
from asyncrl.types import Routes

# Within an attention block every query is scored against every key, even those of other sequences. That waste costs a
# GPU less than launching more kernels would.
_CPU_SEQUENCES_PER_BLOCK = 8
_GPU_SEQUENCES_PER_BLOCK = 64


class Query(NamedTuple):
    """A token to compute: the one at `position` in the sequence whose slots are `path`."""

    token: int
    position: int
    path: Sequence[int]
    shift: int = 0  # What the images before the token add to its rotary position.

    @property
    def slot(self) -> int:
        return self.path[self.position]

    @property
    def parent_slot(self) -> int | None:
        return self.path[self.position - 1] if self.position else None


class KVPool:
    """Holds every layer's keys and values. It grows on demand, and takes its shapes from what the model stores."""

    def __init__(self, model: BaseModel) -> None:
        self._model = model
        self._tensors: dict[tuple[int, str], Tensor] = {}  # By layer, and "keys" or "values".
        self._routes: Routes | None = None  # By slot, for a mixture of experts.

    def forward(self, pool_size: int, queries: Sequence[Query], recurrence: Recurrence | None) -> Tensor:
        """Returns the queries' hidden states, and stores their keys and values. The pool needs `pool_size` slots."""
        device = self._model.device
        blocks = {window: _attention_blocks(queries, window, device) for window in self._model.layout.distinct_windows}
        columns = [(query.token, query.position, query.slot) for query in queries]
        tokens_Q, positions_Q, slots_Q = torch.tensor(columns, device=device).T.contiguous()

        images = images_in(query.token for query in queries)
        shifts_1_Q = np.array([[query.shift for query in queries]])
        image_inputs = ImageInputs(images, shifts_1_Q) if images or shifts_1_Q.any() else None

        tree = Tree(positions_Q, blocks, recurrence, partial(self._store, pool_size, slots_Q))
        routing = Routing()
        hidden_Q_H = tree_hidden(self._model, tokens_Q, tree, image_inputs, routing)
        routes = routing.own_routes()
        if routes is not None:
            self._store_routes(pool_size, [query.slot for query in queries], routes)
        return hidden_Q_H

    def routes(self, slots: Sequence[int]) -> Routes | None:
        """Returns the experts that the tokens in these slots were sent to, or None for a dense model."""
        return None if self._routes is None else self._routes[np.asarray(slots)]

    def _store_routes(self, pool_size: int, slots: list[int], routes: Routes) -> None:
        stored = routes[:0] if self._routes is None else self._routes
        if len(stored) < pool_size:
            added_rows = pool_size * 3 // 2 - len(stored)
            stored = np.pad(stored, ((0, added_rows), (0, 0), (0, 0)))
        stored[slots] = routes
        self._routes = stored

    def _store(self, pool_size: int, slots_Q: Tensor, name: tuple[int, str], states_Q_H_D: Tensor) -> Tensor:
        """Writes one layer's new keys or values to their slots, and returns that layer's whole pool."""
        tensor = self._tensors.get(name, states_Q_H_D[:0])
        if len(tensor) < pool_size:
            grown = tensor.new_empty(pool_size * 3 // 2, *tensor.shape[1:])
            grown[: len(tensor)] = tensor
            tensor = grown
            self._tensors[name] = grown
        return tensor.index_copy_(0, slots_Q, states_Q_H_D)


def _attention_blocks(queries: Sequence[Query], window: Window | None, device: torch.device) -> list[Block]:
    """Splits the queries into blocks of a few sequences each. A sequence's queries must be adjacent."""
    sequences = [list(group) for _, group in groupby(queries, key=lambda query: id(query.path))]
    per_block = _CPU_SEQUENCES_PER_BLOCK if device.type == "cpu" else _GPU_SEQUENCES_PER_BLOCK
    starts = range(0, len(sequences), per_block)
    return [_attention_block(sequences[start : start + per_block], window, device) for start in starts]


def _attention_block(sequences: Sequence[Sequence[Query]], window: Window | None, device: torch.device) -> Block:
    """Returns the block for these sequences' queries. Its keys are the slots that any of them sees, each read once."""
    counts_S = [len(queries) for queries in sequences]
    positions_Q = np.array([query.position for queries in sequences for query in queries])
    first_visible_Q = window.first_visible(positions_Q) if window else np.zeros_like(positions_Q)
    starts_S = first_visible_Q[np.cumsum([0, *counts_S[:-1]])].tolist()

    paths = []
    for queries, start in zip(sequences, starts_S, strict=True):
        last = queries[-1]
        paths.append(np.asarray(last.path[start : last.position + 1]))
    slots_K = np.unique(np.concatenate(paths))
    positions_K = np.empty_like(slots_K)
    on_path_S_K = np.zeros((len(sequences), len(slots_K)), bool)
    for on_path_K, path, start in zip(on_path_S_K, paths, starts_S, strict=True):
        columns = np.searchsorted(slots_K, path)
        on_path_K[columns] = True
        positions_K[columns] = start + np.arange(len(path))

    is_in_range_Q_K = (first_visible_Q[:, None] <= positions_K) & (positions_K <= positions_Q[:, None])
    return Block(slots_K, on_path_S_K.repeat(counts_S, axis=0) & is_in_range_Q_K, device)
