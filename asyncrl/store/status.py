"""Writes and reads status.json, which a learner updates every second. Without a learner, the ledger is read instead."""

import logging
import time
from itertools import pairwise
from typing import Any, NamedTuple

from asyncrl.monitoring.bottleneck import TimeShares
from asyncrl.monitoring.status import State, Status
from asyncrl.store.best import eval_score
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger

log = logging.getLogger(__name__)

STATUS_SECONDS = 1.0
_STALE_SECONDS = 10  # A running learner whose status is older than this is reported as unhealthy.
_BOTTLENECK_STEPS = 100  # A stopped run's bottleneck is judged by this many of its last steps.


def write_status(folder: RunFolder, status: Status) -> None:
    """Replaces status.json atomically. It is not synced to disk, because it is stale within a second anyway."""
    partial = folder.status.with_name(".status.partial")
    partial.write_text(status.model_dump_json(), "utf-8")
    partial.replace(folder.status)


def last_results(ledger: Ledger) -> dict[str, Any]:
    """Returns the fields of `Status` that come from the run's last step and its last scored evaluation."""
    results: dict[str, Any] = {"stage": ledger.known("stage") or "rl"}
    for line in ledger.step_metrics(after=ledger.last_finished_step() - 1):
        results |= {name: line.get(name) for name in ("elapsed", "reward", "loss")}
    for step, metrics in ledger.evaluations().items():
        if metrics and eval_score(metrics) is not None:
            results |= {name: metrics.get(name) for name in ("eval_reward", "eval_loss", "eval_accuracy")}
            results["eval_step"] = step
    return results


def last_reported(folder: RunFolder) -> Status | None:
    """Returns the content of status.json, or None if it cannot be read."""
    try:
        return Status.model_validate_json(folder.status.read_bytes())
    except (OSError, ValueError):
        return None


def read_status(folder: RunFolder, is_running: bool) -> Status:
    """Returns what a running learner last reported, or else a status that is rebuilt from the ledger."""
    reported = last_reported(folder)
    if not (reported and reported.is_live and is_running):
        return _status_from_ledger(folder, reported, is_running)

    age = time.time() - reported.time
    if age > _STALE_SECONDS:
        reported.fault = f"its learner has not written its status for {age:.0f} s. It is blocked, or its disk is full."
        reported.bottleneck = None
    return reported


def _status_from_ledger(folder: RunFolder, reported: Status | None, is_running: bool) -> Status:
    with Ledger.open(folder.ledger) as ledger:
        step = ledger.last_finished_step()
        fault = None
        if step and not (reported or is_running):
            fault = f"without its {folder.status.name}, it may have been killed. Run the training command again."
            log.warning(
                "%s is missing or damaged, so the run is shown as stopped, even if it finished or was killed.",
                folder.status,
            )
        recent_lines = list(ledger.step_metrics(after=step - _BOTTLENECK_STEPS))
        return Status(
            state=_infer_state(reported, step, is_running),
            time=time.time(),
            fault=fault,
            step=step,
            planned_steps=reported.planned_steps if reported else None,
            checkpoint_step=max(Checkpoints(folder.checkpoints).steps(), default=0),
            fates=dict[str, int](ledger.fates().items()),
            **last_results(ledger),
            **_bottleneck_fields(recent_lines),
        )


def _infer_state(reported: Status | None, step: int, is_running: bool) -> State:
    if reported and reported.state == "finished" and reported.step == step:
        return "finished"
    if is_running:
        return "loading"
    if reported and reported.is_live and not reported.stopping:
        return "killed"
    return "stopped"


def _bottleneck_fields(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the fields of `Status` about the bottleneck, from these steps' metrics weighted by their durations."""
    steps = [step for step in _with_durations(lines) if step.seconds > 0 and step.line.get("bottleneck")]
    if not steps:
        return {}
    total_seconds = sum(step.seconds for step in steps)
    short_of_data = [step for step in steps if step.line["bottleneck"] == "data"]
    shares = TimeShares(
        waiting=_seconds_spent("learner_wait", steps) / total_seconds,
        without_data=_seconds_spent("learner_wait", short_of_data) / total_seconds,
        full=_seconds_spent("rollout_full", steps) / total_seconds,
    )
    could_use_more = any(step.line["bottleneck"] == "workers" for step in steps)
    return {
        "bottleneck": shares.bottleneck(could_use_more),
        "learner_wait": shares.waiting,
        "rollout_full": shares.full,
    }


class _TimedStep(NamedTuple):
    seconds: float
    line: dict[str, Any]


def _with_durations(lines: list[dict[str, Any]]) -> list[_TimedStep]:
    """Times each step from the end of the one before, which leaves out the first. A lone step counts as one second."""
    if len(lines) == 1:
        return [_TimedStep(1.0, lines[0])]
    return [_TimedStep(line["elapsed"] - previous["elapsed"], line) for previous, line in pairwise(lines)]


def _seconds_spent(share_field: str, steps: list[_TimedStep]) -> float:
    """Converts a field that is a share of a step's time into seconds, and sums it over the steps."""
    return sum(step.seconds * step.line[share_field] for step in steps if step.line[share_field] is not None)
