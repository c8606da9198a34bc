"""Giving a model its LoRA layers, through peft."""

from typing import Any

import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from asyncrl.config.schema import Lora
from asyncrl.errors import UserError, suggestion
from asyncrl.models.files import ModelFiles


def lora_config(files: ModelFiles, lora: Lora) -> Any:
    """PEFT's settings, with the targets checked against the model's layers. It loads no weights."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(files.config)
    decoder, head = set(model.get_decoder().modules()), model.get_output_embeddings()
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer in decoder and layer is not head
    }
    names = {name.rpartition(".")[2] for name in layers}
    for target in lora.targets:
        if target not in names:
            raise UserError(f'lora.targets: this model has no linear layer "{target}". {suggestion(target, names)}')
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        target_modules=sorted(lora.targets or names),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )


def add_lora(model: Any, config: Any, seed: int) -> dict[str, torch.nn.Parameter]:
    """Change `model` in place. Gives the new float32 parameters under the names that a PEFT folder has for them."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            wrapped = peft.get_peft_model(model, config, autocast_adapter_dtype=True).eval()
        except ValueError as error:
            raise UserError(f"peft cannot adapt this model: {error} Choose other lora.targets.") from None
    return {name.replace(".default", ""): p for name, p in wrapped.named_parameters() if p.requires_grad}
