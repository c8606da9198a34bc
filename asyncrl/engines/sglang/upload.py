"""Serialises an adapter in the two forms that SGLang loads.

This is the only module that writes a pickle, and no module reads one.
"""

import base64
import hashlib
import json
import pickle  # noqa: TID251 (the tensor route takes nothing else)
from pathlib import Path

import torch

from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.weights.adapter import Adapter, write_peft_folder


def as_folder(name: str, adapter: Adapter, served: ServedAdapter, parent: Path) -> bytes:
    """Writes the adapter under `parent`, which the server can read, and returns the body for /load_lora_adapter."""
    folder = parent / name
    write_peft_folder(folder, served.translate(adapter), json.dumps(served.peft_config()))
    return json.dumps({"lora_name": name, "lora_path": str(folder)}).encode()


def as_tensors(name: str, adapter: Adapter, served: ServedAdapter, ranks: int) -> bytes:
    """Returns the body for /load_lora_adapter_from_tensors, which needs no shared disk."""
    tensors = served.tensors(adapter)
    serialized = base64.b64encode(pickle.dumps(tensors)).decode()
    body = {
        "lora_name": name,
        "config_dict": served.peft_config(),
        "serialized_named_tensors": [serialized] * ranks,
        "expected_checksums": {key: _checksum(tensor) for key, tensor in tensors.items()},
    }
    return json.dumps(body).encode()


def _checksum(tensor: torch.Tensor) -> str:
    raw_bytes = tensor.view(torch.uint8).numpy().data
    return hashlib.sha256(raw_bytes).hexdigest()
