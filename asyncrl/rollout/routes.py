"""Keeps the routes of a mixture of experts small. They take about a hundred times the bytes of their tokens."""

import logging
from dataclasses import replace

import numpy as np

from asyncrl.images.token_history import TokenHistory
from asyncrl.model_input import history_of
from asyncrl.protocol.codec import MAX_MESSAGE_BYTES
from asyncrl.protocol.routes import PackedRoutes
from asyncrl.types import UNKNOWN_EXPERT, Completion, ModelInput, Routes, common_prefix

log = logging.getLogger(__name__)

_MAX_GROUP_BYTES = MAX_MESSAGE_BYTES * 3 // 4  # The rest of a message is for its tokens, text and images.


class RouteTrimmer:
    """Drops the routes that an episode's previous turn already has, so that memory does not grow with its square."""

    def __init__(self) -> None:
        # By episode, what its last turn put through the model: the prompt, and all but the last sampled token.
        self._computed: dict[int, tuple[TokenHistory, list[int]]] = {}

    def trim(self, episode: int, prompt: ModelInput, completion: Completion) -> Completion:
        if completion.routes is None:
            return completion
        tokens = history_of(prompt)
        last_prompt, last_sampled = self._computed.get(episode, (TokenHistory(), []))
        known = len(last_prompt)
        if not tokens.was_extended_from(last_prompt):
            known = common_prefix(last_prompt.ids, tokens.ids)
        if known == len(last_prompt):
            known += common_prefix(last_sampled, tokens.ids[known:])
        known = min(known, len(tokens) - 1)
        self._computed[episode] = (tokens, completion.tokens[:-1])
        return replace(completion, routes=completion.routes[known:].copy())


class RouteEncoder:
    """Packs the routes of a group's turns in order. Each leaves out those that it inherits from the turn before."""

    def __init__(self) -> None:
        self._buffer: Routes | None = None  # It begins with the previous turn's routes, as the learner unfolds them.
        self._previous_length = 0
        self._bytes_left = _MAX_GROUP_BYTES

    def encode(self, routes: Routes | None, kept: int, length: int) -> PackedRoutes | None:
        """`routes` end a turn's `length` computed tokens, the first `kept` of which it shares with the turn before."""
        packed = None
        if routes is not None and self._bytes_left > 0:
            packed = PackedRoutes.pack(self._without_inherited(routes, kept, length))
            self._bytes_left -= len(packed.data)
            if self._bytes_left <= 0:
                log.warning("A group's routes do not fit in a message, so not all are replayed. Lower group_size.")
                packed = None
        self._remember(packed.unpack() if packed else None, kept, length)
        return packed

    def _remember(self, last: Routes | None, kept: int, length: int) -> None:
        """Does what `whole_routes` does, but in place, so that the inherited routes are not copied at every turn."""
        if self._buffer is None:
            if last is None:
                return
            self._buffer = last[:0]
        if len(self._buffer) < length:
            added_rows = length * 3 // 2 - len(self._buffer)
            self._buffer = np.pad(self._buffer, ((0, added_rows), (0, 0), (0, 0)))
        self._buffer[min(kept, self._previous_length) : length] = UNKNOWN_EXPERT
        if last is not None:
            self._buffer[length - len(last) : length] = last
        self._previous_length = length

    def _without_inherited(self, routes: Routes, kept: int, length: int) -> Routes:
        if self._buffer is None:
            return routes
        inherited = self._buffer[length - len(routes) : min(kept, self._previous_length)]
        is_same = (inherited == routes[: len(inherited)]).all(axis=(1, 2))
        return routes[np.logical_and.accumulate(is_same).sum() :]
