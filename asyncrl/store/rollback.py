"""Takes a run folder back to an earlier checkpoint. Wherever it is interrupted, it can be done again."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asyncrl.runtime.errors import UserError
from asyncrl.store.best import Best, eval_score
from asyncrl.store.checkpoints import Checkpoints, StepFiles
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.metrics import MetricsFile, write_changes
from asyncrl.weights.adapter import Adapter, adapter_of_checkpoint, read_peft_folder, write_checksummed_peft_folder
from asyncrl.weights.peft_config import read_any_peft_config


class RolledBack(NamedTuple):
    from_step: int
    aside: Path
    """The folder with the metrics and the adapter that the run had."""
    best_step: int | None
    """The step that best/ now has, if best/ was from a step that has been undone."""


def roll_back_to(step: int, folder: RunFolder, ledger: Ledger) -> RolledBack | None:
    """Undoes the steps after `step`. Returns None if there are none. The caller must have claimed the folder."""
    ledger.require_sound()
    checkpoints = Checkpoints(folder.checkpoints)
    last_step = ledger.last_recorded_step()
    state = checkpoints.read(step) if step <= last_step else None
    if state is None:
        others = [str(other) for other in checkpoints.steps() if other != step and other <= last_step]
        choices = f"Choose from: {', '.join(others)}." if others else "Restore one from a copy."
        raise UserError(f"There is no sound checkpoint of step {step} in {folder.checkpoints}. {choices}")
    adapter = _adapter_of(state, folder)
    if step == last_step and _newest_adapter(folder) == adapter:
        return None
    peft_config = _peft_config(folder)
    aside = _set_aside(folder, ledger, step, last_step)
    _remove_later_checkpoints(folder, step)
    ledger.roll_back(step)
    MetricsFile(folder.metrics).rebuild(ledger)
    write_changes(folder.changes, ledger)
    write_checksummed_peft_folder(folder.adapter, adapter)
    best_step = restore_best(folder, ledger, peft_config) if peft_config else None
    return RolledBack(last_step, aside, best_step)


def _newest_adapter(folder: RunFolder) -> Adapter | None:
    """Returns the weights in adapter/, or None if they are missing or damaged."""
    try:
        return read_peft_folder(folder.adapter)
    except UserError:
        return None


def _peft_config(folder: RunFolder) -> str | None:
    """Returns the text of the run's adapter_config.json, from adapter/ or else from best/."""
    for path in (folder.adapter, folder.best):
        with suppress(UserError):
            return json.dumps(read_any_peft_config(path), indent=2)
    return None


def _adapter_of(state: bytes, folder: RunFolder) -> Adapter:
    """Returns a checkpoint's weights under the names that adapter/ has. An earlier release may have used others."""
    adapter = adapter_of_checkpoint(state)
    newest = _newest_adapter(folder)
    return adapter.with_names(newest.tensor_names()) if newest else adapter


def _set_aside(folder: RunFolder, ledger: Ledger, step: int, last_step: int) -> Path:
    """Keeps the metrics, the adapter, and best/ if that is from after `step`. Returns the folder that they are in."""
    aside = folder.place_aside(f"step-{last_step}")
    aside.mkdir()
    try:
        MetricsFile(aside / folder.metrics.name).stop_waiting(ledger, last_step)
        _copy_adapter(folder, aside / folder.adapter.name)
    except OSError:
        shutil.rmtree(aside)
        raise
    Best(folder).set_aside_if_damaged()
    best = Best(folder).record()
    if best and best["step"] > step:
        folder.best.rename(aside / folder.best.name)
    return aside


def _copy_adapter(folder: RunFolder, destination: Path) -> None:
    """Copies adapter/. Damaged weights are taken from the newest checkpoint, which the rollback is about to remove."""
    if folder.adapter.exists():
        shutil.copytree(folder.adapter, destination)
    if _newest_adapter(folder) is None and (newest := Checkpoints(folder.checkpoints).newest()):
        _, state = newest
        write_checksummed_peft_folder(destination, adapter_of_checkpoint(state))


def _remove_later_checkpoints(folder: RunFolder, step: int) -> None:
    """Removes the checkpoints after `step`, and the later adapters that were waiting to be evaluated."""
    for files in (Checkpoints(folder.checkpoints), StepFiles(folder.evaluating)):
        for saved_step in files.steps():
            if saved_step > step:
                files.remove(saved_step)


def restore_best(folder: RunFolder, ledger: Ledger, peft_config: str) -> int | None:
    """Refills a missing best/ from the remaining checkpoints, and returns the step that it chose.

    Without this, the next evaluation would count as the best, however poor it was.
    """
    best = Best(folder)
    if best.record() is not None:
        return None
    checkpoints = Checkpoints(folder.checkpoints)
    scored = {}
    for step, metrics in ledger.evaluations().items():
        if metrics and eval_score(metrics) is not None:
            scored[step] = metrics
    if not scored:
        return None
    latest_test = scored[max(scored)]["eval_test"]
    for step, metrics in scored.items():
        if metrics["eval_test"] != latest_test:  # Scores on another test cannot be compared.
            continue
        if state := checkpoints.read(step):
            best.offer(step, metrics, _adapter_of(state, folder), peft_config)
    record = best.record()
    return record["step"] if record else None
