"""Finds and checks the adapter that a run starts from, and the settings that its start has settled.

The run keeps a copy of that adapter in start/, so that its reference policy outlives the original.
"""

import json
import logging
from pathlib import Path
from typing import TypeVar

import torch

from asyncrl.config.schema import Common, Lora, Training
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.device import pick_dtype
from asyncrl.models.files import ModelFiles
from asyncrl.models.stored_adapter import StoredAdapter
from asyncrl.runtime.errors import UserError
from asyncrl.session.choosing import choose
from asyncrl.session.first_release import (
    first_release_lora,
    is_first_release_run,
    with_first_release_prompts,
    with_first_release_tools,
)
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import WEIGHTS_FILE, DamagedAdapter, notes, read_peft_folder, write_checksummed_peft_folder
from asyncrl.weights.peft_config import read_any_peft_config

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Training)


def find_start(config: Common, files: ModelFiles) -> StoredAdapter | None:
    """Returns the adapter that the config names. A resumed run reads its own copy, unless that is damaged."""
    if config.adapter is None:
        return None
    folder = RunFolder(config.run_dir)
    recorded = None
    if folder.ledger.exists() and folder.start.exists():
        with Ledger.open(folder.ledger) as ledger:
            recorded = ledger.known("adapter")
    source = config.adapter
    if recorded and recorded["path"] == source:
        if fault := _fault_in_copy(folder, recorded["checksum"]):
            return _load_original(source, recorded["checksum"], files, fault)
        source = str(folder.start)
    try:
        return load_matching_adapter(source, files)
    except UserError as error:
        raise UserError(f"adapter: {error}") from None


def load_matching_adapter(source: str, files: ModelFiles, run: RunFolder | None = None) -> StoredAdapter:
    """Loads an adapter, and refuses one that was trained on another base model, even of the same shape."""
    stored = choose(source, run)
    _require_same_base(source, stored, files)
    return stored.fitted_to(files)


def as_the_run_began(start: StoredAdapter | None, config: C, files: ModelFiles) -> C:
    """Returns the config with what the run's start has settled: its adapter's shape, tool format and prompts."""
    config = with_start_lora(start, config, files)
    folder = RunFolder(config.run_dir)
    return with_first_release_prompts(with_first_release_tools(config, files, folder), folder)


def run_dtype(config: Common, files: ModelFiles, device: torch.device) -> str:
    """Resolves the config's dtype. On a CPU, "auto" leaves a run in float32 if that is what it last ran in."""
    folder = RunFolder(config.run_dir)
    if config.dtype == "auto" and device.type == "cpu" and folder.ledger.exists():
        with Ledger.open(folder.ledger) as ledger:
            last_settings = ledger.known("settings") or {}
        if last_settings.get("dtype") == "float32":
            return "float32"
    return pick_dtype(config.dtype, device, files.config)


def with_start_lora(start: StoredAdapter | None, config: C, files: ModelFiles) -> C:
    """Returns the config with the [lora] that the run has: the start adapter's, or what it was in the first release.

    Workers get this config, so it spells out whatever differs from today's defaults.
    """
    began_with = _first_release_table(RunFolder(config.run_dir))
    if start:
        lora = start.lora(files)
        key = _first_disagreement(config.lora, config.lora.model_fields_set, lora, files)
        if key:
            value = json.dumps(getattr(lora, key))
            raise UserError(f"adapter has lora.{key} = {value}. Set the same, or leave it out: lora.{key}=")
    elif began_with:
        kept = first_release_lora(files, began_with)
        if kept is None:
            raise UserError(f"{config.run_dir} has lora.targets that could never be trained. Set a new run_dir.")
        lora = kept
        key = _first_disagreement(config.lora, set(Lora.model_fields), lora, files)
        if key:
            value = json.dumps(getattr(began_with, key))
            raise UserError(f"{config.run_dir} began with lora.{key} = {value}. Change it back, or set a new run_dir.")
    else:
        return config
    return _with_lora(config, lora, files)


def store_start(config: Common, start: StoredAdapter | None, folder: RunFolder, ledger: Ledger) -> None:
    """Copies the start adapter into the run folder. A resumed run must start from the same weights."""
    checksum = start.adapter.checksum if start else None
    record = {"path": config.adapter, "checksum": checksum} if start else None
    first = ledger.fact("adapter", record)
    first_checksum = first["checksum"] if first else None
    if first_checksum not in (checksum, start.original_checksum if start else None):
        origin = f"the weights that {first['path']} then held" if first else "no adapter"
        raise UserError(f"{config.run_dir} began from {origin}. Change adapter back, or set a new run_dir.")
    if start and (not folder.start.exists() or _fault_in_copy(folder, first["checksum"])):
        write_checksummed_peft_folder(folder.start, start.adapter, json.dumps(start.peft_config, indent=2))


def _first_release_table(folder: RunFolder) -> Lora | None:
    """Returns the [lora] that the first release recorded in this folder, or None if it did not begin the run."""
    if not folder.ledger.exists():
        return None
    with Ledger.open(folder.ledger) as ledger:
        if not is_first_release_run(ledger):
            return None
        return Lora(**{key: ledger.known(f"lora.{key}") for key in ("rank", "alpha", "targets")})


def _first_disagreement(requested: Lora, keys: set[str], lora: Lora, files: ModelFiles) -> str | None:
    """Returns the first of `keys` for which `requested` does not mean `lora`, either now or in the first release."""
    for key in ("rank", "alpha"):
        if key in keys and getattr(requested, key) != getattr(lora, key):
            return key
    if "targets" in keys:
        only_targets = Lora(rank=lora.rank, alpha=lora.alpha, targets=requested.targets)
        has_same_targets = AdapterSpec(files, only_targets).targets == lora.targets
        if not has_same_targets and first_release_lora(files, only_targets) != lora:
            return "targets"
    if requested.expert_rank is not None:
        with_requested_rank = lora.model_copy(update={"expert_rank": requested.expert_rank})
        if AdapterSpec(files, with_requested_rank).explicit_lora != lora:
            return "expert_rank"
    return None


def _with_lora(config: C, lora: Lora, files: ModelFiles) -> C:
    """Returns the config with this explicit table, less the keys for which the default means the same."""
    shortest = lora
    for key in ("expert_rank", "targets"):
        candidate = shortest.model_copy(update={key: getattr(Lora(), key)})
        if AdapterSpec(files, candidate).explicit_lora == lora:
            shortest = candidate
    return config.model_copy(update={"lora": shortest})


def _fault_in_copy(folder: RunFolder, checksum: str) -> str | None:
    """Says what is wrong with start/, whose weights must have this checksum. Returns None if it is sound."""
    try:
        read_any_peft_config(folder.start)
        adapter = read_peft_folder(folder.start)
    except DamagedAdapter as error:
        return error.fault
    return None if adapter.checksum == checksum else f"{folder.start / WEIGHTS_FILE} is damaged."


def _load_original(source: str, checksum: str, files: ModelFiles, fault: str) -> StoredAdapter:
    """Returns the adapter that start/ was copied from, if it still has the same weights."""
    try:
        original = load_matching_adapter(source, files)
    except UserError:
        original = None
    if original is None or checksum not in (original.adapter.checksum, original.original_checksum):
        raise UserError(f"{fault} Restore it from a copy, or put the adapter that the run began from back in {source}.")
    log.warning("%s It is copied again from %s.", fault, source)
    return original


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
