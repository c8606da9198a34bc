"""An adapter that was read from disk, whether asyncrl or plain peft wrote it, and the `[lora]` table that it has."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import safetensors.torch
from peft.utils.other import get_pattern_key

from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import EXPERTS, AdapterSpec, tensor_names
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of, short_name
from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import HEAD, Adapter, text_only_name

_DAMAGED = "The adapter's files are damaged. Copy them again."
_ADVICE = "Merge it with peft, and name that as model."


@dataclass(frozen=True)
class StoredAdapter:
    """An adapter with its PEFT config, and its step if it comes from a run."""

    adapter: Adapter
    peft_config: dict[str, Any]
    step: int | None = None
    original_checksum: str | None = None
    """The checksum of the file that it was read from, once `fitted_to` may have renamed its tensors."""

    def lora(self, files: ModelFiles) -> Lora:
        """Returns the `[lora]` table that describes this adapter. It lists every target and each expert's rank."""
        try:
            return lora_of(files, self.peft_config, self._renamed_for(files).tensor_names())
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError, re.error):
            raise UserError(_DAMAGED) from None

    def fitted_to(self, files: ModelFiles) -> Self:
        """Returns the adapter under the names of the model's published class. It refuses one that does not fit."""
        spec = AdapterSpec(files, self.lora(files))
        no_experts: dict[str, Any] = {"target_parameters": None, "rank_pattern": {}, "alpha_pattern": {}}
        targets = {"target_modules": spec.peft_modules(), **no_experts, **spec.peft_expert_fields()}
        alpha = spec.lora.alpha
        scale = {"lora_alpha": int(alpha) if alpha.is_integer() else alpha, "use_rslora": False}
        fitted = replace(
            self,
            adapter=self._renamed_for(files),
            peft_config=self.peft_config | targets | scale,
            original_checksum=self.adapter.checksum,
        )
        spec.tensors(fitted.without_reward_head().adapter)  # raises if a tensor does not fit
        return fitted

    def without_reward_head(self) -> Self:
        try:
            tensors = safetensors.torch.load(self.adapter.data)
        except safetensors.SafetensorError:
            raise UserError(_DAMAGED) from None
        if HEAD not in tensors:
            return self
        del tensors[HEAD]
        return replace(self, adapter=Adapter(safetensors.torch.save(tensors, {"format": "pt"})))

    def _renamed_for(self, files: ModelFiles) -> Adapter:
        layout = layout_of(files)
        wrapped_experts = [f"{path}.base_layer" for path in layout.experts]
        layers = [*layout.linear, *layout.experts, *wrapped_experts]
        return self.adapter.with_names(name for layer in layers for name in tensor_names(layer))


def lora_of(files: ModelFiles, peft_config: Mapping[str, Any], names: Iterable[str]) -> Lora:
    """Returns the `[lora]` table of the adapter that has this config, and tensors of these names.

    The linear targets are read from the names, because a config may give them as a pattern.
    """
    layout = layout_of(files)
    layers = {_layer_of(name) for name in names if name != HEAD}
    linear_layers = sorted(layers - layout.experts.keys())
    for layer in linear_layers:
        if layer not in layout.linear or short_name(layer) not in layout.decoder_layer_names:
            raise UserError(
                f"The adapter does not fit this model: it adapts {layer}, which the model lacks or asyncrl cannot "
                f"adapt. If it was trained on this model, merge it with peft, and name that as model."
            )
        if _patterned(peft_config, "rank_pattern", "r", layer) != peft_config["r"]:
            raise UserError(f"The adapter's rank_pattern gives {layer} a rank of its own. {_ADVICE}")

    parameters = _adapted_expert_parameters(files, peft_config)
    # A layer whose rank differs from the last layer's is refused later, for its shape.
    expert_ranks = {short_name(path): _patterned(peft_config, "rank_pattern", "r", path) for path in parameters}
    targets = {short_name(layer) for layer in linear_layers} | ({EXPERTS} if parameters else set())
    alpha = _common_alpha(peft_config, [*linear_layers, *parameters])
    return Lora(rank=peft_config["r"], alpha=alpha, targets=sorted(targets), expert_rank=expert_ranks or None)


def _layer_of(tensor_name: str) -> str:
    """Returns the path of the layer that a tensor adapts. For any other tensor, it returns the tensor's own path."""
    return re.sub(r"(\.base_layer)*\.lora_[AB]\.weight$", "", tensor_name.removeprefix("base_model.model."))


def _adapted_expert_parameters(files: ModelFiles, peft_config: Mapping[str, Any]) -> list[str]:
    """Returns the paths of the experts' matrices that `target_parameters` names.

    Where peft has taken a target such as "up_proj" to mean the experts too, it has added them to that field.
    """
    suffixes = tuple(f".{target}" for target in peft_config.get("target_parameters") or ())
    paths = [f"{module}.{name}" for module, matrices in layout_of(files).experts.items() for name in matrices]
    text_only_suffixes = tuple(map(text_only_name, suffixes))
    return [path for path in paths if f".{text_only_name(path)}".endswith(text_only_suffixes)]


def _common_alpha(peft_config: Mapping[str, Any], paths: list[str]) -> float:
    """Returns the alpha that gives every layer its scale at the config's rank. It refuses scales that differ."""
    alphas = []
    for path in paths:
        rank = _patterned(peft_config, "rank_pattern", "r", path)
        alpha = _patterned(peft_config, "alpha_pattern", "lora_alpha", path)
        if peft_config.get("use_rslora"):
            alpha *= math.sqrt(rank)
        alphas.append(alpha * (peft_config["r"] / rank))
        if not math.isclose(alphas[-1], alphas[0]):
            raise UserError(
                f"The adapter's rank_pattern and alpha_pattern scale {path} differently from {paths[0]}, and asyncrl "
                f"has one scale for all layers. {_ADVICE}"
            )
    return float(alphas[0])


def _patterned(peft_config: Mapping[str, Any], pattern_field: str, field: str, path: str) -> Any:
    """Returns the value that a pattern gives the layer at `path`, or else the config's general value."""
    pattern = peft_config.get(pattern_field) or {}
    for name in (path, text_only_name(path)):
        key = get_pattern_key(pattern, name)
        if key in pattern:
            return pattern[key]
    return peft_config[field]
