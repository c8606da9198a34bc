"""The memory of the KV cache: a pool of slots that each hold one token. A sequence is any list of slots.

Shape suffixes: Q is the tokens being computed, H the key-value heads, and D a head's size.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from asyncrl.engines.embedded.cached_attention import Run, cached_attention
from asyncrl.engines.embedded.decode_graphs import DecodeGraphs
from asyncrl.images.chunks import images_in
from asyncrl.models.base import BaseModel
from asyncrl.models.device import upload
from asyncrl.models.recurrence import Recurrence
from asyncrl.models.routing import Routing
from asyncrl.models.tree_pass import Tree, tree_hidden
from asyncrl.models.vision import ImageInputs
from asyncrl.types import Routes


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

    def __init__(self, model: BaseModel, graphs: DecodeGraphs | None = None) -> None:
        self._model = model
        self._graphs = graphs
        self._tensors: dict[tuple[int, str], Tensor] = {}  # By layer, and "keys" or "values".
        self._routes: Routes | None = None  # By slot, for a mixture of experts.

    def forward(self, pool_size: int, queries: Sequence[Query], recurrence: Recurrence | None) -> Tensor:
        """Returns the queries' hidden states, and stores their keys and values. The pool needs `pool_size` slots."""
        device = self._model.device
        runs = _runs(queries)
        columns_4_Q = np.array([(query.token, query.position, query.slot, query.shift) for query in queries]).T
        images = images_in(query.token for query in queries)
        tokens_1_Q, _, _, shifts_1_Q = columns_4_Q[:, None]
        image_inputs = ImageInputs(images, tokens_1_Q, shifts_1_Q) if images or shifts_1_Q.any() else None

        is_plain_decode = len(runs) == len(queries) and image_inputs is None
        if self._graphs and is_plain_decode and self._has_room(pool_size):
            replayed_Q_H = self._graphs.forward(runs, columns_4_Q[:3], partial(self._store, pool_size))
            if replayed_Q_H is not None:
                return replayed_Q_H

        attention = {window: cached_attention(runs, window, device) for window in self._model.layout.distinct_windows}
        tokens_Q, positions_Q, slots_Q, _ = upload(columns_4_Q, device)
        tree = Tree(positions_Q, attention, recurrence, partial(self._store, pool_size, slots_Q))
        routing = Routing()
        hidden_Q_H = tree_hidden(self._model, tokens_Q, tree, image_inputs, routing)
        routes = routing.own_routes()
        if routes is not None:
            self._store_routes(pool_size, [query.slot for query in queries], routes)
        return hidden_Q_H

    def routes(self, slots: Sequence[int]) -> Routes | None:
        """Returns the experts that the tokens in these slots were sent to, or None for a dense model."""
        return None if self._routes is None else self._routes[np.asarray(slots)]

    def _has_room(self, pool_size: int) -> bool:
        return min(map(len, self._tensors.values()), default=0) >= pool_size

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
            if self._graphs:
                self._graphs.clear()
        return tensor.index_copy_(0, slots_Q, states_Q_H_D)


def _runs(queries: Sequence[Query]) -> list[Run]:
    """Returns each sequence's queries, which must be adjacent, as one run."""
    runs = []
    for _, group in groupby(queries, key=lambda query: id(query.path)):
        of_sequence = list(group)
        runs.append(Run(of_sequence[0].path, np.array([query.position for query in of_sequence])))
    return runs
