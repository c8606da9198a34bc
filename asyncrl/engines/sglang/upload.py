"""An adapter in the two forms that SGLang loads. This is the one module that writes a pickle; none reads one."""

import base64
import hashlib
import json
import pickle  # noqa: TID251 (the tensor route takes nothing else)
from pathlib import Path
from typing import Any

import torch

from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.weights.adapter import Adapter, write_peft_folder


def as_folder(name: str, adapter: Adapter, fit: AdapterSpec, parent: Path) -> bytes:
    """The body for /load_lora_adapter, for a server that can read `parent`."""
    write_peft_folder(parent / name, adapter, json.dumps(_peft_config(fit)))
    return json.dumps({"lora_name": name, "lora_path": str(parent / name)}).encode()


def as_tensors(name: str, adapter: Adapter, fit: AdapterSpec, ranks: int) -> bytes:
    """The body for /load_lora_adapter_from_tensors, which needs no shared disk."""
    tensors = {key: tensor.clone() for key, tensor in fit.tensors(adapter).items()}  # each with its own storage
    body = {
        "lora_name": name,
        "config_dict": _peft_config(fit),
        "serialized_named_tensors": [base64.b64encode(pickle.dumps(tensors)).decode()] * ranks,
        "expected_checksums": {
            key: hashlib.sha256(tensor.view(torch.uint8).numpy().data).hexdigest() for key, tensor in tensors.items()
        },
    }
    return json.dumps(body).encode()


def _peft_config(fit: AdapterSpec) -> dict[str, Any]:
    return {"peft_type": "LORA", "r": fit.lora.rank, "lora_alpha": fit.lora.alpha, "target_modules": fit.targets}
