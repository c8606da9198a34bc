"""A model's linear layers and their sizes, found without loading its weights."""

from typing import NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from asyncrl.models.files import ModelFiles


class LinearShape(NamedTuple):
    """The numbers of input and output features of a linear layer."""

    inputs: int
    outputs: int


class ModelLayout:
    """Describes a model's architecture, which it builds on the meta device. `AdapterSpec` chooses among its layers."""

    def __init__(self, files: ModelFiles) -> None:
        with torch.device("meta"):
            model = files.loader.from_config(files.config)
        decoder = model.get_decoder()
        decoder_modules = set(decoder.modules())
        output_layer = model.get_output_embeddings()

        self.parameters: int = sum(parameter.numel() for parameter in model.parameters())
        """The number of parameters in the whole model."""
        self.transposed = any(isinstance(module, Conv1D) for module in decoder_modules)
        """Whether linear layers store their weights as (inputs, outputs), as GPT-2's do."""
        self.linear: dict[str, LinearShape] = {}
        """Every linear layer by its path, except the output layer and those of a vision tower."""
        self.decoder_layer_names: set[str] = set()
        """The short names of the decoder's linear layers, such as "q_proj"."""
        self.language_model_path = ""
        """The decoder's path within a vision-language model. It is empty for a text model."""

        for path, module in model.named_modules():
            if files.images.is_supported and module is decoder:
                self.language_model_path = path
            if files.images.is_supported and module not in decoder_modules:
                continue
            if isinstance(module, torch.nn.Linear | Conv1D) and module is not output_layer:
                self.linear[path] = _shape_of(module)
                if module in decoder_modules:
                    self.decoder_layer_names.add(short_name(path))


def short_name(path: str) -> str:
    """Returns the last part of a layer's path, which is what `lora.targets` lists."""
    return path.rpartition(".")[2]


def _shape_of(layer: torch.nn.Linear | Conv1D) -> LinearShape:
    rows, columns = layer.weight.shape
    if isinstance(layer, Conv1D):
        return LinearShape(inputs=rows, outputs=columns)
    return LinearShape(inputs=columns, outputs=rows)
