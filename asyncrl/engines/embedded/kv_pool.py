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
from asyncrl.models.attention import Block, tree_hidden
from asyncrl.models.base import BaseModel
from asyncrl.models.vision import ImageInputs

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


class KVPool:
    """Holds every layer's keys and values. It grows on demand, and takes its shapes from what the model stores."""

    def __init__(self, model: BaseModel) -> None:
        self._model = model
        self._tensors: dict[tuple[int, str], Tensor] = {}  # By layer, and "keys" or "values".

    def forward(self, pool_size: int, queries: Sequence[Query]) -> Tensor:
        """Returns the queries' hidden states, and stores their keys and values. The pool needs `pool_size` slots."""
        device = self._model.device
        blocks = _attention_blocks(queries, device)
        columns = [(query.token, query.position, query.path[query.position]) for query in queries]
        tokens_Q, positions_Q, slots_Q = torch.tensor(columns, device=device).T.contiguous()

        images = images_in(query.token for query in queries)
        shifts_1_Q = np.array([[query.shift for query in queries]])
        image_inputs = ImageInputs(images, shifts_1_Q) if images or shifts_1_Q.any() else None

        store = partial(self._store, pool_size, slots_Q)
        return tree_hidden(self._model, tokens_Q, positions_Q, blocks, image_inputs, store)

    def _store(self, pool_size: int, slots_Q: Tensor, name: tuple[int, str], states_Q_H_D: Tensor) -> Tensor:
        """Writes one layer's new keys or values to their slots, and returns that layer's whole pool."""
        tensor = self._tensors.get(name, states_Q_H_D[:0])
        if len(tensor) < pool_size:
            grown = tensor.new_empty(pool_size * 3 // 2, *tensor.shape[1:])
            grown[: len(tensor)] = tensor
            tensor = grown
            self._tensors[name] = grown
        return tensor.index_copy_(0, slots_Q, states_Q_H_D)


def _attention_blocks(queries: Sequence[Query], device: torch.device) -> list[Block]:
    """Splits the queries into blocks of a few sequences each. A sequence's queries must be adjacent."""
    sequences = [list(group) for _, group in groupby(queries, key=lambda query: id(query.path))]
    per_block = _CPU_SEQUENCES_PER_BLOCK if device.type == "cpu" else _GPU_SEQUENCES_PER_BLOCK
    starts = range(0, len(sequences), per_block)
    return [_attention_block(sequences[start : start + per_block], device) for start in starts]


def _attention_block(sequences: Sequence[Sequence[Query]], device: torch.device) -> Block:
    """Returns the block for these sequences' queries. Its keys are the union of their slots, each read only once."""
    last_queries = [queries[-1] for queries in sequences]
    paths = [np.asarray(last.path[: last.position + 1]) for last in last_queries]
    slots_K = np.unique(np.concatenate(paths))
    positions_K = np.empty_like(slots_K)
    on_path_S_K = np.zeros((len(sequences), len(slots_K)), bool)
    for on_path_K, path in zip(on_path_S_K, paths, strict=True):
        columns = np.searchsorted(slots_K, path)
        on_path_K[columns] = True
        positions_K[columns] = np.arange(len(path))

    positions_Q = np.array([query.position for queries in sequences for query in queries])
    distance_Q_K = positions_Q[:, None] - positions_K
    on_path_Q_K = on_path_S_K.repeat([len(queries) for queries in sequences], axis=0)
    visible_Q_K = on_path_Q_K & (distance_Q_K >= 0)
    return Block(slots_K, visible_Q_K, distance_Q_K, device)
