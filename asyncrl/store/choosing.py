"""The weights that a user names: a run's, or any PEFT folder's."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.schema import Lora
from asyncrl.runtime.errors import UserError
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import HEAD, Adapter, adapter_of_checkpoint, read_peft_folder

_UNSUPPORTED = ["use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "layer_replication", "lora_bias"]
_UNSUPPORTED += ["layers_to_transform"]


@dataclass(frozen=True)
class StoredAdapter:
    adapter: Adapter
    peft_config: dict[str, Any]
    step: int | None = None

    def lora(self) -> Lora:
        """The targets are read from the tensors, because a config may give them as a pattern."""
        config, size = self.peft_config, int.from_bytes(self.adapter.data[:8], "little")
        try:
            names = json.loads(self.adapter.data[8 : 8 + size]).keys() - {"__metadata__", HEAD}
            alpha = config["lora_alpha"] * (math.sqrt(config["r"]) if config.get("use_rslora") else 1)
            return Lora(rank=config["r"], alpha=alpha, targets=sorted({name.split(".")[-3] for name in names}))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError("The adapter's files are damaged. Copy them again.") from None


def choose(name: str, run: RunFolder | None) -> StoredAdapter:
    if run and (name in ("latest", "best") or name.isdecimal()):
        return of_run(run, name)
    if RunFolder(path := Path(name).expanduser()).ledger.exists():
        return of_run(RunFolder(path), "latest")
    if not (path / "adapter_config.json").is_file():
        others = ', or "base", "latest", "best" or a step' * bool(run)
        raise UserError(f"{name} is neither a PEFT folder nor a run's. Name one{others}.")
    return StoredAdapter(read_peft_folder(path), _peft_config(path))


def of_run(run: RunFolder, name: str) -> StoredAdapter:
    if name == "latest":
        with Ledger.open(run.ledger) as ledger:
            return StoredAdapter(read_peft_folder(run.adapter), _peft_config(run.adapter), ledger.last_finished_step())
    if name == "best":
        if not (record := run.best / "evaluation.json").exists():
            raise UserError(f"{run.path} has no best adapter, since no evaluation has ended.")
        return StoredAdapter(
            read_peft_folder(run.best), _peft_config(run.best), json.loads(record.read_bytes())["step"]
        )
    checkpoints = Checkpoints(run.checkpoints)
    if not name.isdecimal() or (state := checkpoints.read(int(name))) is None:
        known = ", ".join(["latest", "best", *map(str, checkpoints.steps()[-20:])])
        raise UserError(f'{run.path} has no weights "{name}". Choose from: {known}.')
    return StoredAdapter(adapter_of_checkpoint(state), _peft_config(run.adapter), int(name))


def _peft_config(folder: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / "adapter_config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        raise UserError(f"Cannot read adapter_config.json in {folder}. Copy it again.") from None
    has_head = config.get("task_type") == "SEQ_CLS"
    unsupported = [key for key in _UNSUPPORTED if config.get(key) and not (has_head and key == "modules_to_save")]
    unsupported += ["peft_type"] * (config.get("peft_type") != "LORA")
    if unsupported:
        raise UserError(
            f"{folder} is no plain LoRA: see its {unsupported[0]}. Merge it with peft, and name that as model."
        )
    return config
