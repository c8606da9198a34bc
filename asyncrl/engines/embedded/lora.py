"""Applies LoRA adapters through forward hooks. Nothing is merged into the base weights, so switching is free."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn

from asyncrl.models.adapter_spec import AdapterSpec, tensor_names
from asyncrl.models.base import BaseModel
from asyncrl.models.experts import ExpertLora
from asyncrl.weights.adapter import Adapter


@dataclass(frozen=True)
class LoraWeights:
    """One adapter, ready to apply. The empty one is the base model."""

    linear: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Two matrices for each layer's path. The layer adds `input @ down @ up` to its output. `up` includes the scale."""
    experts: Mapping[str, Mapping[str, ExpertLora]] = field(default_factory=dict)
    """The adapters of each layer's experts, by their module's path."""


class LoraSwitch:
    """Selects the adapter that the model's forward pass uses. Without a `spec` there is only the base model."""

    def __init__(self, model: BaseModel, spec: AdapterSpec | None) -> None:
        self._model = model
        self._spec = spec
        self._active = LoraWeights()
        if spec is not None:
            for name in spec.layers:
                layer = model.model.get_submodule(name)
                layer.register_forward_hook(partial(self._add_to_output, name))
        for path, experts in model.mixture.layers.items():
            experts.lora = partial(self._expert_lora, path)

    def prepare(self, adapter: Adapter) -> LoraWeights:
        """Checks an adapter against the spec, and returns its weights on the model's device and in its dtype."""
        assert self._spec
        tensors = {name: tensor.to(self._model.device) for name, tensor in self._spec.tensors(adapter).items()}
        dtype = self._model.dtype
        linear = {}
        for layer in self._spec.layers:
            name_a, name_b = tensor_names(layer)
            down = tensors[name_a].T
            up = tensors[name_b].T * self._spec.lora.scale
            linear[layer] = (down.to(dtype), up.to(dtype))
        experts = {path: self._spec.expert_lora(path, tensors, dtype) for path in self._model.mixture.layers}
        return LoraWeights(linear, experts)

    @contextmanager
    def using(self, weights: LoraWeights) -> Iterator[None]:
        """Applies an adapter to the forward passes in the block."""
        self._active = weights
        try:
            yield
        finally:
            self._active = LoraWeights()

    def _expert_lora(self, path: str) -> Mapping[str, ExpertLora]:
        return self._active.experts.get(path, {})

    def _add_to_output(self, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if name in self._active.linear:
            down, up = self._active.linear[name]
            low_rank = inputs[0].reshape(-1, len(down)) @ down
            output.view(-1, up.shape[1]).addmm_(low_rank, up)
