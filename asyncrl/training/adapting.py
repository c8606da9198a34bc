"""Giving a model its LoRA layers, through peft."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import peft
import torch
from torch import Tensor

from asyncrl.config.schema import Lora
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import ModelLayout
from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import Attribute


def lora_config(files: ModelFiles, lora: Lora) -> Any:
    """PEFT's settings, with the targets checked against the model's layers. It loads no weights."""
    skeleton = ModelLayout(files)
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        target_modules=skeleton.peft_targets(lora),
        fan_in_fan_out=skeleton.transposed,
    )


def describe(config: Any, files: ModelFiles, attributes: Sequence[Attribute]) -> str:
    """adapter_config.json"""
    described = config.to_dict() | {"base_model_name_or_path": files.name, "revision": files.commit}
    notes: dict[str, Any] = {"model": files.fingerprint}
    if attributes:
        described |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        notes["attributes"] = list(map(asdict, attributes))
    described |= {"inference_mode": True, "auto_mapping": {"asyncrl": notes}}
    return json.dumps(described, indent=2, sort_keys=True, default=sorted)


def add_lora(model: Any, config: Any, seed: int) -> dict[str, torch.nn.Parameter]:
    """Change `model` in place. Gives the new float32 parameters under the names that a PEFT folder has for them."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            wrapped = peft.get_peft_model(model, config, autocast_adapter_dtype=True).eval()
        except ValueError as error:
            raise UserError(f"peft cannot adapt this model: {error} Choose other lora.targets.") from None
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.forward = partial(_forward, layer)
    return {name.replace(".default", ""): p for name, p in wrapped.named_parameters() if p.requires_grad}


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    """Plain LoRA in the model's dtype, as it is sampled. peft's own takes several more passes over the output."""
    down, up = (factor["default"].weight.to(inputs.dtype) for factor in (layer.lora_A, layer.lora_B))
    base, narrowed = layer.base_layer(inputs), inputs.flatten(0, -2) @ down.T
    return torch.addmm(base.flatten(0, -2), narrowed * layer.scaling["default"], up.T).view(base.shape)
