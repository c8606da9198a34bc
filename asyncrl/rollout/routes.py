"""Keeps the routes of a mixture of experts small. They take about a hundred times the bytes of their tokens."""

import logging
from dataclasses import replace

import numpy as np

from asyncrl.protocol.codec import MAX_MESSAGE_BYTES
from asyncrl.protocol.routes import PackedRoutes, whole_routes
from asyncrl.types import Completion, ModelInput, Routes, common_prefix

log = logging.getLogger(__name__)

_MAX_GROUP_BYTES = MAX_MESSAGE_BYTES * 3 // 4  # The rest of a message is for its tokens, text and images.


class RouteTrimmer:
    """Drops the routes that an episode's previous turn already has, so that memory does not grow with its square."""

    def __init__(self) -> None:
        self._computed: dict[int, list[int]] = {}  # By episode, the tokens that its last turn put through the model.

    def trim(self, episode: int, prompt: ModelInput, completion: Completion) -> Completion:
        if completion.routes is None:
            return completion
        prompt_tokens = prompt.to_ints()
        known = common_prefix(self._computed.get(episode, []), prompt_tokens[:-1])
        self._computed[episode] = prompt_tokens + completion.tokens[:-1]
        return replace(completion, routes=completion.routes[known:].copy())


class RouteEncoder:
    """Packs the routes of a group's turns in order. Each leaves out those that it inherits from the turn before."""

    def __init__(self) -> None:
        self._previous: Routes | None = None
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
        self._previous = whole_routes(self._previous, kept, packed.unpack() if packed else None, length)
        return packed

    def _without_inherited(self, routes: Routes, kept: int, length: int) -> Routes:
        if self._previous is None:
            return routes
        inherited = self._previous[length - len(routes) : kept]
        is_same = (inherited == routes[: len(inherited)]).all(axis=(1, 2))
        return routes[np.logical_and.accumulate(is_same).sum() :]
