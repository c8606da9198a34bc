"""Runs the trials of a sweep one after another. The same command again goes on where it was stopped."""

import json
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asyncrl.cli.launch import SupervisedProcess
from asyncrl.cli.sweep.grid import Trial, plan_trials
from asyncrl.cli.sweep.table import reasons_for_doubt, results_table
from asyncrl.config.changes import describe_changes, find_changes
from asyncrl.config.loading import pin_config
from asyncrl.monitoring.terminal import printable, say
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.runtime.process import Stopping, ending
from asyncrl.runtime.tasks import first_of
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.status import read_status

log = logging.getLogger(__name__)

_PLAN_FILE = "sweep.json"
_LENGTH_SETTINGS = ("steps", "epochs", "stop.")  # A finished run is started again if one of these has changed.
_MACHINE_SETTINGS = ("run_dir", "learner.", "rollout.", "keep.", "tracking.")


async def sweep(
    source: str, overrides: Sequence[str], varied: Sequence[str], seeds: int, stopping: Stopping, stop_seconds: float
) -> int:
    """Runs each trial that is not finished, and prints the table. Returns 1 if a trial failed."""
    pin_config(source)
    trials = plan_trials(source, overrides, varied, seeds)
    to_run = [trial for trial in trials if _must_run(trial)]
    log.info("The sweep has %d runs, of which %d are finished.", len(trials), len(trials) - len(to_run))
    failed = []
    for trial in to_run:
        say(f"Run {trials.index(trial) + 1} of {len(trials)}: {trial.folder}", "bold")
        _write_plan(trial, is_finished=False)
        process = SupervisedProcess("The run", [trial.command, source, *trial.overrides], None, stopping)
        await first_of(process.wait(), stopping.requested.wait())
        status = await process.stop(seconds=stop_seconds)
        if stopping.requested.is_set() or (status == 0 and not _is_finished(trial)):
            log.info("Stopped. The same command again goes on with the sweep.")
            return 0
        _write_plan(trial, is_finished=_is_finished(trial) and status == 0)
        if status:
            log.warning("%s %s. The sweep goes on.", trial.folder.name, ending(status))
            failed.append(trial)

    finished = [trial for trial in trials if trial not in failed and _is_finished(trial)]
    print(printable("\n".join(results_table(trials, finished))))
    for warning in reasons_for_doubt(finished):
        say(f"warning: {warning}", "yellow")
    say(f"Compare their curves with: asyncrl report {shlex.quote(str(trials[0].folder.parent))}/*/", "dim")
    if failed:
        raise UserError(f"{len(failed)} of the {len(trials)} runs failed. The same command again resumes them.")
    return 0


def _is_finished(trial: Trial) -> bool:
    folder = RunFolder(trial.folder)
    return folder.ledger.exists() and read_status(folder, folder.is_claimed()).state == "finished"


def _must_run(trial: Trial) -> bool:
    """Says whether a trial has steps to take. Raises if the table would mix runs of different settings."""
    plan = _read_plan(trial.folder)
    if plan is None or not RunFolder(trial.folder).ledger.exists():
        return True
    changes = find_changes(plan["settings"], trial.config.flattened())
    ignored = _LENGTH_SETTINGS + _MACHINE_SETTINGS
    if others := {key: change for key, change in changes.items() if not key.startswith(ignored)}:
        raise UserError(
            f"{trial.folder} began with other settings, and this would change {describe_changes(others)}. Change them "
            "back, or set a new run_dir."
        )
    with Ledger.open(RunFolder(trial.folder).ledger) as ledger:
        steps_taken = ledger.last_finished_step()
    if trial.config.steps and trial.config.steps < steps_taken:
        raise UserError(f"{trial.folder} has taken {steps_taken} steps already. Raise steps, or set a new run_dir.")
    return not plan["finished"] or any(key.startswith(_LENGTH_SETTINGS) for key in changes)


def _read_plan(folder: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((folder / _PLAN_FILE).read_bytes()))
    except (OSError, ValueError):
        if RunFolder(folder).ledger.exists():
            log.warning(
                "%s is missing or damaged, so that run is resumed without a check that its settings are the same.",
                folder / _PLAN_FILE,
            )
        return None


def _write_plan(trial: Trial, is_finished: bool) -> None:
    plan = {"settings": trial.config.flattened(), "finished": is_finished}
    try:
        trial.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(trial.folder / _PLAN_FILE, json.dumps(plan, indent=2).encode())
    except OSError as error:
        raise UserError(f"Cannot write in {trial.folder}: {error.strerror}. Set another run_dir.") from None
