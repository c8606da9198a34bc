"""Sets up a loaded mixture of experts: the fast way of computing its experts, and routing replay.

Each is first compared with the model's own code on random inputs, and is left off, with a warning, if it differs.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

from asyncrl.models.experts import ExpertsLayer, padded_lora
from asyncrl.models.family import Experts
from asyncrl.models.fast_paths import FastPath, FastPaths
from asyncrl.models.layout import ModelLayout
from asyncrl.models.routing import Routers

Agree: TypeAlias = Callable[[Tensor, Tensor], bool]

_TRIAL_TOKENS = 8


class Mixture:
    """A model's experts and routers. That of a dense model is empty."""

    def __init__(self, model: Any, body: Any, layout: ModelLayout, family: Experts | None) -> None:
        self.layers: dict[str, ExpertsLayer] = {}
        """The expert modules by their paths, in the model's order."""
        self._body = body
        self._family = family
        self.router_modules = []
        self._routers: Routers | None = None
        for path, matrices in layout.experts.items():
            block = model.get_submodule(path.rpartition(".")[0])
            if family:
                if family.standardize:
                    family.standardize(block)
                self.router_modules.append(getattr(block, family.router))
            self.layers[path] = ExpertsLayer(model.get_submodule(path), matrices)

    @property
    def replays_routes(self) -> bool:
        return self._routers is not None

    @torch.enable_grad()
    def enable_fast_paths(self, fast_paths: FastPaths, hidden_size: int, agree: Agree) -> None:
        """Switches on what passes its trial. The first layer with experts stands for them all.

        Call this before the model is sharded, while its weights are whole.
        """
        if not self.layers or self._family is None:
            return
        weights = self._family.weights
        router = self.router_modules[0]
        layer = next(iter(self.layers.values()))
        first_matrix = getattr(layer.module, next(iter(layer.matrices)))
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(first_matrix)

        def route() -> tuple[Tensor, Tensor, Tensor]:
            scores_T_E, weights_T_K, experts_T_K = router(random(_TRIAL_TOKENS, hidden_size))
            # This comes before any indexing: after an index that is out of bounds, a process cannot use its GPU again.
            if experts_T_K.is_floating_point() or experts_T_K.shape != weights_T_K.shape:
                raise NotImplementedError("the router does not return its scores, weights and experts in that order")
            return scores_T_E, weights_T_K, experts_T_K

        def has_same_weights() -> bool:
            scores_T_E, weights_T_K, experts_T_K = route()
            return agree(weights(router, scores_T_E, experts_T_K), weights_T_K)

        def has_same_outputs() -> bool:
            _, weights_T_K, experts_T_K = route()
            lora = {}
            for name, matrix in layer.matrices.items():
                down = random(matrix.experts, matrix.inputs, 1) / matrix.inputs**0.5
                up = random(matrix.experts, 1, matrix.outputs)
                lora[name] = padded_lora(down.requires_grad_(), up, first_matrix.dtype)
            hidden_T_H = random(_TRIAL_TOKENS, next(iter(layer.matrices.values())).inputs)
            first_down = next(iter(lora.values())).down_E_I_R
            outputs = []
            grads: list[Tensor] = []
            for compute in (layer.grouped, layer.merged):
                outputs.append(compute(lora, hidden_T_H, experts_T_K, weights_T_K))
                grads += torch.autograd.grad(outputs[-1].square().sum(), first_down)
            return agree(*outputs) and agree(*grads)

        if fast_paths.try_out(FastPath.GROUPED_EXPERTS, has_same_outputs):
            for each in self.layers.values():
                each.is_grouped = True
        if fast_paths.try_out(FastPath.ROUTING_REPLAY, has_same_weights):
            self._routers = Routers(self._body, self.router_modules, weights)

    def fixed_routes(self) -> AbstractContextManager[None]:
        """Returns a context in which no token's experts depend on rounding."""
        return self._routers.using_first_experts() if self._routers else nullcontext()
