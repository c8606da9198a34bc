"""KV caches, which let a decode step compute only each sequence's new tokens.

Shape suffixes: Q is the tokens that a step computes, T the tokens of one sequence, and H the hidden size.
"""

import copy
import inspect
import logging
from array import array
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count, groupby
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from asyncrl.engines.embedded.decode_graphs import DecodeGraphs
from asyncrl.engines.embedded.kv_pool import KVPool, Query
from asyncrl.engines.embedded.prefix_tree import Path, PrefixTree
from asyncrl.engines.embedded.state_pool import StatePool
from asyncrl.images.token_history import TokenHistory
from asyncrl.models.base import BaseModel
from asyncrl.models.device import upload
from asyncrl.models.recurrence import NO_PARENT, Recurrence
from asyncrl.models.tree_pass import enable_trees
from asyncrl.runtime.errors import UserError
from asyncrl.types import BASE_VERSION, Routes

log = logging.getLogger(__name__)

# The most tokens in one forward pass, which bounds the activations of a long prefill.
_PREFILL_CHUNK_TOKENS = 512
_GPU_CHUNKS_PER_PASS = 4  # A GPU computes one chunk sooner than the host launches it.
_MAX_IDLE_TOKENS = 4096  # What the pool grows by to keep finished sequences, besides episodes' histories.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")  # What model families call their cache.

NewTokens: TypeAlias = Mapping[Hashable, Sequence[int]]
"""The tokens to append to each sequence."""
UseVersions: TypeAlias = Callable[[list[tuple[slice, int]]], AbstractContextManager[None]]
"""Applies a policy version to each range of a pass's tokens, for the duration of a block."""


class Cache(Protocol):
    """Runs the model over new tokens of many sequences, and remembers what it needs to continue each."""

    def extend(self, tokens: NewTokens, version: int) -> tuple[Tensor, list[int]]:
        """Appends tokens to sequences, and returns their last hidden states and each sequence's row among those.

        Identical sequences share a row. Only the first call for a sequence may contain images.
        """

    def routes(self, sequence: Hashable) -> Routes | None:
        """Returns the experts that each of a sequence's tokens was sent to, if they are known."""

    def release(self, sequence: Hashable) -> None:
        """Forgets a sequence that has ended."""


class TreeCache:
    """A prefix tree with one slot of the KV pool for each token, so that a shared prefix is computed once.

    A node is found by its parent, its token and the version that computed it. A new request therefore reuses only
    nodes that were computed wholly under its own version, while a running completion continues from its old nodes
    under new weights.

    A node that no sequence uses is idle. It stays until its slot is needed, so an episode's next turn finds its
    history. The pool grows to keep as many idle tokens as running sequences have ever found idle and reused, plus
    `_MAX_IDLE_TOKENS`. So it holds the histories of episodes that wait for a tool, and at most doubles for them.

    With recurrent layers a sequence can go on only from a node whose state is in the `StatePool`. Cached nodes after
    the last such node are computed again.
    """

    def __init__(self, model: BaseModel, graphs: DecodeGraphs | None = None) -> None:
        self._pool = KVPool(model, graphs)
        self._states = StatePool(model.device) if model.layout.recurrent else None
        self._device = model.device
        self._vision = model.vision
        self._tree = PrefixTree(on_evict=self._forget_state)
        self._paths: dict[Hashable, Path] = {}
        self._next_shifts: dict[Hashable, int] = {}  # The `Query.shift` of each sequence's next token.
        self._reused_tokens: dict[Hashable, int] = {}  # How many idle tokens each sequence began with.
        self._most_reused_tokens = 0  # The highest that their sum has been.

    def extend(self, tokens: NewTokens, version: int) -> tuple[Tensor, list[int]]:
        return self.extend_together({version: tokens}, lambda ranges: nullcontext())

    def extend_together(self, tokens: Mapping[int, NewTokens], using: UseVersions) -> tuple[Tensor, list[int]]:
        """Does what `extend` does for the sequences of several versions, which share each forward pass."""
        queries: dict[int, Query] = {}
        versions: list[int] = []
        for version, new_tokens in tokens.items():
            added = self._insert(new_tokens, version)
            queries |= added
            versions += [version] * len(added)
        hidden_Q_H = self._forward(list(queries.values()), versions, using)
        query_index = {slot: index for index, slot in enumerate(queries)}
        last_slots = [self._paths[sequence][-1] for new_tokens in tokens.values() for sequence in new_tokens]
        row_of = {slot: row for row, slot in enumerate(dict.fromkeys(last_slots))}
        last_hidden = hidden_Q_H[upload([query_index[slot] for slot in row_of], self._device)]
        return last_hidden, [row_of[slot] for slot in last_slots]

    def routes(self, sequence: Hashable) -> Routes | None:
        return self._pool.routes(self._paths[sequence])

    def release(self, sequence: Hashable) -> None:
        self._next_shifts.pop(sequence, None)
        self._reused_tokens.pop(sequence, None)
        path = self._paths.pop(sequence, array("q"))
        if path and self._states is not None:
            self._states.checkpoint(path[-1])  # The episode's next turn goes on from here.
            self._states.unpin(path[-1])
        self._tree.release(path)

    def _insert(self, tokens: NewTokens, version: int) -> dict[int, Query]:
        """Adds the tokens to the tree. Returns those that must be computed, by slot, with parents before children."""
        prompts = {sequence: TokenHistory.of(new) for sequence, new in tokens.items() if sequence not in self._paths}
        # Every prompt takes its cached tokens before any slot is allocated, which could evict them.
        for sequence, prompt in prompts.items():
            self._begin_path(sequence, prompt, version)
        max_idle = _MAX_IDLE_TOKENS + self._most_reused_tokens

        queries: dict[int, Query] = {}
        for sequence in tokens:
            path = self._paths[sequence]
            if sequence in prompts:
                new_tokens: Sequence[int] = prompts[sequence]
                old_length = 0
                shifts = self._vision.shifts(new_tokens)
                self._next_shifts[sequence] = int(shifts[-1])
            else:
                new_tokens = tokens[sequence]
                old_length = len(path)
                shifts = np.full(len(new_tokens), self._next_shifts[sequence])
            found = self._tree.follow(path, new_tokens, len(path) - old_length, version)
            self._tree.grow(path, new_tokens[found:], version, max_idle)
            start = min(old_length + found, len(path) - 1)  # Hidden states are not cached, so the last is computed.
            if self._states is not None:
                start = _plan_states(self._states, path, old_length, start, queries)
            first = start - old_length
            for position, token, shift in zip(count(start), new_tokens[first:], shifts[first:].tolist()):
                queries.setdefault(path[position], Query(token, position, path, shift))
        return queries

    def _begin_path(self, sequence: Hashable, prompt: Sequence[int], version: int) -> None:
        """Gives a new sequence the part of its prompt that is cached."""
        idle_before = self._tree.idle_count
        self._paths[sequence] = array("q")
        self._tree.follow(self._paths[sequence], prompt, 0, version)
        self._reused_tokens[sequence] = idle_before - self._tree.idle_count
        self._most_reused_tokens = max(self._most_reused_tokens, sum(self._reused_tokens.values()))

    def _forget_state(self, slot: int) -> None:
        if self._states is not None:
            self._states.forget(slot)

    def _forward(self, queries: list[Query], versions: list[int], using: UseVersions) -> Tensor:
        pool_size = self._tree.size
        hidden_chunks = []
        pass_tokens = _PREFILL_CHUNK_TOKENS * (1 if self._device.type == "cpu" else _GPU_CHUNKS_PER_PASS)
        for start in range(0, len(queries), pass_tokens):
            chunk = queries[start : start + pass_tokens]
            recurrence = self._recurrence(chunk, later=queries[start + len(chunk) :])
            with using(_ranges(versions[start : start + len(chunk)])):
                hidden_chunks.append(self._pool.forward(pool_size, chunk, recurrence))
        if self._states is not None:
            self._states.trim()
        return torch.cat(hidden_chunks)

    def _recurrence(self, chunk: list[Query], later: list[Query]) -> Recurrence | None:
        """Describes a chunk to the recurrent layers. They save the states that are wanted, or that `later` needs."""
        if self._states is None:
            return None
        needed_later = {query.parent_slot for query in later}
        index_of: dict[int | None, int] = {}
        parents = []
        slots_before_roots = []
        saved_slots = {}
        for index, query in enumerate(chunk):
            parents.append(index_of.get(query.parent_slot, NO_PARENT))
            if parents[-1] == NO_PARENT:
                slots_before_roots.append(query.parent_slot)
            index_of[query.slot] = index
            if self._states.is_wanted(query.slot) or query.slot in needed_later:
                saved_slots[index] = query.slot
        return Recurrence(np.array(parents), self._device, self._states.store_for(slots_before_roots, saved_slots))


def _ranges(versions: Sequence[int]) -> list[tuple[slice, int]]:
    """Returns each run of equal versions as its range and its version."""
    ranges = []
    start = 0
    for version, run in groupby(versions):
        end = start + len(list(run))
        ranges.append((slice(start, end), version))
        start = end
    return ranges


def _plan_states(states: StatePool, path: Sequence[int], old_length: int, start: int, queued: Container[int]) -> int:
    """Marks the states of a path that are to be kept. Returns the position from which it has to be computed.

    `start` is the first position without keys and values, and `queued` has the slots that this step computes anyway.
    """
    states.pin(path[-1])
    if old_length:
        states.unpin(path[old_length - 1])
        return start
    if start:
        states.checkpoint(path[start - 1])  # Prompts part here, as after a system prompt, so more may.
    if len(path) > 1:
        states.checkpoint(path[-2])  # The group's other episodes may come later, and need only the last token.
    while start and path[start - 1] not in states and path[start - 1] not in queued:
        start -= 1
    return start


class PlainCache:
    """Uses the model's own cache, with a forward pass for each sequence. It is slow, but suits any architecture."""

    def __init__(self, model: BaseModel) -> None:
        self._model = model
        self._states: dict[Hashable, Any] = {}
        parameters = inspect.signature(model.body.forward).parameters
        self._cache_argument = next(name for name in _CACHE_ARGUMENTS if name in parameters)

    def extend(self, tokens: NewTokens, version: int) -> tuple[Tensor, list[int]]:
        last_hidden: list[Tensor] = []
        rows = []
        prefills: dict[tuple[int, ...], tuple[int, Any]] = {}  # The row and the state of each prompt in this call.
        for sequence, new_tokens in tokens.items():
            state = self._states.get(sequence)
            is_prefill = state is None
            prompt = tuple(new_tokens)
            if is_prefill and prompt in prefills:
                row, state = copy.deepcopy(prefills[prompt])
            else:
                row = len(last_hidden)
                hidden_H, state = self._forward(prompt, state)
                last_hidden.append(hidden_H)
                if is_prefill:
                    prefills[prompt] = (row, state)
            self._states[sequence] = state
            rows.append(row)
        return torch.stack(last_hidden), rows

    def routes(self, sequence: Hashable) -> None:
        return None

    def release(self, sequence: Hashable) -> None:
        self._states.pop(sequence, None)

    def _forward(self, tokens: Sequence[int], state: Any) -> tuple[Tensor, Any]:
        """Returns the last token's hidden state, and the model's cache after it."""
        tokens_1_T = torch.tensor([tokens], device=self._model.device)
        images = self._model.vision.for_sequence(tokens)
        if images is None:
            inputs: dict[str, Any] = {"input_ids": tokens_1_T}
        elif images.shifts_B_T.any():
            raise UserError("This model's images need a cache that it cannot share. Sample it with SGLang.")
        else:
            inputs = self._model.vision.inputs(tokens_1_T, images, None)
        output = self._model.body(**inputs, use_cache=True, **{self._cache_argument: state})
        return output.last_hidden_state[0, -1], getattr(output, self._cache_argument)


@torch.inference_mode()
def choose_cache(model: BaseModel) -> Cache:
    """Returns a `TreeCache` if a trial shows that the model computes the same with one, or else a `PlainCache`."""

    def prefill_and_decode(first: list[int], second: list[int]) -> Tensor:
        trial = TreeCache(model)
        trial.extend({"first": first[:-1], "second": second[:-1]}, BASE_VERSION)
        last_hidden, _ = trial.extend({"first": first[-1:], "second": second[-1:]}, BASE_VERSION)
        return last_hidden

    if enable_trees(model, prefill_and_decode):
        return TreeCache(model)
    log.warning("This architecture cannot share a cache between sequences, so they are sampled one by one: slowly.")
    return PlainCache(model)
