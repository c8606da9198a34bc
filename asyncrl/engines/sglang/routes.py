"""Collects the experts that SGLang chose for a completion's tokens, for routing replay.

SGLang keeps each token's experts beside its keys and values, so it also has those of a cached prefix. It returns a row
for every layer, and leaves zeros wherever it has recorded nothing, as in a dense layer.

Shape suffixes: T is the tokens, L the layers, and K the experts of one token.
"""

import base64
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of
from asyncrl.types import Routes

# These bring keys and values back from another store, without their experts.
_FLAGS_THAT_LOSE_ROUTES = ("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv")
# Where a token has one expert, a few zeros may be real choices. This many are not.
_MIN_BLANK_CHOICES = 32


class NoRoutes(Exception):
    """The server gives no routes that can be trusted. The message continues "SGLang ..."."""


def routes_fault(info: Mapping[str, Any]) -> str | None:
    """Returns why a server with these settings cannot return routes, or None if it can."""
    if not info.get("enable_return_routed_experts"):
        return "was started without --enable-return-routed-experts"
    for name in _FLAGS_THAT_LOSE_ROUTES:
        if info.get(name):
            return f"loses the experts of cached tokens under --{name.replace('_', '-')}"
    return None


class RouteReader:
    """Reads routes from the answers of /generate, for one mixture of experts."""

    def __init__(self, files: ModelFiles) -> None:
        layout = layout_of(files)
        assert layout.route_shape is not None
        self._shape = layout.route_shape
        self._all_layers = files.config.get_text_config().num_hidden_layers
        self._expert_layers = [int(re.findall(r"\.(\d+)\.", path)[0]) for path in layout.experts]

    def read(self, answer: Mapping[str, Any], tokens: int) -> Routes:
        """Returns the routes of the `tokens` tokens that the answer must cover, or raises `NoRoutes`."""
        encoded = answer["meta_info"].get("routed_experts")
        if not encoded:
            raise NoRoutes("sent a reply without its experts")
        try:
            numbers = np.frombuffer(base64.b64decode(encoded), "<i4")
            all_T_L_K = numbers.reshape(tokens, self._all_layers, self._shape.top_k)
        except (TypeError, ValueError):
            raise NoRoutes("sent experts that do not fit the reply's tokens and the model's layers") from None
        routes_T_L_K = np.sort(all_T_L_K[:, self._expert_layers], axis=2)
        is_in_range = routes_T_L_K.min() >= 0 and routes_T_L_K.max() < self._shape.experts
        has_repeats = (np.diff(routes_T_L_K, axis=2) == 0).any()
        is_blank = routes_T_L_K.size >= _MIN_BLANK_CHOICES and not routes_T_L_K.any()
        if not is_in_range or has_repeats or is_blank:
            raise NoRoutes("did not record its experts, as happens with some values of --moe-runner-backend")
        return routes_T_L_K.astype(np.int16)


class RouteRecord:
    """The routes of one completion so far.

    A segment asks only for the tokens that no earlier one has covered. So each token keeps the experts that it had when
    the next was sampled, even if a newer policy version computes it again.
    """

    def __init__(self, reader: RouteReader | None) -> None:
        self._reader = reader  # None if no routes are wanted, or once a segment has come without them.
        self._segments: list[Routes] = []
        self._tokens = 0

    def request_fields(self, server_fault: str | None) -> dict[str, Any]:
        """Returns the fields with which /generate asks a server for the next routes, given its `routes_fault`."""
        if self._reader is None or server_fault:
            return {}
        return {"return_routed_experts": True, "routed_experts_start_len": self._tokens}

    def add(self, answer: Mapping[str, Any], length: int, server_fault: str | None) -> None:
        """Takes the answer that brought the sequence to `length` tokens. After `NoRoutes` the completion has none."""
        if self._reader is None:
            return
        try:
            if server_fault:
                raise NoRoutes(server_fault)
            self._segments.append(self._reader.read(answer, length - 1 - self._tokens))
        except NoRoutes:
            self._reader = None
            raise
        self._tokens = length - 1

    def routes(self, length: int) -> Routes | None:
        """Returns the routes of a sequence of `length` tokens. The server may have sampled past its stop string."""
        if self._reader is None:
            return None
        return np.concatenate(self._segments)[: length - 1]
