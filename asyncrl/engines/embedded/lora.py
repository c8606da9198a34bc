"""Adapters beside the base weights, which stay pristine, so that changing version costs nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

import safetensors.torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from asyncrl.errors import UserError
from asyncrl.models.network import Network
from asyncrl.weights.adapter import Adapter

Factors: TypeAlias = Mapping[str, tuple[Tensor, Tensor]]
"""For each layer by name, the two matrices that its input is multiplied by."""


class LoraSwitch:
    def __init__(self, network: Network, scale: float) -> None:
        self._network, self._scale = network, scale
        self._active: Factors = {}
        self._shapes: dict[str, tuple[int, int]] = {}
        self._adapted: frozenset[str] = frozenset()
        for name, layer in network.model.named_modules():
            if isinstance(layer, nn.Linear | Conv1D):
                rows, columns = layer.weight.shape
                self._shapes[name] = (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)
                layer.register_forward_hook(partial(self._add, name))

    def prepare(self, adapter: Adapter) -> Factors:
        """Every tensor must find its layer: one that is passed over would sample other weights than are trained."""
        tensors = safetensors.torch.load(adapter.data)
        factors = {}
        for name, (inputs, outputs) in self._shapes.items():
            keys = [f"base_model.model.{name}.lora_{side}.weight" for side in "AB"]
            if all(key in tensors for key in keys):
                a, b = (tensors.pop(key).to(self._network.device) for key in keys)
                if a.shape[1:] != (inputs,) or b.shape != (outputs, len(a)):
                    raise UserError(f"The adapter's shapes at {name} do not fit this model.")
                factors[name] = (a.T.to(self._network.dtype), (b.T * self._scale).to(self._network.dtype))
        if tensors or not factors:
            raise UserError(f"The adapter does not fit this model: no layer takes {min(tensors, default='it')}.")
        self._adapted = self._adapted or frozenset(factors)
        if changed := self._adapted.symmetric_difference(factors):
            raise UserError(f"The adapter does not cover the same layers as its earlier versions: {min(changed)}.")
        return factors

    @contextmanager
    def using(self, factors: Factors) -> Iterator[None]:
        self._active = factors
        try:
            yield
        finally:
            self._active = {}

    def _add(self, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if name in self._active:
            down, up = self._active[name]
            output.view(-1, up.shape[1]).addmm_(inputs[0].reshape(-1, len(down)) @ down, up)
