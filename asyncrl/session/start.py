"""The adapter that a run starts from. The run keeps a copy, so its reference policy outlives the original."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import safetensors.torch

from asyncrl.config.schema import Common, Lora, Training
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import ModelLayout
from asyncrl.runtime.errors import UserError
from asyncrl.store.choosing import StoredAdapter, choose
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import HEAD, Adapter, notes, write_peft_folder

C = TypeVar("C", bound=Training)


def find_start(config: Common, files: ModelFiles) -> StoredAdapter | None:
    if config.adapter is None:
        return None
    folder, source = RunFolder(config.run_dir), config.adapter
    if folder.ledger.exists() and (folder.start / "adapter_model.safetensors").exists():
        with Ledger.open(folder.ledger) as ledger:
            if (ledger.known("adapter") or {}).get("path") == source:
                source = str(folder.start)
    try:
        return load_matching_adapter(source, files)
    except UserError as error:
        raise UserError(f"adapter: {error}") from None


def load_matching_adapter(source: str, files: ModelFiles, run: RunFolder | None = None) -> StoredAdapter:
    """Refuses one that was trained on another model, even of the same shape."""
    chosen = choose(source, run)
    base, trained_on = str(chosen.peft_config.get("base_model_name_or_path") or ""), notes(chosen.peft_config)
    if "model" in trained_on:
        is_same, advice = trained_on["model"] == files.fingerprint, ""
    elif Path(base, "config.json").is_file() and base:
        is_same, advice = ModelFiles(str(Path(base).absolute())).fingerprint == files.fingerprint, ""
    else:
        is_same = not base or base == files.name or (files.is_folder and Path(base).name == Path(files.name).name)
        advice = " If they are the same, mend base_model_name_or_path in its adapter_config.json."
    if not is_same:
        raise UserError(
            f'{source} was trained on another base model ("{base}"{" as it was then" * (base == files.name)}) than '
            f'"{files.name}". Set model to that one.{advice}'
        )
    AdapterSpec(files, chosen.lora()).tensors(without_reward_head(chosen).adapter)
    return chosen


def without_reward_head(chosen: StoredAdapter) -> StoredAdapter:
    try:
        tensors = safetensors.torch.load(chosen.adapter.data)
    except safetensors.SafetensorError:
        raise UserError("The adapter's files are damaged. Copy them again.") from None
    if tensors.pop(HEAD, None) is None:
        return chosen
    return replace(chosen, adapter=Adapter(safetensors.torch.save(tensors, {"format": "pt"})))


def shaped_like(start: StoredAdapter | None, config: C, files: ModelFiles) -> C:
    """[lora] is the adapter's, and whatever the config says of it must agree."""
    if start is None:
        return config
    lora, skeleton = start.lora(), ModelLayout(files)
    asked = config.lora.model_copy(update={"targets": skeleton.targets(config.lora)})
    for key in config.lora.model_fields_set:
        if (own := getattr(lora, key)) != getattr(asked, key):
            raise UserError(f"adapter has lora.{key} = {json.dumps(own)}. Set the same, or leave it out: lora.{key}=")
    is_all = lora.targets == skeleton.targets(Lora())
    return config.model_copy(update={"lora": lora.model_copy(update={"targets": []}) if is_all else lora})


def keep_start(config: Common, start: StoredAdapter | None, folder: RunFolder, ledger: Ledger) -> None:
    now = start and {"path": config.adapter, "checksum": start.adapter.checksum}
    began = ledger.fact("adapter", now)
    if (began and began["checksum"]) != (now and now["checksum"]):
        origin = f"the weights that {began['path']} then held" if began else "no adapter"
        raise UserError(f"{config.run_dir} began from {origin}. Change adapter back, or set a new run_dir.")
    if start and not (folder.start / "adapter_model.safetensors").exists():
        write_peft_folder(folder.start, start.adapter, json.dumps(start.peft_config, indent=2))
