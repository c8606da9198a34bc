"""LoRA weights at one moment."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.numpy

from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically

_WEIGHTS = "adapter_model.safetensors"

HEAD = "base_model.model.score.weight"
"""A reward model's, where transformers' sequence classifiers have theirs."""


@dataclass(frozen=True)
class Attribute:
    """One output of a reward model. In the data's own scale it is `mean + spread * output`."""

    name: str
    mean: float = 0.0
    spread: float = 1.0


@dataclass(frozen=True, repr=False)
class Adapter:
    """A safetensors file under PEFT's tensor names. Equal tensors give equal bytes."""

    data: bytes

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def write_peft_folder(folder: Path, adapter: Adapter, peft_config: str | None = None) -> None:
    """A reader sees the old weights or the new, never a part."""
    folder.mkdir(exist_ok=True)
    if peft_config is not None:
        write_atomically(folder / "adapter_config.json", peft_config.encode())
    write_atomically(folder / _WEIGHTS, adapter.data)


def read_peft_folder(folder: Path) -> Adapter:
    try:
        return Adapter((folder / _WEIGHTS).read_bytes())
    except FileNotFoundError:
        raise UserError(f"There is no adapter in {folder} yet. Train first.") from None


def notes(peft_config: Mapping[str, Any]) -> dict[str, Any]:
    """What we record of an adapter. `auto_mapping` is the one free table there: peft warns of any key of our own."""
    return dict((peft_config.get("auto_mapping") or {}).get("asyncrl", {}))


def attributes_of(peft_config: Mapping[str, Any]) -> list[Attribute]:
    return [Attribute(**each) for each in notes(peft_config).get("attributes", [])]


def adapter_of_checkpoint(state: bytes) -> Adapter:
    tensors = safetensors.numpy.load(state)
    weights = {key.removeprefix("weight/"): tensors[key] for key in tensors if key.startswith("weight/")}
    return Adapter(safetensors.numpy.save(weights, {"format": "pt"}))
