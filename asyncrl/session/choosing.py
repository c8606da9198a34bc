"""Finds and reads the adapter that a user names: one of a run's, or any PEFT folder."""

from pathlib import Path

from asyncrl.models.files import resolve_model_name
from asyncrl.models.stored_adapter import StoredAdapter
from asyncrl.runtime.errors import UserError
from asyncrl.store.best import read_evaluation
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RESUME_ADVICE, RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import (
    PEFT_CONFIG_FILE,
    WEIGHTS_FILE,
    DamagedAdapter,
    adapter_of_checkpoint,
    read_peft_folder,
)
from asyncrl.weights.peft_config import read_any_peft_config, read_peft_config


def choose(name: str, run: RunFolder | None) -> StoredAdapter:
    """Returns the adapter in a run folder or a PEFT folder. With `run`, `name` may be "latest", "best" or a step."""
    if run and (name in ("latest", "best") or name.isdecimal()):
        return of_run(run, name)
    path = Path(name).expanduser()
    RunFolder(path).require_ledger_if_run()
    if RunFolder(path).ledger.exists():
        return of_run(RunFolder(path), "latest")
    if not is_peft_folder(path):
        alternatives = ', or "base", "latest", "best" or a step' if run else ""
        raise UserError(f"{name} is neither a PEFT folder nor a run's. Name one{alternatives}.")
    parent = RunFolder(path.parent)
    if path == parent.start and parent.ledger.exists():
        # The first release took some variants for a plain LoRA. That plain LoRA is what such a run began with.
        return StoredAdapter(read_peft_folder(path), read_any_peft_config(path))
    return StoredAdapter(read_peft_folder(path), read_peft_config(path))


def is_peft_folder(path: Path) -> bool:
    has_peft_file = any((path / name).is_file() for name in (PEFT_CONFIG_FILE, WEIGHTS_FILE))
    return has_peft_file and not RunFolder(path).ledger.exists()


def base_model_of(path: str) -> tuple[str, str | None]:
    """Returns the name and the revision of the model that the adapter at `path` was trained on."""
    peft_config = choose(path, None).peft_config
    name = peft_config.get("base_model_name_or_path")
    if not name:
        raise UserError(f"{path} names no base model. Set base_model_name_or_path in its adapter_config.json.")
    return resolve_model_name(name), peft_config.get("revision")


def of_run(run: RunFolder, name: str) -> StoredAdapter:
    """Returns one of a run's adapters. `name` is "latest", "best" or the step of a checkpoint."""
    try:
        return _read_from_run(run, name)
    except DamagedAdapter as error:
        advice = 'Restore it from a copy, or choose "latest" or a step with --adapter.'
        raise UserError(f"{error.fault} {advice if name == 'best' else RESUME_ADVICE}") from None


def _read_from_run(run: RunFolder, name: str) -> StoredAdapter:
    if name == "latest":
        with Ledger.open(run.ledger) as ledger:
            adapter = read_peft_folder(run.adapter)
            return StoredAdapter(adapter, read_peft_config(run.adapter), ledger.last_finished_step())

    if name == "best":
        if not run.best.exists():
            raise UserError(f"{run.path} has no best adapter, since no evaluation has ended.")
        adapter = read_peft_folder(run.best)
        return StoredAdapter(adapter, read_peft_config(run.best), read_evaluation(run.best)["step"])

    checkpoints = Checkpoints(run.checkpoints)
    state = checkpoints.read(int(name)) if name.isdecimal() else None
    if state is None:
        recent_steps = [str(step) for step in checkpoints.steps()[-20:] if str(step) != name]
        choices = ", ".join(["latest", "best", *recent_steps])
        raise UserError(f'{run.checkpoints} has no sound weights "{name}". Choose from: {choices}.')
    return StoredAdapter(adapter_of_checkpoint(state), read_peft_config(run.adapter), int(name))
