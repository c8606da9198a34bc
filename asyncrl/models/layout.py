"""A model's layers and their sizes, found without loading its weights."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from asyncrl.models.attention import Window
from asyncrl.models.files import ModelFiles

_ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_ROUTER_NAMES = ("router", "gate", "shared_expert_gate")
_ROUTER_CLASS = re.compile("Router|Gating")
# peft refuses an adapter on `out_proj` in these, because Mamba's fused kernel would read past it.
_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


class LinearShape(NamedTuple):
    """The numbers of input and output features of a linear layer."""

    inputs: int
    outputs: int


class ExpertMatrix(NamedTuple):
    """One three-dimensional parameter, which holds the same matrix of every expert of a layer."""

    experts: int
    inputs: int
    outputs: int
    is_transposed: bool
    """Whether it is stored as (experts, inputs, outputs), and not as (experts, outputs, inputs)."""
    is_flipped_in_peft: bool
    """Whether peft takes its inputs for its outputs. peft's A then acts on the output's side, and B on the input's."""


class RouteShape(NamedTuple):
    """In each of `layers` layers, a token is sent to `top_k` of `experts` experts."""

    layers: int
    top_k: int
    experts: int


@lru_cache(maxsize=4)
def layout_of(files: ModelFiles) -> "ModelLayout":
    """Returns the model's layout, which takes about a second to find for a large model."""
    return ModelLayout(files)


class ModelLayout:
    """Describes a model's architecture, which it builds on the meta device. `AdapterSpec` chooses among its layers."""

    def __init__(self, files: ModelFiles) -> None:
        with torch.device("meta"):
            model = files.loader.from_config(files.config)
        self._config = files.config.get_text_config()
        self._family = files.family
        decoder = decoder_of(model)
        decoder_modules = set(decoder.modules())
        output_layer = model.get_output_embeddings()

        self.parameters: int = sum(parameter.numel() for parameter in model.parameters())
        """The number of parameters in the whole model."""
        self.transposed = any(isinstance(module, Conv1D) for module in decoder_modules)
        """Whether linear layers store their weights as (inputs, outputs), as GPT-2's do."""
        self.has_sinks = any(hasattr(module, "sinks") for module in decoder_modules)
        """Whether its attention has sinks, as gpt-oss's does."""
        self.has_soft_cap = bool(getattr(self._config, "attn_logit_softcapping", None))
        """Whether its attention scores are capped, as Gemma 2's are."""
        self.linear: dict[str, LinearShape] = {}
        """Every linear layer by its path, except the output layer and those of a vision tower."""
        self.decoder_layer_names: set[str] = set()
        """The short names of the decoder's linear layers that can have an adapter, such as "q_proj"."""
        self.router_names: set[str] = set()
        """Those of them that decide how much of an expert a token gets."""
        self.experts: dict[str, dict[str, ExpertMatrix]] = {}
        """The matrices of every layer's experts, by their module's path and their own name, in the model's order."""
        self.recurrent: list[str] = []
        """The paths of the recurrent layers for which the family has a `Mixer`."""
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
                    parent = model.get_submodule(path.rpartition(".")[0])
                    self._add_name(short_name(path), module, parent)
            elif matrices := self._expert_matrices(module):
                self.experts[path] = matrices
            elif self._family.mixer and type(module).__name__.endswith(self._family.mixer.class_suffix):
                self.recurrent.append(path)

        layer_types = getattr(self._config, "layer_types", None)
        self.windows = self._windows(layer_types)
        """Each layer's attention window, or None where it has none."""
        # A recurrent layer comes with a short convolution, also in families that list no layer types.
        convolutions = sum(isinstance(module, torch.nn.Conv1d) for module in decoder_modules)
        has_other_layer_types = not set(layer_types or ()) <= _ATTENTION_TYPES and self._family.mixer is None
        self.has_unknown_mixers = convolutions > len(self.recurrent) or has_other_layer_types
        """Whether some layers mix tokens in a way that asyncrl cannot run over a tree."""
        body = decoder if hasattr(decoder, "is_backend_compatible") else model
        has_attention_interface = self._family.name != "" or body.is_backend_compatible()
        self.allows_trees = has_attention_interface and not self.has_unknown_mixers
        """Whether prefix trees are worth a trial."""

    @property
    def distinct_windows(self) -> list[Window | None]:
        return list(dict.fromkeys(self.windows))

    @property
    def experts_per_token(self) -> int:
        """How many experts of a layer a token is sent to. It is 1 if the config does not say."""
        names = ("num_experts_per_tok", "top_k_experts")
        counts = [getattr(self._config, name, None) for name in names]
        return next((count for count in counts if isinstance(count, int)), 1)

    @property
    def route_shape(self) -> RouteShape | None:
        """The shape of one token's routes. It is None if the model has no experts, or its family is unknown."""
        if not self.experts or self._family.experts is None:
            return None
        matrices = next(iter(self.experts.values()))
        return RouteShape(len(self.experts), self.experts_per_token, next(iter(matrices.values())).experts)

    def _add_name(self, name: str, layer: Any, parent: Any) -> None:
        is_refused_by_peft = name == "out_proj" and self._config.model_type in _MAMBA_TYPES
        is_whole_router = _ROUTER_CLASS.search(type(layer).__name__)  # It returns more than a linear layer does.
        if is_refused_by_peft or is_whole_router:
            return
        self.decoder_layer_names.add(name)
        is_beside_experts = name in _ROUTER_NAMES and hasattr(parent, "experts")
        if is_beside_experts or _ROUTER_CLASS.search(type(parent).__name__):
            self.router_names.add(name)

    def _expert_matrices(self, module: Any) -> dict[str, ExpertMatrix]:
        if "Experts" not in type(module).__name__:
            return {}
        peft_transposes = bool(getattr(module, "is_transposed", False))
        is_transposed = peft_transposes or bool(self._family.experts and self._family.experts.is_transposed)
        matrices = {}
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 3:
                experts, inputs, outputs = parameter.shape if is_transposed else parameter.mT.shape
                matrices[name] = ExpertMatrix(experts, inputs, outputs, is_transposed, is_transposed != peft_transposes)
        return matrices

    def _windows(self, layer_types: list[str] | None) -> list[Window | None]:
        size = getattr(self._config, "sliding_window", None)
        sliding = Window(size) if size else None
        if layer_types is None:
            return [sliding] * getattr(self._config, "num_hidden_layers", 0)
        chunk_size = getattr(self._config, "attention_chunk_size", None)
        chunked = Window(chunk_size, is_chunked=True) if chunk_size else None
        by_type = {"sliding_attention": sliding, "chunked_attention": chunked}
        return [by_type.get(layer_type) for layer_type in layer_types]


def decoder_of(model: Any) -> Any:
    """Returns the module that has a model's embeddings and layers. Llama 4's `get_decoder` also has the head."""
    decoder = model.get_decoder()
    return decoder.model if hasattr(decoder, "lm_head") and hasattr(decoder, "model") else decoder


def short_name(path: str) -> str:
    """Returns the last part of a layer's path, which is what `lora.targets` lists."""
    return path.rpartition(".")[2]


def _shape_of(layer: torch.nn.Linear | Conv1D) -> LinearShape:
    rows, columns = layer.weight.shape
    if isinstance(layer, Conv1D):
        return LinearShape(inputs=rows, outputs=columns)
    return LinearShape(inputs=columns, outputs=rows)
