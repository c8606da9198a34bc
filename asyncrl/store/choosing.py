"""Finds and reads the adapter that a user names: one of a run's, or any PEFT folder."""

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

_UNSUPPORTED_PEFT_KEYS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "lora_bias",
    "layers_to_transform",
)


@dataclass(frozen=True)
class StoredAdapter:
    """An adapter that was read from disk, with its PEFT config, and its step if it comes from a run."""

    adapter: Adapter
    peft_config: dict[str, Any]
    step: int | None = None

    def lora(self) -> Lora:
        """Returns the `[lora]` table that describes this adapter.

        The targets are read from the tensors' names, because a PEFT config may give them as a pattern.
        """
        data = self.adapter.data
        header_size = int.from_bytes(data[:8], "little")
        try:
            header = json.loads(data[8 : 8 + header_size])
            tensor_names = header.keys() - {"__metadata__", HEAD}
            targets = {name.split(".")[-3] for name in tensor_names}  # A name ends like "q_proj.lora_A.weight".
            rank = self.peft_config["r"]
            alpha = self.peft_config["lora_alpha"]
            if self.peft_config.get("use_rslora"):
                alpha *= math.sqrt(rank)
            return Lora(rank=rank, alpha=alpha, targets=sorted(targets))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError("The adapter's files are damaged. Copy them again.") from None


def choose(name: str, run: RunFolder | None) -> StoredAdapter:
    """Returns the adapter in a run folder or a PEFT folder. With `run`, `name` may be "latest", "best" or a step."""
    if run and (name in ("latest", "best") or name.isdecimal()):
        return of_run(run, name)
    path = Path(name).expanduser()
    if RunFolder(path).ledger.exists():
        return of_run(RunFolder(path), "latest")
    if not (path / "adapter_config.json").is_file():
        alternatives = ', or "base", "latest", "best" or a step' if run else ""
        raise UserError(f"{name} is neither a PEFT folder nor a run's. Name one{alternatives}.")
    return StoredAdapter(read_peft_folder(path), _read_peft_config(path))


def of_run(run: RunFolder, name: str) -> StoredAdapter:
    """Returns one of a run's adapters. `name` is "latest", "best" or the step of a checkpoint."""
    if name == "latest":
        with Ledger.open(run.ledger) as ledger:
            adapter = read_peft_folder(run.adapter)
            return StoredAdapter(adapter, _read_peft_config(run.adapter), ledger.last_finished_step())

    if name == "best":
        evaluation_file = run.best / "evaluation.json"
        if not evaluation_file.exists():
            raise UserError(f"{run.path} has no best adapter, since no evaluation has ended.")
        adapter = read_peft_folder(run.best)
        evaluation = json.loads(evaluation_file.read_bytes())
        return StoredAdapter(adapter, _read_peft_config(run.best), evaluation["step"])

    checkpoints = Checkpoints(run.checkpoints)
    state = checkpoints.read(int(name)) if name.isdecimal() else None
    if state is None:
        recent_steps = [str(step) for step in checkpoints.steps()[-20:]]
        choices = ", ".join(["latest", "best", *recent_steps])
        raise UserError(f'{run.path} has no weights "{name}". Choose from: {choices}.')
    return StoredAdapter(adapter_of_checkpoint(state), _read_peft_config(run.adapter), int(name))


def _read_peft_config(folder: Path) -> dict[str, Any]:
    """Returns a PEFT folder's config. It refuses anything but a plain LoRA, with or without a classifier's head."""
    try:
        config = dict(json.loads((folder / "adapter_config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        raise UserError(f"Cannot read adapter_config.json in {folder}. Copy it again.") from None
    has_head = config.get("task_type") == "SEQ_CLS"
    unsupported = [key for key in _UNSUPPORTED_PEFT_KEYS if config.get(key)]
    if has_head and "modules_to_save" in unsupported:
        unsupported.remove("modules_to_save")
    if config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if unsupported:
        raise UserError(
            f"{folder} is no plain LoRA: see its {unsupported[0]}. Merge it with peft, and name that as model."
        )
    return config
