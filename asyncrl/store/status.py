"""Writes and reads status.json, which a learner updates every second. Without a learner, the ledger is read instead."""

import time
from contextlib import suppress
from itertools import pairwise
from typing import Any

from asyncrl.monitoring.bottleneck import TimeShares
from asyncrl.monitoring.status import State, Status
from asyncrl.store.best import eval_score
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger

STATUS_SECONDS = 1.0
_FRESH_SECONDS = 10
_BOTTLENECK_STEPS = 100  # A stopped run's bottleneck is judged by this many of its last steps.


def write_status(folder: RunFolder, status: Status) -> None:
    """Replaces status.json atomically. It is not synced to disk, because it is stale within a second anyway."""
    partial = folder.status.with_name(".status.partial")
    partial.write_text(status.model_dump_json())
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


def read_status(folder: RunFolder, is_running: bool) -> Status:
    """Returns what a running learner last reported, or else a status that is rebuilt from the ledger."""
    reported = None
    with suppress(OSError, ValueError):
        reported = Status.model_validate_json(folder.status.read_bytes())
    if not (reported and reported.is_live and is_running):
        return _status_from_ledger(folder, reported, is_running)

    age = time.time() - reported.time
    if age > _FRESH_SECONDS:
        reported.fault = f"its learner has not written its status for {age:.0f} s. It is blocked, or its disk is full."
        reported.bottleneck = None
    return reported


def _status_from_ledger(folder: RunFolder, reported: Status | None, is_running: bool) -> Status:
    with Ledger.open(folder.ledger) as ledger:
        step = ledger.last_finished_step()
        recent_lines = list(ledger.step_metrics(after=step - _BOTTLENECK_STEPS))
        return Status(
            state=_infer_state(reported, step, is_running),
            time=time.time(),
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
    if reported and reported.is_live:
        return "killed"
    return "stopped"


def _bottleneck_fields(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the fields of `Status` about the bottleneck, from these steps' metrics weighted by their durations."""
    timed: list[tuple[float, dict[str, Any]]]
    if len(lines) == 1:
        timed = [(1, lines[0])]
    else:
        timed = [(line["elapsed"] - previous["elapsed"], line) for previous, line in pairwise(lines)]
    timed = [(seconds, line) for seconds, line in timed if seconds > 0 and line.get("bottleneck")]
    if not timed:
        return {}
    total_seconds = sum(seconds for seconds, _ in timed)

    def share(field: str, steps: list[tuple[float, dict[str, Any]]]) -> float:
        return float(sum(seconds * (line[field] or 0) for seconds, line in steps) / total_seconds)

    short_of_data = [(seconds, line) for seconds, line in timed if line["bottleneck"] == "data"]
    shares = TimeShares(
        waiting=share("learner_wait", timed),
        without_data=share("learner_wait", short_of_data),
        full=share("rollout_full", timed),
    )
    could_use_more = any(line["bottleneck"] == "workers" for _, line in timed)
    return {
        "bottleneck": shares.bottleneck(could_use_more),
        "learner_wait": shares.waiting,
        "rollout_full": shares.full,
    }
