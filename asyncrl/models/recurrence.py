"""Runs the two operations of a recurrent layer, a short convolution and a scan, over a prefix tree.

The tree is cut into segments, which are runs of tokens that do not branch. A segment starts from the state in which
its parent ended, so a shared prefix is computed once and gets the gradient of all its branches.

Shape suffixes: Q is the tokens of a forward pass, R its roots (tokens whose parent is not in the pass), C the channels
of a convolution, B a batch of segments, and T the tokens of a padded segment.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.device import upload
from asyncrl.types import Indices

NO_PARENT = -1
_MIN_PADDED_LENGTH = 64  # A scan works in chunks of this size anyway, so shorter segments may all share a batch.

Scan: TypeAlias = Callable[..., tuple[Tensor, Tensor]]
"""Takes a batch's initial states and its inputs, and returns its outputs and final states.

The inputs are padded on the right with zeros, and a token whose inputs are all zero must leave the state as it is.
"""


class StateStore(Protocol):
    """Where a sampler keeps states between forward passes. A state is named by its layer and its kind."""

    @property
    def saved_tokens(self) -> Indices:
        """The tokens after which the state is to be saved."""

    def load(self, name: tuple[int, str], zero_state: Tensor) -> Tensor:
        """Returns the state before each root. `zero_state` is that before a sequence's first token."""

    def save(self, name: tuple[int, str], states: Tensor) -> None:
        """Takes the state after each of `saved_tokens`."""


class _Batch(NamedTuple):
    """Segments that are scanned together. None of them is an ancestor of another."""

    tokens_B_T: Tensor  # Padding has the index Q.
    initial_states_B: Tensor  # These index the roots' states, followed by the final states of earlier batches.


class _Schedule(NamedTuple):
    batches: list[_Batch]
    outputs_Q: Tensor  # Where each token is among all batches' outputs, end to end.
    saved_states: Tensor


class Recurrence:
    """The shape of one forward pass's tree. A parent comes before its children, and a root's parent is `NO_PARENT`.

    Without a `store`, every root is the first token of its sequence.
    """

    def __init__(self, parents_Q: Indices, device: torch.device, store: StateStore | None = None) -> None:
        self._parents_Q = parents_Q
        self._roots_R = np.flatnonzero(parents_Q == NO_PARENT)
        self._device = device
        self._store = store
        self._saved_tokens = store.saved_tokens if store else np.zeros(0, np.int64)
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}  # By kernel size.

    def convolve(self, layer: int, convolution: Any, inputs_Q_C: Tensor) -> Tensor:
        """Applies a causal depthwise `Conv1d`, in which the inputs before a token are those of its ancestors."""
        kernel_C_W = convolution.weight[:, 0]
        channels, width = kernel_C_W.shape
        name = (layer, "convolution")
        earlier_inputs = self._initial_states(name, inputs_Q_C.new_zeros(width - 1, channels))
        all_inputs = torch.cat([earlier_inputs.flatten(0, 1), inputs_Q_C])
        windows_Q_W, saved_windows = self._convolution_windows(width)
        if self._store:
            self._store.save(name, all_inputs[saved_windows])

        outputs_Q_C = torch.zeros_like(inputs_Q_C, dtype=torch.float32)
        for offset in range(width):
            outputs_Q_C = outputs_Q_C + _rows(all_inputs, windows_Q_W[:, offset]) * kernel_C_W[:, offset].float()
        if convolution.bias is not None:
            outputs_Q_C = outputs_Q_C + convolution.bias
        return outputs_Q_C.to(inputs_Q_C.dtype)

    def scan(self, layer: int, scan: Scan, inputs: Sequence[Tensor], state_shape: Sequence[int]) -> Tensor:
        """Runs `scan` over every path of the tree, with a float32 state. Each input has one row for each token."""
        name = (layer, "scan")
        states = self._initial_states(name, torch.zeros(state_shape, device=self._device))
        padded_inputs = [torch.cat([rows, torch.zeros_like(rows[:1])]) for rows in inputs]
        outputs = []
        for batch in self._schedule.batches:
            batch_inputs = [_rows(table, batch.tokens_B_T) for table in padded_inputs]
            batch_outputs, final_states = scan(_rows(states, batch.initial_states_B), *batch_inputs)
            outputs.append(batch_outputs.flatten(0, 1))
            states = torch.cat([states, final_states.float()])
        if self._store:
            self._store.save(name, states[self._schedule.saved_states])
        return torch.cat(outputs)[self._schedule.outputs_Q]

    def _initial_states(self, name: tuple[int, str], zero_state: Tensor) -> Tensor:
        if self._store:
            return self._store.load(name, zero_state)
        return zero_state.expand(len(self._roots_R), *zero_state.shape)

    def _convolution_windows(self, width: int) -> tuple[Tensor, Tensor]:
        """Returns the rows that each token's convolution reads, oldest first, and the rows of each state to save.

        The rows are the last `width - 1` inputs before each root, followed by the pass's own inputs.
        """
        if width not in self._windows:
            earlier_rows = len(self._roots_R) * (width - 1)
            previous_row_Q = self._parents_Q + earlier_rows
            previous_row_Q[self._roots_R] = (np.arange(len(self._roots_R)) + 1) * (width - 1) - 1
            previous_row = np.concatenate([np.arange(earlier_rows) - 1, previous_row_Q])
            columns = [np.arange(len(self._parents_Q)) + earlier_rows]
            while len(columns) < width:
                columns.insert(0, previous_row[columns[0]])
            windows_Q_W = np.column_stack(columns)
            self._windows[width] = (self._tensor(windows_Q_W), self._tensor(windows_Q_W[self._saved_tokens, 1:]))
        return self._windows[width]

    @cached_property
    def _schedule(self) -> _Schedule:
        count = len(self._parents_Q)
        state_before = {root: index for index, root in enumerate(self._roots_R.tolist())}  # By root.
        state_after: dict[int, int] = {}  # By a segment's last token.
        outputs_Q = np.empty(count, np.int64)
        output_count = 0
        batches = []
        for segments in _batch_segments(self._parents_Q, self._saved_tokens):
            width = max(len(segment) for segment in segments)
            tokens_B_T = np.full((len(segments), width), count)
            initial_states_B = []
            for tokens_T, segment in zip(tokens_B_T, segments, strict=True):
                tokens_T[: len(segment)] = segment
                outputs_Q[segment.start : segment.stop] = output_count + np.arange(len(segment))
                output_count += width
                parent = int(self._parents_Q[segment.start])
                initial_states_B.append(state_before[segment.start] if parent == NO_PARENT else state_after[parent])
                state_after[segment[-1]] = len(state_before) + len(state_after)
            batches.append(_Batch(self._tensor(tokens_B_T), self._tensor(initial_states_B)))
        saved_states = [state_after[token] for token in self._saved_tokens.tolist()]
        return _Schedule(batches, self._tensor(outputs_Q), self._tensor(saved_states))

    def _tensor(self, indices: Indices | list[int]) -> Tensor:
        return upload(indices, self._device, torch.long)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """Returns `table[indices]`. Indexing itself would sum a repeated row's gradients in an order that varies."""
    return table.index_select(0, indices.flatten()).view(*indices.shape, *table.shape[1:])


def _batch_segments(parents_Q: Indices, saved_tokens: Indices) -> Iterator[list[range]]:
    """Cuts the tree into segments, and yields them in batches, parents first.

    A segment ends wherever its state is needed: by another branch, or by the store. The segments of a batch are
    equally deep, and of so similar a length that padding at most doubles the work.
    """
    count = len(parents_Q)
    is_start = np.ones(count + 1, bool)
    is_start[1:count] = parents_Q[1:] != np.arange(count - 1)
    is_start[parents_Q[is_start[:count]] + 1] = True
    is_start[saved_tokens + 1] = True
    bounds = np.flatnonzero(is_start).tolist()
    segments = list(map(range, bounds[:-1], bounds[1:]))

    depth_after = {NO_PARENT: 0}  # By a segment's last token.
    for segment in segments:
        depth_after[segment[-1]] = depth_after[int(parents_Q[segment.start])] + 1

    def batch_key(segment: range) -> tuple[int, int]:
        length = len(segment)
        # Decode steps get a batch of their own, since a scan has a faster kernel for one token.
        length_class = 0 if length == 1 else (max(length, _MIN_PADDED_LENGTH) - 1).bit_length()
        return depth_after[segment[-1]], length_class

    for _, batch in groupby(sorted(segments, key=batch_key), key=batch_key):
        yield list(batch)
