"""Translates an adapter into the names, shapes and rank that SGLang loads.

SGLang finds a tensor's layer by its number and its last name, so the rest of a path needs no change. It gives a whole
adapter one rank, and it takes the experts' factors as three-dimensional tensors.

Shape suffixes: E is the experts, R the rank, and I and O a matrix's inputs and outputs.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from asyncrl.config.schema import Lora
from asyncrl.engines.sglang.targets import server_targets
from asyncrl.models.adapter_spec import AdapterSpec, tensor_names
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import short_name
from asyncrl.weights.adapter import Adapter

_MLP_TARGETS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}


class ServedAdapter:
    """The form that a run's adapters have on SGLang. Each adds to every weight exactly what the trainer's does."""

    def __init__(self, files: ModelFiles, lora: Lora, dtype: str) -> None:
        spec = AdapterSpec(files, lora)
        self.spec = spec
        ranks = [adapter.rank for adapter in spec.experts]
        if spec.layers:
            ranks.append(lora.rank)
        self.rank = max(ranks, default=lora.rank)
        """The largest rank in the adapter. Factors of a smaller one are padded with zeros."""
        self.targets = server_targets(spec, files.family)
        """The names under which SGLang knows the adapted layers."""
        has_shared_experts = any(".shared_expert" in path for path in spec.layout.linear)
        self.needs_unfused_experts = has_shared_experts and not _MLP_TARGETS.isdisjoint(self.targets)
        """Whether SGLang must not fuse the shared experts with the routed ones. It has no adapter for a fused one."""
        self._arrange_outputs = files.family.sglang.arrange_outputs
        self._text_config = files.config.get_text_config()
        # Padded experts are most of an upload, and the server would round them to its dtype anyway.
        self._expert_dtype = torch.bfloat16 if dtype == "bfloat16" else torch.float32

    @property
    def parameters(self) -> int:
        """About how many numbers the server keeps for one adapter."""
        features = sum(shape.inputs + shape.outputs for shape in self.spec.layers.values())
        for adapter in self.spec.experts:
            copies_of_a = 2 if adapter.parameter == "gate_up_proj" else 1
            features += adapter.matrix.experts * (copies_of_a * adapter.matrix.inputs + adapter.matrix.outputs)
        return self.rank * features

    def peft_config(self) -> dict[str, Any]:
        """Returns the adapter's config. Its alpha keeps the scale, which SGLang takes to be alpha / rank."""
        lora = self.spec.lora
        alpha = lora.alpha * (self.rank / lora.rank)
        return {"peft_type": "LORA", "r": self.rank, "lora_alpha": alpha, "target_modules": self.targets}

    def translate(self, adapter: Adapter) -> Adapter:
        """Returns the adapter as a file for SGLang. One that needs no change is returned as it is."""
        if not self.spec.experts and not self._arrange_outputs:
            return adapter
        return Adapter(safetensors.torch.save(self.tensors(adapter), {"format": "pt"}))

    def tensors(self, adapter: Adapter) -> dict[str, Tensor]:
        """Returns the tensors that SGLang loads, each with a storage of its own."""
        tensors = {}
        for path, a, whole_b in self._factors(self.spec.tensors(adapter)):
            padding = self.rank - whole_b.shape[-1]
            for layer, b in self._arranged(path, whole_b).items():
                name_a, name_b = tensor_names(layer)
                tensors[name_a] = torch.nn.functional.pad(a, (0, 0, 0, padding)).contiguous()
                tensors[name_b] = torch.nn.functional.pad(b, (0, padding)).contiguous()
        return tensors

    def _factors(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yields each adapted matrix's path, with A as (R, I) and B as (O, R). Those of experts have E in front."""
        for path in self.spec.layers:
            name_a, name_b = tensor_names(path)
            yield path, tensors[name_a], tensors[name_b]
        for adapter in self.spec.experts:
            down_E_I_R, up_E_R_O = adapter.factors(tensors)
            # SGLang calls the first matrix of an expert without a gate "gate_proj".
            name = "gate_proj" if adapter.parameter == "up_proj" else adapter.parameter
            yield f"{adapter.module}.{name}", down_E_I_R.mT.to(self._expert_dtype), up_E_R_O.mT.to(self._expert_dtype)

    def _arranged(self, path: str, b: Tensor) -> dict[str, Tensor]:
        """Returns B for each of the layers that stand for this one on SGLang, by their paths."""
        if self._arrange_outputs is None:
            return {path: b}
        name = short_name(path)
        parts = self._arrange_outputs(self._text_config, name, b)
        return {path.removesuffix(name) + part_name: part for part_name, part in parts.items()}
