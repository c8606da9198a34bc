"""Adds the LoRA layers of an `AdapterSpec` to a model."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import peft
import torch
from torch import Tensor

from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.base import BaseModel
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import Attribute


@dataclass(frozen=True)
class LoraLayers:
    """What `add_lora` added to a model."""

    parameters: dict[str, torch.nn.Parameter]
    """The float32 parameters, under the names that a PEFT folder gives them."""
    config: peft.LoraConfig
    spec: AdapterSpec

    def config_json(self, files: ModelFiles, attributes: Sequence[Attribute]) -> str:
        """Returns the text of adapter_config.json. With `attributes` it describes a reward model."""
        notes: dict[str, Any] = {"model": files.fingerprint}
        fields = self.config.to_dict() | self.spec.peft_expert_fields()
        fields["target_modules"] = self.spec.peft_modules()  # peft shortens a long list in its own config.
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
    """Adds the spec's linear LoRA layers to `model` in place, with initial values that depend only on `seed`."""
    alpha = spec.lora.alpha
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.lora.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        target_modules=spec.peft_modules(),
        fan_in_fan_out=spec.layout.transposed,
    )
    if not spec.layers:
        return LoraLayers({}, config, spec)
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
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.__class__ = _LoraLinear
    return LoraLayers(parameters, config, spec)


def add_expert_lora(model: BaseModel, spec: AdapterSpec, seed: int) -> dict[str, torch.nn.Parameter]:
    """Gives the spec's experts their adapters, and returns the float32 parameters by name.

    They start as peft's would. peft's own layer is not used, since it builds every expert's matrix in each pass.
    """
    generator = torch.Generator().manual_seed(seed)
    parameters = {}
    for adapter in spec.experts:
        shape_a = adapter.shapes[adapter.name_a]
        bound = shape_a[1] ** -0.5
        weight_a = torch.empty(shape_a).uniform_(-bound, bound, generator=generator)
        weight_b = torch.zeros(adapter.shapes[adapter.name_b])
        parameters[adapter.name_a] = torch.nn.Parameter(weight_a.to(model.device))
        parameters[adapter.name_b] = torch.nn.Parameter(weight_b.to(model.device))
    for path, layer in model.mixture.layers.items():
        layer.lora = partial(spec.expert_lora, path, parameters, model.dtype)
    return parameters


class _LoraLinear(peft.tuners.lora.Linear):  # type: ignore[misc]
    """Computes a LoRA layer in the model's dtype, as the engines do. peft's own makes more passes over the output."""

    def forward(self, inputs: Tensor) -> Tensor:
        weight_a = self.lora_A["default"].weight.to(inputs.dtype)
        weight_b = self.lora_B["default"].weight.to(inputs.dtype)
        inputs_T_I = inputs.flatten(0, -2)
        low_rank_T_R = (inputs_T_I @ weight_a.T) * self.scaling["default"]
        output_T_O: Tensor = self.base_layer(inputs_T_I)
        if torch.compiler.is_compiling():  # A sum is fused into the next kernel, while `addmm_` would become a copy.
            output_T_O = output_T_O + low_rank_T_R @ weight_b.T
        else:
            output_T_O.addmm_(low_rank_T_R, weight_b.T)
        return output_T_O.view(*inputs.shape[:-1], -1)
