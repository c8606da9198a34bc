"""What the engine remembers of each running sequence, so that a step computes only its new tokens."""

import copy
import inspect
import logging
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from asyncrl.engines.embedded.pool import Pool, Query
from asyncrl.models.attention import adopt_trees
from asyncrl.models.base import BaseModel
from asyncrl.runtime.errors import UserError

log = logging.getLogger(__name__)

_PASS_TOKENS = 512  # bounds the activations of a long prefill
_SPARE_TOKENS = 4096  # the most that the pool grows by for the sake of finished sequences
_ROOT = -1


class Cache(Protocol):
    def extend(self, tokens: Mapping[Hashable, Sequence[int]], version: int) -> tuple[Tensor, list[int]]:
        """Append tokens, of which only a sequence's first may be images. Gives the distinct last states, and rows."""

    def release(self, sequence: Hashable) -> None: ...


class TreeCache:
    """A prefix tree with a slot a token. Prompts, and replies for as long as they agree, are computed once.

    A node is found by its parent, its token and the version that computed it. So a new request only ever meets nodes
    computed wholly under its own version, while a running reply goes on from its old nodes under new weights.

    A node that no sequence uses stays until its slot is needed, so an episode's next turn finds its history. A child
    always gives up its slot before its parent does, whose slot is part of the child's name.
    """

    def __init__(self, network: BaseModel) -> None:
        self._pool, self._sight = Pool(network), network.vision
        self._shifts: dict[Hashable, int] = {}  # of each sequence's next token
        self._paths: dict[Hashable, array[int]] = {}
        self._slots: dict[tuple[int, int, int], int] = {}
        self._nodes: dict[int, tuple[int, int, int]] = {}
        self._users: list[int] = []
        self._idle = OrderedDict[int, None]()  # oldest first

    def extend(self, tokens: Mapping[Hashable, Sequence[int]], version: int) -> tuple[Tensor, list[int]]:
        queries: dict[int, Query] = {}  # by slot, parents first
        for sequence, new_tokens in tokens.items():
            path = self._paths.setdefault(sequence, array("q"))
            last = len(path) + len(new_tokens) - 1
            *shifts, self._shifts[sequence] = (
                [self._shifts[sequence]] * (len(new_tokens) + 1) if path else self._sight.shifts(new_tokens).tolist()
            )
            for position, (token, shift) in enumerate(zip(new_tokens, shifts, strict=True), len(path)):
                node = path[-1] if path else _ROOT, token, version
                is_new = node not in self._slots
                slot = self._add(node) if is_new else self._slots[node]
                if is_new or position == last:  # hidden states are not kept, so the last is redone
                    queries.setdefault(slot, Query(token, position, path, shift))
                self._idle.pop(slot, None)
                self._users[slot] += 1
                path.append(slot)
        ordered = list(queries.values())
        hidden_Q_H = torch.cat(
            [
                self._pool.forward(len(self._users), ordered[start : start + _PASS_TOKENS])
                for start in range(0, len(ordered), _PASS_TOKENS)
            ]
        )
        leaves = [self._paths[sequence][-1] for sequence in tokens]
        rows = {slot: row for row, slot in enumerate(dict.fromkeys(leaves))}
        computed_at = {slot: index for index, slot in enumerate(queries)}
        return hidden_Q_H[[computed_at[slot] for slot in rows]], [rows[slot] for slot in leaves]

    def release(self, sequence: Hashable) -> None:
        self._shifts.pop(sequence, None)
        for slot in reversed(self._paths.pop(sequence, ())):
            self._users[slot] -= 1
            if self._users[slot] == 0:
                self._idle[slot] = None

    def _add(self, node: tuple[int, int, int]) -> int:
        slot = next(iter(self._idle), None)
        if slot is not None and (self._nodes[slot][2] != node[2] or len(self._idle) > _SPARE_TOKENS):
            del self._slots[self._nodes[slot]]
        else:
            slot = len(self._users)
            self._users.append(0)
        self._slots[node], self._nodes[slot] = slot, node
        return slot


class PlainCache:
    """The model's own cache, and a forward pass for each sequence: slow, but right for any architecture."""

    def __init__(self, network: BaseModel) -> None:
        self._network = network
        self._states: dict[Hashable, Any] = {}
        accepted = inspect.signature(network.body.forward).parameters
        self._name = next(name for name in ("cache", "past_key_values", "cache_params", "state") if name in accepted)

    def extend(self, tokens: Mapping[Hashable, Sequence[int]], version: int) -> tuple[Tensor, list[int]]:
        hidden: list[Tensor] = []
        rows = []
        prefilled: dict[tuple[int, ...], tuple[int, Any]] = {}
        for sequence, new_tokens in tokens.items():
            state, prompt = self._states.get(sequence), tuple(new_tokens)
            if state is None and prompt in prefilled:
                row, self._states[sequence] = copy.deepcopy(prefilled[prompt])
            else:
                tokens_1_T = torch.tensor([prompt], device=self._network.device)
                output = self._network.body(**self._inputs(tokens_1_T, prompt), use_cache=True, **{self._name: state})
                row, self._states[sequence] = len(hidden), getattr(output, self._name)
                hidden.append(output.last_hidden_state[0, -1])
                if state is None:
                    prefilled[prompt] = row, self._states[sequence]
            rows.append(row)
        return torch.stack(hidden), rows

    def release(self, sequence: Hashable) -> None:
        self._states.pop(sequence, None)

    def _inputs(self, tokens_1_T: Tensor, tokens: Sequence[int]) -> dict[str, Any]:
        if (seen := self._network.vision.of(tokens)) and seen.shifts_B_T.any():
            raise UserError("This model's images need a cache that it cannot share. Sample it with SGLang.")
        return self._network.vision.inputs(tokens_1_T, seen, None) if seen else {"input_ids": tokens_1_T}


@torch.inference_mode()
def choose_cache(network: BaseModel) -> Cache:
    def branches(first: list[int], second: list[int]) -> Tensor:
        trial = TreeCache(network)
        trial.extend({1: first[:-1], 2: second[:-1]}, 0)
        return trial.extend({1: first[-1:], 2: second[-1:]}, 0)[0]

    if adopt_trees(network, branches):
        return TreeCache(network)
    log.warning("This architecture cannot share a cache between sequences, so they are sampled one by one: slowly.")
    return PlainCache(network)
