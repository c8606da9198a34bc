"""One version of a LoRA adapter's weights, and the PEFT folder that stores it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import safetensors.numpy

from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically

T = TypeVar("T")

WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_CONFIG_FILE = "adapter_config.json"
CHECKSUM_FILE = "checksum.json"

HEAD = "base_model.model.score.weight"
"""The name of a reward model's head, which is the one that transformers' sequence classifiers use."""


class DamagedAdapter(UserError):
    """A file of a PEFT folder is missing or damaged. A caller that knows a remedy adds it to `fault`."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.fault} Restore it from a copy."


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

    def tensor_names(self) -> list[str]:
        return [name for name in self._header() if name != "__metadata__"]

    def with_names(self, names: Iterable[str]) -> "Adapter":
        """Returns the adapter with each tensor under that one of `names` which is the same in another model class."""
        header = self._header()
        renamed = rename_tensors(header, names)
        if renamed.keys() == header.keys():
            return self
        text = json.dumps(renamed, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)  # safetensors aligns its data in this way.
        return Adapter(len(text).to_bytes(8, "little") + text + self.data[self._data_start :])

    @property
    def _data_start(self) -> int:
        return 8 + int.from_bytes(self.data[:8], "little")

    def _header(self) -> dict[str, Any]:
        return dict(json.loads(self.data[8 : self._data_start]))


def text_only_name(name: str) -> str:
    """Returns the name that a layer or tensor of a vision-language model has in the model's text-only class."""
    return name.replace("language_model.", "", 1)


def rename_tensors(by_name: Mapping[str, T], names: Iterable[str]) -> dict[str, T]:
    """Returns the values under those of `names` that match their keys. A key that matches none stays as it is.

    An adapter may have been trained on a model's text-only class, as the first release did with Qwen3.5.
    """
    by_text_only_name = {text_only_name(name): name for name in names}
    return {by_text_only_name.get(text_only_name(name), name): value for name, value in by_name.items()}


def write_peft_folder(folder: Path, adapter: Adapter, peft_config: str | None = None) -> None:
    """Writes the weights, and the config if one is given. A reader never sees a partly written file."""
    folder.mkdir(exist_ok=True)
    if peft_config is not None:
        write_atomically(folder / PEFT_CONFIG_FILE, peft_config.encode())
    write_atomically(folder / WEIGHTS_FILE, adapter.data)


def write_checksummed_peft_folder(folder: Path, adapter: Adapter, peft_config: str | None = None) -> None:
    """Writes a PEFT folder with its weights' checksum, since safetensors does not notice a change to a tensor.

    While the weights are replaced, the old and the new checksum are both listed, so a crash leaves a sound folder.
    """
    if earlier := _read_checksums(folder):
        _write_checksums(folder, {*earlier, adapter.checksum})
    write_peft_folder(folder, adapter, peft_config)
    _write_checksums(folder, {adapter.checksum})


def read_peft_folder(folder: Path) -> Adapter:
    """Returns the weights. It checks them against the folder's checksum, or if there is none, their file's layout."""
    if not folder.exists():
        raise UserError(f"There is no adapter in {folder} yet. Train first.")
    file = folder / WEIGHTS_FILE
    checksums = _read_checksums(folder)
    try:
        adapter = Adapter(file.read_bytes())
    except OSError as error:
        raise DamagedAdapter(f"Cannot read {file}: {error.strerror}.") from None
    if adapter.checksum in checksums:
        return adapter
    try:
        safetensors.deserialize(adapter.data)
    except safetensors.SafetensorError:
        raise DamagedAdapter(f"{file} is damaged.") from None
    if checksums and checksums == _read_checksums(folder):  # If they differ, a run has written new weights meanwhile.
        raise DamagedAdapter(
            f"{file} is damaged: it does not match {folder / CHECKSUM_FILE}, which you may delete if you changed the "
            "weights yourself."
        )
    return adapter


def _read_checksums(folder: Path) -> set[str]:
    """Returns the checksums that the weights may have, or none if the folder has no readable list."""
    try:
        return set(json.loads((folder / CHECKSUM_FILE).read_bytes())["sha256"])
    except (OSError, ValueError, LookupError, TypeError):
        return set()


def _write_checksums(folder: Path, checksums: set[str]) -> None:
    text = json.dumps({"sha256": sorted(checksums), "format": 1})
    write_atomically(folder / CHECKSUM_FILE, text.encode())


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
