"""Whether an adapter is the one that the run trains. An engine that passed over a tensor would sample other weights."""

import safetensors.torch
from torch import Tensor

from asyncrl.config.schema import Lora
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import ModelLayout
from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import Adapter


def tensor_names(layer: str) -> tuple[str, str]:
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


class AdapterSpec:
    def __init__(self, files: ModelFiles, lora: Lora) -> None:
        skeleton = ModelLayout(files)
        self.lora, self.targets = lora, skeleton.targets(lora)
        self.layers = skeleton.adapted(lora)
        self._shapes: dict[str, tuple[int, ...]] = {}
        for layer, (inputs, outputs) in self.layers.items():
            a, b = tensor_names(layer)
            self._shapes |= {a: (lora.rank, inputs), b: (outputs, lora.rank)}

    def tensors(self, adapter: Adapter) -> dict[str, Tensor]:
        tensors = safetensors.torch.load(adapter.data)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if strays := shapes.items() ^ self._shapes.items():
            name = min(strays)[0]
            found, expected = (each.get(name, "absent") for each in (shapes, self._shapes))
            raise UserError(f"The adapter does not fit this model and [lora]: {name} is {found}, not {expected}.")
        return tensors
