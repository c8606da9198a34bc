"""A model's layers and their sizes, found without loading its weights."""

import re

import torch
from transformers.pytorch_utils import Conv1D

from asyncrl.config.schema import Lora
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError, suggestion


class ModelLayout:
    def __init__(self, files: ModelFiles) -> None:
        with torch.device("meta"):
            model = files.loader.from_config(files.config)
        decoder, head = set(model.get_decoder().modules()), model.get_output_embeddings()
        self.parameters: int = sum(parameter.numel() for parameter in model.parameters())
        self.transposed = any(isinstance(layer, Conv1D) for layer in decoder)
        self.linear: dict[str, tuple[int, int]] = {}
        """Each linear layer's inputs and outputs, but for the head's and a vision tower's."""
        self._names: set[str] = set()
        self._within = ""
        for name, layer in model.named_modules():
            if files.images.sees and layer is model.get_decoder():
                self._within = name
            if files.images.sees and layer not in decoder:
                continue
            if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head:
                rows, columns = layer.weight.shape
                self.linear[name] = (rows, columns) if isinstance(layer, Conv1D) else (columns, rows)
                if layer in decoder:
                    self._names.add(_last_part(name))

    def targets(self, lora: Lora) -> list[str]:
        for target in lora.targets:
            if target not in self._names:
                advice = suggestion(target, self._names)
                raise UserError(f'lora.targets: this model has no linear layer "{target}". {advice}')
        return sorted(set(lora.targets) or self._names)

    def peft_targets(self, lora: Lora) -> list[str] | str:
        """A vision tower has layers of the same names, which a pattern leaves out."""
        targets = self.targets(lora)
        return rf"{re.escape(self._within)}\.(.*\.)?({'|'.join(targets)})" if self._within else targets

    def adapted(self, lora: Lora) -> dict[str, tuple[int, int]]:
        targets = self.targets(lora)
        return {name: sizes for name, sizes in self.linear.items() if _last_part(name) in targets}


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
