"""One version of a LoRA adapter's weights, and the PEFT folder that stores it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.numpy

from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically

_WEIGHTS_FILE = "adapter_model.safetensors"

HEAD = "base_model.model.score.weight"
"""The name of a reward model's head, which is the one that transformers' sequence classifiers use."""


@dataclass(frozen=True)
class Attribute:
    """One output of a reward model. In the data's own scale it is `mean + spread * output`."""

    name: str
    mean: float = 0.0
    spread: float = 1.0


@dataclass(frozen=True, repr=False)
class Adapter:
    """The bytes of a safetensors file with PEFT's tensor names. Equal tensors give equal bytes."""

    data: bytes

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def write_peft_folder(folder: Path, adapter: Adapter, peft_config: str | None = None) -> None:
    """Writes the weights, and the config if one is given. A reader never sees a partly written file."""
    folder.mkdir(exist_ok=True)
    if peft_config is not None:
        write_atomically(folder / "adapter_config.json", peft_config.encode())
    write_atomically(folder / _WEIGHTS_FILE, adapter.data)


def read_peft_folder(folder: Path) -> Adapter:
    try:
        return Adapter((folder / _WEIGHTS_FILE).read_bytes())
    except FileNotFoundError:
        raise UserError(f"There is no adapter in {folder} yet. Train first.") from None


def notes(peft_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metadata that asyncrl keeps in an adapter's config.

    It is stored under `auto_mapping`, the only free-form table there, because peft warns about unknown keys.
    """
    auto_mapping = peft_config.get("auto_mapping") or {}
    return dict(auto_mapping.get("asyncrl", {}))


def attributes_of(peft_config: Mapping[str, Any]) -> list[Attribute]:
    """Returns the outputs of a reward model that asyncrl trained, or an empty list for any other adapter."""
    return [Attribute(**fields) for fields in notes(peft_config).get("attributes", [])]


def adapter_of_checkpoint(state: bytes) -> Adapter:
    """Returns the adapter's weights in a trainer's checkpoint, without the optimizer's state."""
    tensors = safetensors.numpy.load(state)
    weights = {key.removeprefix("weight/"): tensors[key] for key in tensors if key.startswith("weight/")}
    return Adapter(safetensors.numpy.save(weights, {"format": "pt"}))
