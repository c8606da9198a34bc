"""A reward model that `asyncrl reward-model` trained, loaded for scoring."""

from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput

from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.base import language_model
from asyncrl.models.files import ModelFiles
from asyncrl.models.stored_adapter import StoredAdapter
from asyncrl.weights.adapter import HEAD, read_peft_folder
from asyncrl.weights.peft_config import read_peft_config


class RewardModel(torch.nn.Module):
    """The class that was trained, with the adapter, and the head on its last token's hidden state.

    It is loaded as the trainer loads it, so a quantised base or an adapter of the first release scores as in training.
    """

    def __init__(self, files: ModelFiles, folder: Path, dtype: torch.dtype) -> None:
        super().__init__()
        stored = StoredAdapter(read_peft_folder(folder), read_peft_config(folder)).fitted_to(files)
        tensors = safetensors.torch.load(stored.adapter.data)
        self.head_A_H = torch.nn.Parameter(tensors.pop(HEAD).float())

        spec = AdapterSpec(files, stored.lora(files))
        config = peft.LoraConfig(
            r=spec.lora.rank,
            lora_alpha=stored.peft_config["lora_alpha"],
            target_modules=spec.peft_modules(),
            fan_in_fan_out=spec.layout.transposed,
            **spec.peft_expert_fields(),
        )
        model = files.load(dtype)
        self.body = language_model(model, files)
        peft.set_peft_model_state_dict(peft.get_peft_model(model, config), tensors)

    def forward(self, input_ids: Tensor, **inputs: Tensor) -> SequenceClassifierOutput:
        hidden_B_T_H = self.body(input_ids=input_ids, use_cache=False, **inputs).last_hidden_state
        outputs_B_A: Any = hidden_B_T_H[:, -1].float() @ self.head_A_H.T
        return SequenceClassifierOutput(logits=outputs_B_A)
