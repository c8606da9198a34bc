"""status.json, which a learner writes every second, and a run's status when none does."""

import time
from collections.abc import Callable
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
_JUDGED_STEPS = 100


def write_status(folder: RunFolder, status: Status) -> None:
    """It is worth no sync."""
    partial = folder.status.with_name(".status.partial")
    partial.write_text(status.model_dump_json())
    partial.replace(folder.status)


def last_results(ledger: Ledger) -> dict[str, Any]:
    results: dict[str, Any] = {"stage": ledger.known("stage") or "rl"}
    for line in ledger.step_metrics(after=ledger.last_finished_step() - 1):
        results |= {name: line.get(name) for name in ("elapsed", "reward", "loss")}
    for step, metrics in ledger.evaluations().items():
        if metrics and eval_score(metrics) is not None:
            results |= {name: metrics.get(name) for name in ("eval_reward", "eval_loss", "eval_accuracy")}
            results["eval_step"] = step
    return results


def read_status(folder: RunFolder, is_running: bool) -> Status:
    said = None
    with suppress(OSError, ValueError):
        said = Status.model_validate_json(folder.status.read_bytes())
    if said and said.is_live and is_running:
        if (silence := time.time() - said.time) > _FRESH_SECONDS:
            said.fault = (
                f"its learner has not written its status for {silence:.0f} s. It is blocked, or its disk is full."
            )
            said.bottleneck = None
        return said
    with Ledger.open(folder.ledger) as ledger:
        step = ledger.last_finished_step()
        state: State = "killed" if said and said.is_live else "stopped"
        if said and (said.state, said.step) == ("finished", step):
            state = "finished"
        return Status(
            state="loading" if is_running and state != "finished" else state,
            time=time.time(),
            step=step,
            planned_steps=said.planned_steps if said else None,
            checkpoint_step=max(Checkpoints(folder.checkpoints).steps(), default=0),
            fates=dict[str, int](ledger.fates().items()),
            **last_results(ledger),
            **_usual_pace(list(ledger.step_metrics(after=step - _JUDGED_STEPS))),
        )


def _usual_pace(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """The shares over these steps, and the bottleneck that they show."""
    timed = [(now["elapsed"] - before["elapsed"], now) for before, now in pairwise(lines)] or [(1, n) for n in lines]
    timed = [(seconds, line) for seconds, line in timed if seconds > 0 and line.get("bottleneck")]
    if not (total := sum(seconds for seconds, _ in timed)):
        return {}

    def share(of: Callable[[dict[str, Any]], float | None]) -> float:
        return float(sum(seconds * (of(line) or 0) for seconds, line in timed) / total)

    waiting, full = share(lambda line: line["learner_wait"]), share(lambda line: line["rollout_full"])
    without_data = share(lambda line: line["bottleneck"] == "data" and line["learner_wait"])
    could_use_more = any(line["bottleneck"] == "workers" for _, line in timed)
    cause = TimeShares(waiting, without_data, full).bottleneck(could_use_more)
    return {"bottleneck": cause, "learner_wait": waiting, "rollout_full": full}
