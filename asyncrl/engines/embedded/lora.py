"""Applies LoRA adapters through forward hooks. Nothing is merged into the base weights, so switching is free."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from asyncrl.models.adapter_spec import AdapterSpec, tensor_names
from asyncrl.models.base import BaseModel
from asyncrl.models.experts import ExpertLora
from asyncrl.models.layout import short_name
from asyncrl.weights.adapter import Adapter

_ALL_TOKENS = slice(None)


@dataclass(frozen=True)
class LoraWeights:
    """One adapter, ready to apply. The empty one is the base model."""

    linear: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Two matrices for each layer's path. The layer adds `input @ down @ up` to its output. `up` includes the scale."""
    experts: Mapping[str, Mapping[str, ExpertLora]] = field(default_factory=dict)
    """The adapters of each layer's experts, by their module's path."""


class LoraSwitch:
    """Selects the adapters that the model's forward pass uses. Without a `spec` there is only the base model."""

    def __init__(self, model: BaseModel, spec: AdapterSpec | None) -> None:
        self._model = model
        self._spec = spec
        self._active: Sequence[tuple[slice, LoraWeights]] = ()
        for name in model.layout.linear:
            if spec and short_name(name) in spec.all_targets:
                layer = model.model.get_submodule(name)
                layer.register_forward_hook(partial(self._add_to_output, name))
        for path, experts in model.mixture.layers.items():
            experts.lora = partial(self._expert_lora, path)

    def prepare(self, adapter: Adapter, spec: AdapterSpec | None = None) -> LoraWeights:
        """Checks an adapter against its spec, by default the switch's own, and returns its weights for the model."""
        assert self._spec, "an engine for the base model takes no adapter"
        spec = spec or self._spec
        tensors = {name: tensor.to(self._model.device) for name, tensor in spec.tensors(adapter).items()}
        dtype = self._model.dtype
        linear = {}
        for layer in spec.layers:
            name_a, name_b = tensor_names(layer)
            down = tensors[name_a].T
            up = tensors[name_b].T * spec.lora.scale
            linear[layer] = (down.to(dtype), up.to(dtype))
        experts = {path: spec.expert_lora(path, tensors, dtype) for path in self._model.mixture.layers}
        return LoraWeights(linear, experts)

    def trial_weights(self, seed: int) -> LoraWeights:
        """Returns a random adapter of rank 1 on the spec's linear layers, or the base model if there is no spec."""
        if self._spec is None:
            return LoraWeights()
        device = self._model.device
        dtype = self._model.dtype
        generator = torch.Generator().manual_seed(seed)
        linear = {}
        for layer, shape in self._spec.layers.items():
            down = torch.randn(shape.inputs, 1, generator=generator) / shape.inputs**0.5
            up = 0.1 * torch.randn(1, shape.outputs, generator=generator)
            linear[layer] = (down.to(device, dtype), up.to(device, dtype))
        return LoraWeights(linear)

    def using(self, weights: LoraWeights) -> AbstractContextManager[None]:
        """Applies an adapter to the forward passes in the block."""
        return self.using_for_tokens([(_ALL_TOKENS, weights)])

    @contextmanager
    def using_for_tokens(self, adapters: Sequence[tuple[slice, LoraWeights]]) -> Iterator[None]:
        """Applies each adapter to its own range of the tokens in a pass. A model with experts takes only one."""
        previous = self._active
        self._active = adapters
        try:
            yield
        finally:
            self._active = previous

    def only_adapter(self) -> LoraWeights | None:
        """Returns the adapter that applies to every token now, or None if there is no such one."""
        return self._active[0][1] if len(self._active) == 1 else None

    def _expert_lora(self, path: str) -> Mapping[str, ExpertLora]:
        if not self._active:
            return {}
        [(_, weights)] = self._active
        return weights.experts.get(path, {})

    def _add_to_output(self, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        for tokens, weights in self._active:
            if name in weights.linear:
                down, up = weights.linear[name]
                inputs_T_I = inputs[0].reshape(-1, len(down))
                output_T_O = output.view(-1, up.shape[1])
                if tokens is not _ALL_TOKENS:
                    inputs_T_I = inputs_T_I[tokens]
                    output_T_O = output_T_O[tokens]
                output_T_O.addmm_(inputs_T_I @ down, up)
