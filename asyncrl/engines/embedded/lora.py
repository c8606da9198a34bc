"""Adapters beside the base weights, which stay pristine, so that changing version costs nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

from torch import Tensor, nn

from asyncrl.models.adapter_spec import AdapterSpec, tensor_names
from asyncrl.models.base import BaseModel
from asyncrl.weights.adapter import Adapter

Factors: TypeAlias = Mapping[str, tuple[Tensor, Tensor]]
"""For each layer by name, the two matrices that its input is multiplied by."""


class LoraSwitch:
    def __init__(self, network: BaseModel, fit: AdapterSpec | None) -> None:
        self._network, self._fit = network, fit
        self._active: Factors = {}
        for name in fit.layers if fit else ():
            network.model.get_submodule(name).register_forward_hook(partial(self._add, name))

    def prepare(self, adapter: Adapter) -> Factors:
        assert self._fit
        tensors, dtype = self._fit.tensors(adapter), self._network.dtype
        factors = {}
        for layer in self._fit.layers:
            a, b = (tensors[name].to(self._network.device) for name in tensor_names(layer))
            factors[layer] = a.T.to(dtype), (b.T * self._fit.lora.scale).to(dtype)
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
