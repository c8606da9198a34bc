"""Reads a PEFT folder's adapter_config.json, and refuses every adapter that is not a plain LoRA.

Many variants store the same tensors as a plain LoRA, and would load without an error. So a field is accepted only if
it is unset or is known here, which also refuses the variants that a later peft adds.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import PEFT_CONFIG_FILE, DamagedAdapter

_DESCRIPTIVE_FIELDS = (
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "task_type",
)
# `StoredAdapter` checks these against the model and the tensors.
_SHAPE_FIELDS = (
    "alpha_pattern",
    "exclude_modules",
    "fan_in_fan_out",
    "layers_pattern",
    "lora_alpha",
    "r",
    "rank_pattern",
    "target_modules",
    "target_parameters",
    "use_rslora",
)
# These act only in training, or only together with a field that is refused.
_INERT_FIELDS = (
    "astra_config",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
)
_PLAIN_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA and OLoRA, subtract the adapter's first value from the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_UNSET: tuple[Any, ...] = (None, False, "", [], {})


def read_any_peft_config(folder: Path) -> dict[str, Any]:
    file = folder / PEFT_CONFIG_FILE
    try:
        return dict(json.loads(file.read_bytes()))
    except OSError as error:
        raise DamagedAdapter(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, TypeError):
        raise DamagedAdapter(f"{file} is damaged.") from None


def read_peft_config(folder: Path) -> dict[str, Any]:
    """Returns the config of a plain LoRA, which may have a classifier's head."""
    config = read_any_peft_config(folder)
    for field in dict.fromkeys(["peft_type", *config]):
        if not _is_plain(config, field):
            advice = "Merge it with peft, and name that as model."
            if field == "alora_invocation_tokens":
                advice = "An aLoRA acts only after those tokens, which asyncrl does not do. Use another adapter."
            raise UserError(f"{folder} is no plain LoRA: it has {field} = {json.dumps(config.get(field))}. {advice}")
    return config


def _is_plain(config: Mapping[str, Any], field: str) -> bool:
    value = config.get(field)
    if field in _PLAIN_VALUES:
        return value in _PLAIN_VALUES[field]
    if field == "modules_to_save" and config.get("task_type") == "SEQ_CLS":
        return True
    is_unset = any(value == unset and type(value) is type(unset) for unset in _UNSET)  # Layer 0 equals False.
    return is_unset or field in (*_DESCRIPTIVE_FIELDS, *_SHAPE_FIELDS, *_INERT_FIELDS)
