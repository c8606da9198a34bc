"""Routing replay: records which experts a sampler chose, and makes the learner use the same.

A router takes the top few of many nearly equal scores. Rounding or one update can change that choice, and then the
learner would compute a token with other weights than sampled it. With replay the experts are the sampler's, while
their weights are still computed by the learner's router, so the gradient flows as before.

Shape suffixes: T is the tokens of a forward pass, L the layers that have experts, and K the experts of one token.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from asyncrl.models.compiler import replace_forward
from asyncrl.models.family import RouterWeights
from asyncrl.types import Routes

_CURRENT = ContextVar["Routing | None"]("routing", default=None)


class Routing:
    """The choices of experts in one forward pass. Give it to `BaseModel.hidden` as `routing`.

    Where `replayed_T_L_K` is negative, or if it is None, the routers choose for themselves.
    """

    def __init__(self, replayed_T_L_K: Tensor | None = None) -> None:
        self._replayed_T_L_K = replayed_T_L_K
        self._own: dict[int, Tensor] = {}  # By layer. Activation checkpointing computes a layer twice.

    def choose(self, layer: int, own_T_K: Tensor) -> Tensor | None:
        """Records a router's own choice. Returns the experts to use instead, if any are replayed."""
        self._own[layer] = own_T_K
        if self._replayed_T_L_K is None:
            return None
        replayed_T_K = self._replayed_T_L_K[:, layer].long()
        return torch.where(replayed_T_K >= 0, replayed_T_K, own_T_K)

    def own_routes(self) -> Routes | None:
        """Returns what the routers chose for themselves, or None if the model has none that are followed."""
        if not self._own:
            return None
        return self._own_T_L_K().to(torch.int16).cpu().numpy()

    def count_changes(self) -> Tensor | None:
        """Returns two counts, if any choices were replayed: those, and those where the router's own set was another."""
        if self._replayed_T_L_K is None or not self._own:
            return None
        is_replayed_T_L = self._replayed_T_L_K[:, :, 0] >= 0
        differs_T_L = (self._replayed_T_L_K.sort().values != self._own_T_L_K()).any(2)
        return torch.stack([is_replayed_T_L.sum(), (differs_T_L & is_replayed_T_L).sum()])

    def _own_T_L_K(self) -> Tensor:
        choices = [self._own[layer] for layer in sorted(self._own)]
        return torch.stack(choices, dim=1).sort().values


class Routers:
    """Takes over a model's routers, in the order of their layers, so that they follow each pass's `Routing`."""

    def __init__(self, body: Any, routers: list[Any], weights: RouterWeights) -> None:
        self._weights = weights
        self._uses_first_experts = False
        for layer, router in enumerate(routers):
            replace_forward(router, partial(self._route, layer, router, router.forward))
        # A router gets no keyword arguments, so its decoder layer passes the `Routing` on in a context variable. That
        # also works when activation checkpointing runs the layer again, in another thread.
        for module in body.modules():
            if isinstance(module, transformers.GradientCheckpointingLayer):
                module.forward = partial(_forward_with_routing, module.forward)

    @contextmanager
    def using_first_experts(self) -> Iterator[None]:
        """Sends every token to the same experts, so that rounding cannot flip a route while two passes are compared."""
        self._uses_first_experts = True
        try:
            yield
        finally:
            self._uses_first_experts = False

    def _route(self, layer: int, router: Any, own_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = own_forward(*args, **kwargs)
        scores_T_E, own_weights_T_K, own_T_K = output
        routing = _CURRENT.get()
        experts_T_K = routing.choose(layer, own_T_K) if routing else None
        if self._uses_first_experts:
            experts_T_K = torch.arange(own_T_K.shape[1], device=own_T_K.device).expand_as(own_T_K)
        if experts_T_K is None:
            return output
        weights_T_K = self._weights(router, scores_T_E, experts_T_K).to(own_weights_T_K.dtype)
        return scores_T_E, weights_T_K, experts_T_K


def route_keys(routes: Routes) -> list[int]:
    """Returns a number for each token, which differs between tokens that were sent to different experts."""
    choices = np.sort(routes, axis=2).reshape(len(routes), -1).astype(np.uint64)
    multipliers = np.random.default_rng(0).integers(1 << 63, size=choices.shape[1], dtype=np.uint64)
    keys: list[int] = (choices @ multipliers >> np.uint64(2)).tolist()
    return keys


def _forward_with_routing(
    forward: Callable[..., Any], *args: Any, routing: Routing | None = None, **kwargs: Any
) -> Any:
    token = _CURRENT.set(routing)
    try:
        return forward(*args, **kwargs)
    finally:
        _CURRENT.reset(token)
