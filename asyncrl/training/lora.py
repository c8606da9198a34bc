"""Adds the LoRA layers of an `AdapterSpec` to a model, through peft."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import peft
import torch
from torch import Tensor

from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import Attribute


@dataclass(frozen=True)
class LoraLayers:
    """What `add_lora` added to a model."""

    parameters: dict[str, torch.nn.Parameter]
    """The float32 parameters, under the names that a PEFT folder gives them."""
    config: peft.LoraConfig

    def config_json(self, files: ModelFiles, attributes: Sequence[Attribute]) -> str:
        """Returns the text of adapter_config.json. With `attributes` it describes a reward model."""
        notes: dict[str, Any] = {"model": files.fingerprint}
        fields = self.config.to_dict()
        fields["base_model_name_or_path"] = files.name
        fields["revision"] = files.commit
        fields["inference_mode"] = True
        if attributes:
            fields["task_type"] = "SEQ_CLS"
            fields["modules_to_save"] = ["score"]
            notes["attributes"] = [asdict(attribute) for attribute in attributes]
        fields["auto_mapping"] = {"asyncrl": notes}
        return json.dumps(fields, indent=2, sort_keys=True, default=sorted)  # `default` turns peft's sets into lists


def add_lora(model: Any, spec: AdapterSpec, seed: int) -> LoraLayers:
    """Adds the spec's LoRA layers to `model` in place, with initial values that depend only on `seed`.

    peft interprets target names by rules of its own. In some mixtures of experts, for example, it takes "down_proj"
    to mean the fused experts too. So what it built is checked against the spec.
    """
    config = _peft_config(spec)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            peft_model = peft.get_peft_model(model, config, autocast_adapter_dtype=True).eval()
        except ValueError as error:
            raise UserError(f"peft cannot adapt this model: {error} Choose other lora.targets.") from None

    parameters = {
        name.replace(".default", ""): parameter
        for name, parameter in peft_model.named_parameters()
        if parameter.requires_grad
    }
    if mismatch := spec.first_mismatch(parameters):
        raise UserError(
            f"For this model, peft adapts other weights than the linear layers in lora.targets ({mismatch}), so the "
            f"adapter could not be sampled from or exported. Set lora.targets to fewer of {json.dumps(spec.targets)}. "
            "In a mixture of experts, keep only the attention layers."
        )

    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.forward = partial(_lora_forward, layer)
    return LoraLayers(parameters, config)


def _peft_config(spec: AdapterSpec) -> peft.LoraConfig:
    alpha = spec.lora.alpha
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.lora.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        target_modules=_target_modules(spec),
        fan_in_fan_out=spec.layout.transposed,
    )


def _target_modules(spec: AdapterSpec) -> list[str] | str:
    """Returns the spec's targets as peft takes them.

    A vision tower has layers with the same short names as the language model's, so a pattern has to leave it out.
    """
    if not spec.layout.language_model_path:
        return spec.targets
    prefix = re.escape(spec.layout.language_model_path)
    names = "|".join(spec.targets)
    return rf"{prefix}\.(.*\.)?({names})"


def _lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Computes a LoRA layer in the model's dtype, as the engines do. peft's own makes more passes over the output."""
    weight_a = layer.lora_A["default"].weight.to(inputs.dtype)
    weight_b = layer.lora_B["default"].weight.to(inputs.dtype)
    base_output = layer.base_layer(inputs)
    low_rank = inputs.flatten(0, -2) @ weight_a.T
    output = torch.addmm(base_output.flatten(0, -2), low_rank * layer.scaling["default"], weight_b.T)
    return output.view(base_output.shape)
