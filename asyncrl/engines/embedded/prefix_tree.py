"""Decides which slot of the KV pool holds which token. It does no arithmetic, and holds no tensors.

An episode's every turn finds, takes and releases its whole history. So those three work on runs of slots as arrays, and
only a new token is handled on its own.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from asyncrl.types import common_prefix

Path: TypeAlias = "array[int]"
"""The slots of a sequence's tokens."""

_ROOT = -1  # The parent slot of a sequence's first token.

_Key: TypeAlias = tuple[int, int, int]
"""What a node is found by: its parent's slot, its token, and the policy version that computed it."""


@dataclass
class _Chain:
    """Nodes of one version, each the child of the one before. A prompt is compared with all of them at once."""

    version: int
    slots: Path = field(default_factory=lambda: array("q"))
    tokens: "array[int]" = field(default_factory=lambda: array("q"))


class PrefixTree:
    """A tree with one node, and one slot, for each token.

    A node that no sequence uses is idle, and stays until its slot is needed. A child is always evicted before its
    parent, because the parent's slot is part of the child's key.
    """

    def __init__(self, on_evict: Callable[[int], None]) -> None:
        self._on_evict = on_evict
        self._slot_of: dict[_Key, int] = {}
        self._node_in: dict[int, tuple[_Key, _Chain, int]] = {}  # A slot's key, its chain, and its index in that.
        self._ref_counts = array("q")  # For each slot, the number of sequences that use it.
        self._idle = _IdleSlots()

    @property
    def size(self) -> int:
        """The number of slots that the pool needs."""
        return len(self._ref_counts)

    @property
    def idle_count(self) -> int:
        return len(self._idle)

    def follow(self, path: Path, tokens: Sequence[int], start: int, version: int) -> int:
        """Extends a path by as many of `tokens[start:]` as the tree has. Returns the index of the first it lacks."""
        while start < len(tokens):
            slot = self._slot_of.get((path[-1] if path else _ROOT, tokens[start], version))
            if slot is None:
                break
            _, chain, index = self._node_in[slot]
            end = index + len(tokens) - start
            length = common_prefix(np.asarray(chain.tokens)[index:end], np.asarray(tokens)[start:])
            found = chain.slots[index : index + length]
            self._take(np.asarray(found))
            path += found
            start += length
        return start

    def grow(self, path: Path, tokens: Sequence[int], version: int, max_idle: int) -> None:
        """Extends a path by new nodes. An idle node of this version is evicted only if over `max_idle` are idle."""
        for token in tokens:
            slot = self._allocate(version, max_idle)
            parent = path[-1] if path else _ROOT
            chain = self._chain_after(parent, version)
            key = (parent, token, version)
            self._slot_of[key] = slot
            self._node_in[slot] = (key, chain, len(chain.slots))
            self._ref_counts[slot] = 1
            chain.slots.append(slot)
            chain.tokens.append(token)
            path.append(slot)

    def release(self, path: Path) -> None:
        """Gives up a path. Those of its nodes that no other sequence uses become idle."""
        slots = np.asarray(path)
        ref_counts = np.asarray(self._ref_counts)
        counts = ref_counts[slots] - 1
        ref_counts[slots] = counts
        self._idle.add(slots[counts == 0], self.size)

    def _take(self, slots: NDArray[np.int64]) -> None:
        ref_counts = np.asarray(self._ref_counts)
        counts = ref_counts[slots]
        ref_counts[slots] = counts + 1
        self._idle.remove(slots[counts == 0])

    def _chain_after(self, parent: int, version: int) -> _Chain:
        """Returns the chain that a new child joins: its parent's if that ends at the parent, or else a new one."""
        if parent != _ROOT:
            _, chain, _ = self._node_in[parent]
            if chain.version == version and chain.slots[-1] == parent:
                return chain
        return _Chain(version)

    def _allocate(self, version: int, max_idle: int) -> int:
        """Returns a slot for a new node: the oldest idle one if it may be evicted, or else a new one."""
        if self._idle:
            key, chain, _ = self._node_in[self._idle.oldest]
            if chain.version != version or len(self._idle) > max_idle:
                slot = self._idle.pop_oldest()
                del self._slot_of[key]
                chain.slots.pop()  # The node has no children, so it is the last of its chain.
                chain.tokens.pop()
                self._on_evict(slot)
                return slot
        self._ref_counts.append(0)
        return self.size - 1


class _IdleSlots:
    """The idle slots in the order of their eviction.

    They are kept as runs, each of which is the end of a released path, with parents first. Eviction shortens the oldest
    run from its end. A new path passes through parents first, so it shortens a run from its start.
    """

    def __init__(self) -> None:
        self._runs = OrderedDict[int, NDArray[np.int64]]()  # By number, oldest first.
        self._run_of = np.zeros(0, np.int64)  # For each idle slot, the number of its run.
        self._numbers = count()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def oldest(self) -> int:
        return int(next(iter(self._runs.values()))[-1])

    def pop_oldest(self) -> int:
        number, run = next(iter(self._runs.items()))
        self._shorten(number, run[:-1])
        return int(run[-1])

    def add(self, slots: NDArray[np.int64], pool_size: int) -> None:
        if not len(slots):
            return
        if len(self._run_of) < pool_size:
            self._run_of = np.pad(self._run_of, (0, 2 * pool_size - len(self._run_of)))
        number = next(self._numbers)
        self._runs[number] = slots
        self._run_of[slots] = number
        self._count += len(slots)

    def remove(self, slots: NDArray[np.int64]) -> None:
        """Removes the idle slots along a path, which are given with parents first."""
        while len(slots):
            number = int(self._run_of[slots[0]])
            run = self._runs[number]
            length = common_prefix(run, slots)
            self._shorten(number, run[length:])
            slots = slots[length:]

    def _shorten(self, number: int, rest: NDArray[np.int64]) -> None:
        self._count -= len(self._runs[number]) - len(rest)
        if not len(rest):
            del self._runs[number]
        elif rest.base is not None and 2 * len(rest) < rest.base.size:
            self._runs[number] = rest.copy()  # A short view would keep a whole history in memory.
        else:
            self._runs[number] = rest
