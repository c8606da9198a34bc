"""Applies LoRA adapters through forward hooks. Nothing is merged into the base weights, so switching is free."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

from torch import Tensor, nn

from asyncrl.models.adapter_spec import AdapterSpec, tensor_names
from asyncrl.models.base import BaseModel
from asyncrl.weights.adapter import Adapter

LoraWeights: TypeAlias = Mapping[str, tuple[Tensor, Tensor]]
"""Two matrices for each layer, by name. The layer adds `input @ down @ up` to its output. `up` includes the scale."""


class LoraSwitch:
    """Selects the adapter that the model's forward pass uses. Without a `spec` there is only the base model."""

    def __init__(self, model: BaseModel, spec: AdapterSpec | None) -> None:
        self._model = model
        self._spec = spec
        self._active: LoraWeights = {}
        if spec is not None:
            for name in spec.layers:
                layer = model.model.get_submodule(name)
                layer.register_forward_hook(partial(self._add_to_output, name))

    def prepare(self, adapter: Adapter) -> LoraWeights:
        """Checks an adapter against the spec, and returns its weights on the model's device and in its dtype."""
        assert self._spec
        tensors = self._spec.tensors(adapter)
        weights = {}
        for layer in self._spec.layers:
            name_a, name_b = tensor_names(layer)
            down = tensors[name_a].to(self._model.device).T
            up = tensors[name_b].to(self._model.device).T * self._spec.lora.scale
            weights[layer] = (down.to(self._model.dtype), up.to(self._model.dtype))
        return weights

    @contextmanager
    def using(self, weights: LoraWeights) -> Iterator[None]:
        """Applies an adapter to the forward passes in the block."""
        self._active = weights
        try:
            yield
        finally:
            self._active = {}

    def _add_to_output(self, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if name in self._active:
            down, up = self._active[name]
            low_rank = inputs[0].reshape(-1, len(down)) @ down
            output.view(-1, up.shape[1]).addmm_(low_rank, up)
