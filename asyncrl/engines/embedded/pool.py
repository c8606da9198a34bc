"""A pool of cached keys and values, in which a sequence is any list of slots."""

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
from asyncrl.models.vision import Seen


class Query(NamedTuple):
    """A token to compute: the one at `position` of the sequence whose slots are `path`."""

    token: int
    position: int
    path: Sequence[int]
    shift: int = 0  # of its rotary position, by the images before it


class Pool:
    """It grows on demand, and learns its shapes from the model."""

    def __init__(self, network: BaseModel) -> None:
        self._network = network
        self._tensors: dict[tuple[int, str], Tensor] = {}

    def forward(self, size: int, queries: Sequence[Query]) -> Tensor:
        """The queries' hidden states. Their keys and values are left in the pool, which has `size` slots."""
        device = self._network.device
        runs = [list(run) for _, run in groupby(queries, key=lambda query: id(query.path))]
        # Within a block each query is scored against every key; a GPU would rather do that than launch more kernels.
        width = 8 if device.type == "cpu" else 64
        blocks = [_block(runs[start : start + width], device) for start in range(0, len(runs), width)]
        columns = [(query.token, query.position, query.path[query.position]) for query in queries]
        tokens_Q, positions_Q, slots_Q = torch.tensor(columns, device=device).T.contiguous()
        images, shifts_1_Q = images_in(q.token for q in queries), np.array([[query.shift for query in queries]])
        seen = Seen(images, shifts_1_Q) if images or shifts_1_Q.any() else None
        return tree_hidden(self._network, tokens_Q, positions_Q, blocks, seen, partial(self._store, size, slots_Q))

    def _store(self, size: int, slots_Q: Tensor, name: tuple[int, str], states_Q_H_D: Tensor) -> Tensor:
        tensor = self._tensors.get(name, states_Q_H_D[:0])
        if len(tensor) < size:
            grown = tensor.new_empty(size * 3 // 2, *tensor.shape[1:])
            grown[: len(tensor)] = tensor
            tensor = self._tensors[name] = grown
        return tensor.index_copy_(0, slots_Q, states_Q_H_D)


def _block(runs: Sequence[Sequence[Query]], device: torch.device) -> Block:
    """The queries of a few sequences, and the union of their slots: a prompt that they share is read once."""
    paths = [np.asarray(run[-1].path[: run[-1].position + 1]) for run in runs]
    slots_K = np.unique(np.concatenate(paths))
    positions_K = np.empty_like(slots_K)
    on_path_R_K = np.zeros((len(runs), len(slots_K)), bool)
    for on_path_K, path in zip(on_path_R_K, paths, strict=True):
        columns = np.searchsorted(slots_K, path)
        on_path_K[columns] = True
        positions_K[columns] = np.arange(len(path))
    distance_Q_K = np.array([query.position for run in runs for query in run])[:, None] - positions_K
    visible_Q_K = on_path_R_K.repeat([len(run) for run in runs], axis=0) & (distance_Q_K >= 0)
    return Block(slots_K, visible_Q_K, distance_Q_K, device)
