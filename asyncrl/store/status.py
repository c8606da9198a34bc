"""status.json, which a learner writes every second, and a run's status when none does."""

import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from typing import Any

from asyncrl.monitoring.status import Status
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
    results: dict[str, Any] = {}
    for line in ledger.step_metrics(after=ledger.last_finished_step() - 1):
        results |= {"elapsed": line["elapsed"], "reward": line["reward"]}
    for step, metrics in ledger.evaluations().items():
        if metrics and metrics["eval_reward"] is not None:
            results |= {"eval_step": step, "eval_reward": metrics["eval_reward"]}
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
        return said
    with Ledger.open(folder.ledger) as ledger:
        step = ledger.last_finished_step()
        is_finished = said is not None and (said.state, said.step) == ("finished", step)
        return Status(
            state="finished" if is_finished else "loading" if is_running else "stopped",
            time=time.time(),
            step=step,
            planned_steps=said.planned_steps if said else None,
            checkpoint_step=max(Checkpoints(folder.checkpoints).steps(), default=0),
            fates=dict[str, int](ledger.fates().items()),
            **last_results(ledger),
            **_usual_pace(list(ledger.step_metrics(after=step - _JUDGED_STEPS))),
        )


def _usual_pace(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """The bottleneck under which most time was spent, and the shares in those steps."""
    timed = [(now["elapsed"] - before["elapsed"], now) for before, now in pairwise(lines)] or [(1, n) for n in lines]
    timed = [(seconds, line) for seconds, line in timed if seconds > 0 and line.get("bottleneck")]
    spent = Counter[str]()
    for seconds, line in timed:
        spent[line["bottleneck"]] += seconds
    for cause, total in spent.most_common(1):
        under = [(seconds / total, line) for seconds, line in timed if line["bottleneck"] == cause]
        shares = {
            key: sum(share * (line[key] or 0) for share, line in under) for key in ("learner_wait", "rollout_full")
        }
        return {"bottleneck": cause, **shares}
    return {}
