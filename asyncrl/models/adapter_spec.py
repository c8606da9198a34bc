"""Which weights of a model have a LoRA adapter, and the names and shapes of the adapter's tensors.

The trainer, the engines and the code that reads stored adapters all follow this one description. An engine that
ignored one of the trainer's tensors would sample from other weights than are trained, and nothing would crash.
The names and shapes are peft's, so plain peft loads the adapter.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from asyncrl.config.schema import Lora
from asyncrl.models.experts import ExpertLora, padded_lora
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import ExpertMatrix, layout_of, short_name
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.weights.adapter import Adapter

EXPERTS = "experts"
"""The entry of `lora.targets` that stands for the routed experts of every layer."""

_MAMBA_STEP_LAYER = "dt_proj"  # transformers reads its weight without calling it, so an adapter would never train.


def tensor_names(layer: str) -> tuple[str, str]:
    """Returns the names that a PEFT folder gives to the A and B matrices of the layer at this path."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


@dataclass(frozen=True)
class ExpertAdapter:
    """The adapter on one matrix of one layer's experts. Each expert has its own A and B, and peft stacks them."""

    module: str
    """The path of the experts' module."""
    parameter: str
    """The matrix's name in that module, such as "down_proj"."""
    matrix: ExpertMatrix
    rank: int
    name_a: str
    name_b: str

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        matrix = self.matrix
        side_a = matrix.outputs if matrix.is_flipped_in_peft else matrix.inputs
        side_b = matrix.inputs if matrix.is_flipped_in_peft else matrix.outputs
        return {self.name_a: (matrix.experts * self.rank, side_a), self.name_b: (side_b, self.rank * matrix.experts)}

    def factors(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns `down` and `up`, such that expert e adds `input @ down[e] @ up[e]` times the scale to its output."""
        a = tensors[self.name_a].unflatten(0, (self.matrix.experts, self.rank))
        b = tensors[self.name_b].unflatten(1, (self.rank, self.matrix.experts)).permute(2, 0, 1)
        if self.matrix.is_flipped_in_peft:
            return b, a
        return a.mT, b.mT


class AdapterSpec:
    """The adapter that a `[lora]` table means for one model. It refuses a target that the model lacks."""

    def __init__(self, files: ModelFiles, lora: Lora) -> None:
        self.lora = lora
        self.layout = layout_of(files)
        layout = self.layout
        self.all_targets = sorted(layout.decoder_layer_names | ({EXPERTS} if layout.experts else set()))
        """Every name that `lora.targets` may list."""
        left_out = {*layout.router_names, *files.family.frozen, _MAMBA_STEP_LAYER}
        self.default_targets = [target for target in self.all_targets if target not in left_out]
        """What an empty `lora.targets` means."""
        for target in lora.targets:
            if target not in self.all_targets:
                advice = f"Choose from: {', '.join(self.all_targets)}."
                raise UserError(f'lora.targets: this model has no layer "{target}" that can be adapted. {advice}')
        self.targets = sorted(set(lora.targets or self.default_targets))
        """The short names of the adapted linear layers, and `EXPERTS` if the experts are adapted."""
        self.layers = {path: shape for path, shape in layout.linear.items() if short_name(path) in self.targets}
        """The adapted linear layers by their paths, in the model's order."""
        self.experts = self._expert_adapters()
        """The adapted matrices of experts, in the model's order."""

        self.shapes: dict[str, tuple[int, ...]] = {}
        """The shape of each of the adapter's tensors, by its name."""
        for path, shape in self.layers.items():
            name_a, name_b = tensor_names(path)
            self.shapes[name_a] = (lora.rank, shape.inputs)
            self.shapes[name_b] = (shape.outputs, lora.rank)
        for adapter in self.experts:
            self.shapes.update(adapter.shapes)

    @property
    def explicit_lora(self) -> Lora:
        """The table with every default spelt out. Two tables mean the same adapter if these are equal."""
        expert_ranks = {each.parameter: each.rank for each in self.experts}
        return self.lora.model_copy(update={"targets": self.targets, "expert_rank": expert_ranks or None})

    @property
    def parameters(self) -> int:
        """The number of the adapter's own parameters."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def adapted_share(self) -> float:
        """The share of the whole model's weights that lie in a matrix with an adapter."""
        adapted = sum(shape.inputs * shape.outputs for shape in self.layers.values())
        adapted += sum(each.matrix.experts * each.matrix.inputs * each.matrix.outputs for each in self.experts)
        return adapted / self.layout.parameters

    def tensors(self, adapter: Adapter) -> dict[str, Tensor]:
        """Returns the adapter's tensors by name. It refuses an adapter with any missing, extra or misshapen tensor."""
        tensors = safetensors.torch.load(adapter.data)
        if mismatch := self.first_mismatch(tensors):
            raise UserError(f"The adapter does not fit this model and [lora]: {mismatch}.")
        return tensors

    def first_mismatch(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Describes the first tensor whose name or shape differs from the spec, or returns None if all agree."""
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        for name in sorted(shapes.keys() | self.shapes.keys()):
            found = shapes.get(name, "absent")
            expected = self.shapes.get(name, "absent")
            if found != expected:
                return f"{name} is {found}, not {expected}"
        return None

    def expert_lora(self, module: str, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, ExpertLora]:
        """Returns the adapter of one layer's experts in the form that its `ExpertsLayer` applies."""
        lora = {}
        for adapter in self.experts:
            if adapter.module == module:
                down, up = adapter.factors(tensors)
                lora[adapter.parameter] = padded_lora(down, up * self.lora.scale, dtype)
        return lora

    def peft_modules(self) -> list[str] | str:
        """Returns the `target_modules` with which peft adapts exactly the spec's linear layers."""
        if self.layout.experts:
            # In some mixtures peft takes a short name such as "up_proj", or a pattern, to mean the experts too.
            return list(self.layers)
        if not self.layout.language_model_path:
            return self.targets
        # A vision tower has layers with the same short names as the language model's.
        prefix = re.escape(self.layout.language_model_path)
        return rf"{prefix}\.(.*\.)?({'|'.join(self.targets)})"

    def peft_expert_fields(self) -> dict[str, Any]:
        """Returns the fields of adapter_config.json with which peft adapts the experts. All have the same scale."""
        if not self.experts:
            return {}
        ranks = {f"{short_name(each.module)}.{each.parameter}": each.rank for each in self.experts}
        other_ranks = {name: rank for name, rank in ranks.items() if rank != self.lora.rank}
        return {
            # With whole paths, peft refuses a class whose layers have other names, instead of loading nothing.
            "target_parameters": [f"{each.module}.{each.parameter}" for each in self.experts],
            "rank_pattern": other_ranks,
            "alpha_pattern": {name: rank * self.lora.scale for name, rank in other_ranks.items()},
        }

    def _expert_adapters(self) -> list[ExpertAdapter]:
        if EXPERTS not in self.targets:
            if self.lora.expert_rank is not None:
                advice = f'Add "{EXPERTS}" to lora.targets' if self.layout.experts else "Remove lora.expert_rank"
                raise UserError(f"lora.expert_rank is set, but no experts are adapted. {advice}.")
            return []
        adapters = []
        for path, matrices in self.layout.experts.items():
            ranks = self._expert_ranks(list(matrices))
            for index, (parameter, rank) in enumerate(ranks.items()):
                # peft wraps the module once for each matrix, so the earlier ones lie deeper.
                wrappers = ".base_layer" * (len(ranks) - 1 - index)
                adapters.append(
                    ExpertAdapter(path, parameter, matrices[parameter], rank, *tensor_names(path + wrappers))
                )
        return adapters

    def _expert_ranks(self, parameters: list[str]) -> dict[str, int]:
        """Returns the rank of each adapted matrix, in the order of `parameters`."""
        setting = self.lora.expert_rank
        if not isinstance(setting, dict):
            # A token uses several experts at once, so between them they give it about `lora.rank`.
            default = max(1, self.lora.rank // self.layout.experts_per_token)
            return dict.fromkeys(parameters, setting or default)
        for name in setting:
            if name not in parameters:
                raise UserError(
                    f'lora.expert_rank: the experts have no matrix "{name}". {suggestion(name, parameters)}'
                )
        return {name: setting[name] for name in parameters if name in setting}
