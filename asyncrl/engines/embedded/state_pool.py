"""The memory of recurrent layers: their states after some of the tokens of the prefix tree.

A state is far larger than a token's keys and values, so it is kept only where a sequence is likely to go on: after the
last token of each running sequence, and at a bounded number of checkpoints.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.device import upload
from asyncrl.models.recurrence import StateStore

_ZERO_ROW = 0  # It holds the state before a sequence's first token.
_MAX_CHECKPOINTS = 256
_MAX_CHECKPOINT_BYTES = 1 << 30


class StatePool:
    """Holds one row of every layer's state for each slot that has one. A slot is a token of the `KVPool`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[tuple[int, str], Tensor] = {}
        self._row_of: dict[int, int] = {}  # By slot.
        self._row_count = _ZERO_ROW + 1
        self._free_rows: list[int] = []
        self._pins = Counter[int]()  # For each slot, the number of running sequences that end there.
        self._checkpoints = OrderedDict[int, None]()  # Least recently wanted first.

    def __contains__(self, slot: int) -> bool:
        return slot in self._row_of

    def __len__(self) -> int:
        return len(self._row_of)

    def pin(self, slot: int) -> None:
        """Keeps the state after this slot until it is unpinned."""
        self._pins[slot] += 1

    def unpin(self, slot: int) -> None:
        self._pins[slot] -= 1
        if self._pins[slot] == 0:
            del self._pins[slot]

    def checkpoint(self, slot: int) -> None:
        """Keeps the state after this slot until newer checkpoints crowd it out."""
        self._checkpoints[slot] = None
        self._checkpoints.move_to_end(slot)

    def is_wanted(self, slot: int) -> bool:
        return slot in self._pins or slot in self._checkpoints

    def forget(self, slot: int) -> None:
        """Drops a slot's state, as when the slot is given to another token."""
        self._checkpoints.pop(slot, None)
        if slot in self._row_of:
            self._free_rows.append(self._row_of.pop(slot))

    def trim(self) -> None:
        """Drops the oldest checkpoints beyond the limit, and every state that is no longer wanted."""
        row_bytes = sum(tensor[0].nbytes for tensor in self._tensors.values())
        limit = min(_MAX_CHECKPOINTS, _MAX_CHECKPOINT_BYTES // max(1, row_bytes))
        while len(self._checkpoints) > limit:
            self._checkpoints.popitem(last=False)
        for slot in list(self._row_of):
            if not self.is_wanted(slot):
                self.forget(slot)

    def store_for(self, parent_slots: Iterable[int | None], saved_slots: dict[int, int]) -> StateStore:
        """Returns the store of one forward pass.

        `parent_slots` has the slot before each of the pass's roots, or None where a sequence begins. `saved_slots` has
        the slot of each token whose state is to be kept, by the token's index in the pass.
        """
        loaded_rows = [_ZERO_ROW if slot is None else self._row_of[slot] for slot in parent_slots]
        saved_rows = [self._row_for(slot) for slot in saved_slots.values()]
        return _PassStore(self, self._indices(loaded_rows), self._indices(saved_rows), list(saved_slots))

    def tensor(self, name: tuple[int, str], like: Tensor) -> Tensor:
        """Returns all rows of one state, of which `like` is an example. It grows on demand."""
        tensor = self._tensors.get(name, like[None][:0])
        if len(tensor) < self._row_count:
            grown = like.new_zeros(self._row_count * 3 // 2, *like.shape)
            grown[: len(tensor)] = tensor
            self._tensors[name] = grown
        return self._tensors[name]

    def _row_for(self, slot: int) -> int:
        if slot not in self._row_of:
            if not self._free_rows:
                self._free_rows.append(self._row_count)
                self._row_count += 1
            self._row_of[slot] = self._free_rows.pop()
        return self._row_of[slot]

    def _indices(self, rows: Sequence[int]) -> Tensor:
        return upload(rows, self._device, torch.long)


class _PassStore:
    """A `StateStore` that reads and writes rows of the pool."""

    def __init__(self, pool: StatePool, loaded_rows: Tensor, saved_rows: Tensor, saved_tokens: list[int]) -> None:
        self.saved_tokens = np.array(saved_tokens, np.int64)
        self._pool = pool
        self._loaded_rows = loaded_rows
        self._saved_rows = saved_rows
        self._tensors: dict[tuple[int, str], Tensor] = {}

    def load(self, name: tuple[int, str], zero_state: Tensor) -> Tensor:
        self._tensors[name] = self._pool.tensor(name, zero_state)
        return self._tensors[name][self._loaded_rows]

    def save(self, name: tuple[int, str], states: Tensor) -> None:
        self._tensors[name].index_copy_(0, self._saved_rows, states)
