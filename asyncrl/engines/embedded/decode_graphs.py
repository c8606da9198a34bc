"""Runs decode steps as CUDA graphs. Without them, a GPU waits for the host to launch a thousand small kernels.

A graph has fixed shapes and addresses. So a step is padded to one of a few shapes, and its inputs and its adapter are
copied into the graph's own tensors. A padding row repeats the last real one, and so stores the same keys again.

Shape suffixes: Q is the step's tokens, B those with their padding, and K the keys that a row reads.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.engines.embedded.cached_attention import GPU_BLOCK_KEYS, Run
from asyncrl.engines.embedded.cuda_graphs import Compute, GraphRecorder
from asyncrl.engines.embedded.lora import LoraSwitch, LoraWeights
from asyncrl.models.attention import Block, Blocks, Window, first_visible
from asyncrl.models.base import BaseModel
from asyncrl.models.device import upload
from asyncrl.models.fast_paths import FastPath
from asyncrl.models.tree_pass import Tree, tree_hidden
from asyncrl.runtime.errors import first_line
from asyncrl.types import Indices

Store = Callable[[Tensor, tuple[int, str], Tensor], Tensor]
"""A `KvStore` whose first argument is the slots to write."""

_MIN_ROWS = 8
_MIN_KEYS = 256
_MAX_PADDED_KEYS = 1 << 19  # Beyond about this, the padding would cost the GPU more time than a graph saves.
_MAX_ADAPTER_FORMS = 4  # Each form, which is a choice of layers and ranks, keeps a copy of an adapter on the GPU.
_PLAIN_STEPS_AFTER_NO_MEMORY = 1000


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Compute


class DecodeGraphs:
    """The graphs of one KV pool, for a model that has neither experts nor recurrent layers."""

    def __init__(self, model: BaseModel, switch: LoraSwitch) -> None:
        self._model = model
        self._switch = switch
        self._windows = list(model.layout.distinct_windows)
        self._recorder: GraphRecorder | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._adapter = _FixedAdapter()
        self._plain_steps_left = 0

    def clear(self) -> None:
        """Frees every graph and every copy of an adapter. The pool calls this when it moves in memory."""
        self._graphs.clear()
        self._recorder = None
        self._adapter = _FixedAdapter()

    def forward(self, runs: Sequence[Run], columns_3_Q: Indices, store: Store) -> Tensor | None:
        """Returns the hidden states of runs that have one query each, or None if no graph suits the step.

        `columns_3_Q` holds each query's token, position and slot.
        """
        weights = self._switch.only_adapter()
        if weights is None or FastPath.DECODE_GRAPHS not in self._model.fast_paths:
            return None
        if self._plain_steps_left:
            self._plain_steps_left -= 1
            return None
        if self._adapter.form_count > _MAX_ADAPTER_FORMS:
            self.clear()
        try:
            return self._replay(runs, columns_3_Q, weights, store)
        except torch.OutOfMemoryError:
            self._plain_steps_left = _PLAIN_STEPS_AFTER_NO_MEMORY
        except RuntimeError as error:
            self._model.fast_paths.switch_off(FastPath.DECODE_GRAPHS, f"is off ({first_line(error)})")
        self.clear()
        return None

    def _replay(self, runs: Sequence[Run], columns_3_Q: Indices, weights: LoraWeights, store: Store) -> Tensor | None:
        positions_Q = columns_3_Q[1]
        rows = _padded_size(len(runs), _MIN_ROWS)
        counts_by_window = [positions_Q - first_visible(positions_Q, window) + 1 for window in self._windows]
        widths = [_padded_size(int(counts_Q.max()), _MIN_KEYS) for counts_Q in counts_by_window]
        if rows * max(widths) > _MAX_PADDED_KEYS:
            return None

        arrays = [columns_3_Q.T]
        for counts_Q, width in zip(counts_by_window, widths, strict=True):
            arrays += [counts_Q[:, None], _last_slots(runs, counts_Q.tolist(), width)]
        real_row_B = np.arange(rows).clip(max=len(runs) - 1)
        inputs = [upload(array[real_row_B], self._model.device) for array in arrays]

        shape = (self._adapter.load(weights), rows, *widths)
        if shape not in self._graphs:
            self._graphs[shape] = self._record(inputs, store)
        graph = self._graphs[shape]
        for own, given in zip(graph.inputs, inputs, strict=True):
            own.copy_(given)
        return graph.replay()[: len(runs)]

    def _record(self, inputs: list[Tensor], store: Store) -> _Graph:
        """Returns a graph that keeps `inputs` as its own."""
        self._recorder = self._recorder or GraphRecorder(self._model.device)
        with self._switch.using(self._adapter.weights):
            return _Graph(inputs, self._recorder.record(partial(self._compute, inputs, store)))

    def _compute(self, inputs: list[Tensor], store: Store) -> Tensor:
        columns_B_3, *keys = inputs
        tokens_B, positions_B, slots_B = columns_B_3.T.contiguous()
        attention: dict[Window | None, Blocks] = {}
        for window, counts_B_1, slots_B_K in zip(self._windows, keys[::2], keys[1::2], strict=True):
            attention[window] = _row_attention(counts_B_1, slots_B_K)
        return tree_hidden(self._model, tokens_B, Tree(positions_B, attention, None, partial(store, slots_B)), None)


class _FixedAdapter:
    """Holds the adapter in use at fixed addresses. Adapters with the same layers and ranks share those."""

    def __init__(self) -> None:
        self.weights = LoraWeights()
        self._source: LoraWeights | None = None
        self._form: Hashable = ()
        self._by_form: dict[Hashable, LoraWeights] = {}

    @property
    def form_count(self) -> int:
        return len(self._by_form)

    def load(self, source: LoraWeights) -> Hashable:
        """Makes `weights` equal to `source`, and returns what identifies their addresses."""
        if source is self._source:
            return self._form
        self._source = source
        self._form = frozenset((name, len(up)) for name, (_, up) in source.linear.items())
        if self._form not in self._by_form:
            empty = {name: (torch.empty_like(down), torch.empty_like(up)) for name, (down, up) in source.linear.items()}
            self._by_form[self._form] = LoraWeights(empty)
        self.weights = self._by_form[self._form]
        if source.linear:
            own = [matrix for name in source.linear for matrix in self.weights.linear[name]]
            torch._foreach_copy_(own, [matrix for pair in source.linear.values() for matrix in pair])
        return self._form


def _padded_size(size: int, least: int) -> int:
    """Rounds up to a power of two."""
    return max(least, 1 << (size - 1).bit_length())


def _last_slots(runs: Sequence[Run], counts: Sequence[int], width: int) -> np.ndarray:
    """Returns a row for each run, with its last `count` slots up to its query's own."""
    slots_Q_K = np.empty((len(runs), width), np.int32)
    for slots_K, run, count in zip(slots_Q_K, runs, counts, strict=True):
        end = int(run.positions_Q[0]) + 1
        slots_K[:count] = run.path[end - count : end]
        slots_K[count:] = run.path[end - 1]  # An unused slot could hold NaN, which no mask hides.
    return slots_Q_K


def _row_attention(counts_B_1: Tensor, slots_B_K: Tensor) -> Blocks:
    """Returns the attention in which each row sees its first `count` slots."""
    width = slots_B_K.shape[1]
    visible_B_1_K = (torch.arange(width, device=slots_B_K.device) < counts_B_1)[:, None]
    block_rows = max(1, GPU_BLOCK_KEYS // width)
    return Blocks(list(map(Block, slots_B_K.split(block_rows), visible_B_1_K.split(block_rows))))
