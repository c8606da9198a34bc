"""Adds the LoRA layers of an `AdapterSpec` to a model, and puts an adapter's parameters into them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, TypeAlias, cast

import peft
import torch
from torch import Tensor

from asyncrl.models.adapter_spec import AdapterSpec, tensor_names
from asyncrl.models.base import BaseModel
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.training.fused_lora import lora_linear
from asyncrl.weights.adapter import Attribute

Parameters: TypeAlias = dict[str, torch.nn.Parameter]
"""An adapter's float32 parameters, under the names that a PEFT folder gives them."""


def peft_config_json(spec: AdapterSpec, files: ModelFiles, attributes: Sequence[Attribute] = ()) -> str:
    """Returns the text of adapter_config.json. With `attributes` it describes a reward model."""
    notes: dict[str, Any] = {"model": files.fingerprint}
    fields = _peft_config(spec).to_dict() | spec.peft_expert_fields()
    fields["target_modules"] = spec.peft_modules()  # peft keeps a list as a set.
    fields["base_model_name_or_path"] = files.name
    fields["revision"] = files.commit
    fields["inference_mode"] = True
    if attributes:
        fields["task_type"] = "SEQ_CLS"
        fields["modules_to_save"] = ["score"]
        notes["attributes"] = [asdict(attribute) for attribute in attributes]
    fields["auto_mapping"] = {"asyncrl": notes}
    return json.dumps(fields, indent=2, sort_keys=True, default=sorted)  # `default` turns peft's sets into lists


def add_lora(model: Any, spec: AdapterSpec, seed: int) -> Parameters:
    """Adds the spec's linear LoRA layers to `model` in place, with initial values that depend only on `seed`."""
    if not spec.layers:
        return {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            peft_model = peft.get_peft_model(model, _peft_config(spec), autocast_adapter_dtype=True).eval()
        except ValueError as error:
            raise UserError(f"peft cannot adapt this model: {error} Choose other lora.targets.") from None

    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.__class__ = _LoraLinear
    return {
        name.replace(".default", ""): parameter
        for name, parameter in peft_model.named_parameters()
        if parameter.requires_grad
    }


def new_parameters(shapes: Mapping[str, tuple[int, ...]], seed: int, device: torch.device) -> Parameters:
    """Returns factors that are distributed as peft's are at the start: each A is uniform, and each B is zero."""
    generator = torch.Generator().manual_seed(seed)
    parameters = {}
    for name, shape in shapes.items():
        weight = torch.zeros(shape, dtype=torch.float32)
        if name.endswith("lora_A.weight"):
            bound = shape[1] ** -0.5
            weight.uniform_(-bound, bound, generator=generator)
        parameters[name] = torch.nn.Parameter(weight.to(device))
    return parameters


def new_expert_parameters(spec: AdapterSpec, seed: int, device: torch.device) -> Parameters:
    """Returns the experts' factors. peft's layer is not used, since it builds every expert's matrix in each pass."""
    shapes = {name: shape for adapter in spec.experts for name, shape in adapter.shapes.items()}
    return new_parameters(shapes, seed, device)


def use_adapter(model: BaseModel, spec: AdapterSpec, parameters: Parameters) -> None:
    """Makes the model compute with these parameters. A LoRA layer for which there are none adds nothing."""
    for path, layer in model.model.named_modules():
        if isinstance(layer, _LoraLinear):
            name_a, name_b = tensor_names(path)
            layer.lora_A["default"].weight = parameters.get(name_a)
            layer.lora_B["default"].weight = parameters.get(name_b)
            layer.scaling["default"] = spec.lora.scale
    for path, experts in model.mixture.layers.items():
        experts.lora = partial(spec.expert_lora, path, parameters, model.dtype)


def _peft_config(spec: AdapterSpec) -> peft.LoraConfig:
    alpha = spec.lora.alpha
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.lora.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        target_modules=spec.peft_modules(),
        fan_in_fan_out=spec.layout.transposed,
    )


class _LoraLinear(peft.tuners.lora.Linear):  # type: ignore[misc]
    """Computes a LoRA layer in the model's dtype, as the engines do. peft's own makes more passes over the output."""

    def forward(self, inputs: Tensor) -> Tensor:
        if self.lora_A["default"].weight is None:
            return cast(Tensor, self.base_layer(inputs))
        weight_a = self.lora_A["default"].weight.to(inputs.dtype)
        weight_b = self.lora_B["default"].weight.to(inputs.dtype)
        inputs_T_I = inputs.flatten(0, -2)
        scale = self.scaling["default"]
        base_layer = self.base_layer
        if torch.compiler.is_compiling() and type(base_layer) is torch.nn.Linear:
            output_T_O = lora_linear(inputs_T_I, base_layer.weight, weight_a, weight_b, scale)
            if base_layer.bias is not None:
                output_T_O = output_T_O + base_layer.bias
        else:
            low_rank_T_R = (inputs_T_I @ weight_a.T) * scale
            output_T_O = base_layer(inputs_T_I)
            output_T_O.addmm_(low_rank_T_R, weight_b.T)
        return output_T_O.view(*inputs.shape[:-1], -1)
