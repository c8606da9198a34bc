"""Which weights of a model have a LoRA adapter, and the names and shapes of the adapter's tensors.

The trainer, the engines and the code that reads stored adapters all follow this one description. An engine that
ignored one of the trainer's tensors would sample from other weights than are trained, and nothing would crash.
"""

from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from asyncrl.config.schema import Lora
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import ModelLayout, short_name
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.weights.adapter import Adapter


def tensor_names(layer: str) -> tuple[str, str]:
    """Returns the names that a PEFT folder gives to the A and B matrices of the layer at this path."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


class AdapterSpec:
    """The adapter that a `[lora]` table means for one model. It refuses a target that the model lacks."""

    def __init__(self, files: ModelFiles, lora: Lora) -> None:
        self.lora = lora
        self.layout = ModelLayout(files)
        self.all_targets = sorted(self.layout.decoder_layer_names)
        """Every name that `lora.targets` may list. An empty `lora.targets` means all of them."""
        for target in lora.targets:
            if target not in self.all_targets:
                advice = suggestion(target, self.all_targets)
                raise UserError(f'lora.targets: this model has no linear layer "{target}". {advice}')
        self.targets = sorted(set(lora.targets or self.all_targets))
        """The short names of the adapted layers."""
        self.layers = {path: shape for path, shape in self.layout.linear.items() if short_name(path) in self.targets}
        """The adapted layers by their paths, in the model's order."""

        self._shapes: dict[str, tuple[int, ...]] = {}
        for path, shape in self.layers.items():
            name_a, name_b = tensor_names(path)
            self._shapes[name_a] = (lora.rank, shape.inputs)
            self._shapes[name_b] = (shape.outputs, lora.rank)

    def tensors(self, adapter: Adapter) -> dict[str, Tensor]:
        """Returns the adapter's tensors by name. It refuses an adapter with any missing, extra or misshapen tensor."""
        tensors = safetensors.torch.load(adapter.data)
        if mismatch := self.first_mismatch(tensors):
            raise UserError(f"The adapter does not fit this model and [lora]: {mismatch}.")
        return tensors

    def first_mismatch(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Describes the first tensor whose name or shape differs from the spec, or returns None if all agree."""
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        for name in sorted(shapes.keys() | self._shapes.keys()):
            found = shapes.get(name, "absent")
            expected = self._shapes.get(name, "absent")
            if found != expected:
                return f"{name} is {found}, not {expected}"
        return None
