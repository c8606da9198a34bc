"""Finds and checks the adapter that a run starts from.

The run keeps a copy in start/, so that its reference policy outlives the original.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import safetensors.torch

from asyncrl.config.schema import Common, Training
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.store.choosing import StoredAdapter, choose
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import HEAD, Adapter, notes, write_peft_folder

C = TypeVar("C", bound=Training)


def find_start(config: Common, files: ModelFiles) -> StoredAdapter | None:
    """Returns the adapter that the config names. A resumed run reads its own copy."""
    if config.adapter is None:
        return None
    folder = RunFolder(config.run_dir)
    source = config.adapter
    if folder.ledger.exists() and _has_copy(folder):
        with Ledger.open(folder.ledger) as ledger:
            recorded = ledger.known("adapter")
        if recorded and recorded["path"] == source:
            source = str(folder.start)
    try:
        return load_matching_adapter(source, files)
    except UserError as error:
        raise UserError(f"adapter: {error}") from None


def load_matching_adapter(source: str, files: ModelFiles, run: RunFolder | None = None) -> StoredAdapter:
    """Loads an adapter, and refuses one that was trained on another base model, even of the same shape."""
    stored = choose(source, run)
    _require_same_base(source, stored, files)
    spec = AdapterSpec(files, stored.lora())
    spec.tensors(without_reward_head(stored).adapter)  # raises if a tensor does not fit
    return stored


def without_reward_head(stored: StoredAdapter) -> StoredAdapter:
    try:
        tensors = safetensors.torch.load(stored.adapter.data)
    except safetensors.SafetensorError:
        raise UserError("The adapter's files are damaged. Copy them again.") from None
    if HEAD not in tensors:
        return stored
    del tensors[HEAD]
    return replace(stored, adapter=Adapter(safetensors.torch.save(tensors, {"format": "pt"})))


def with_start_lora(start: StoredAdapter | None, config: C, files: ModelFiles) -> C:
    """Returns the config with the start adapter's [lora]. Any [lora] key that the user has set must agree with it."""
    if start is None:
        return config
    lora = start.lora()
    spec = AdapterSpec(files, config.lora)
    requested = config.lora.model_copy(update={"targets": spec.targets})
    for key in config.lora.model_fields_set:
        value = getattr(lora, key)
        if value != getattr(requested, key):
            raise UserError(f"adapter has lora.{key} = {json.dumps(value)}. Set the same, or leave it out: lora.{key}=")
    if lora.targets == spec.default_targets:
        lora = lora.model_copy(update={"targets": []})  # the default, which stands for these
    return config.model_copy(update={"lora": lora})


def store_start(config: Common, start: StoredAdapter | None, folder: RunFolder, ledger: Ledger) -> None:
    """Copies the start adapter into the run folder. A resumed run must start from the same weights."""
    checksum = start.adapter.checksum if start else None
    record = {"path": config.adapter, "checksum": checksum} if start else None
    first = ledger.fact("adapter", record)
    first_checksum = first["checksum"] if first else None
    if first_checksum != checksum:
        origin = f"the weights that {first['path']} then held" if first else "no adapter"
        raise UserError(f"{config.run_dir} began from {origin}. Change adapter back, or set a new run_dir.")
    if start and not _has_copy(folder):
        write_peft_folder(folder.start, start.adapter, json.dumps(start.peft_config, indent=2))


def _has_copy(folder: RunFolder) -> bool:
    return (folder.start / "adapter_model.safetensors").exists()


def _require_same_base(source: str, stored: StoredAdapter, files: ModelFiles) -> None:
    """Compares fingerprints where the adapter's base has one, and otherwise names."""
    base = str(stored.peft_config.get("base_model_name_or_path") or "")
    recorded = notes(stored.peft_config)
    advice = ""
    if "model" in recorded:
        is_same = recorded["model"] == files.fingerprint
    elif base and Path(base, "config.json").is_file():
        base_files = ModelFiles(str(Path(base).absolute()))
        is_same = base_files.fingerprint == files.fingerprint
    else:
        is_same_folder_name = files.is_folder and Path(base).name == Path(files.name).name
        is_same = not base or base == files.name or is_same_folder_name
        advice = " If they are the same, mend base_model_name_or_path in its adapter_config.json."
    if not is_same:
        when = " as it was then" if base == files.name else ""
        raise UserError(
            f'{source} was trained on another base model ("{base}"{when}) than "{files.name}". '
            f"Set model to that one.{advice}"
        )
