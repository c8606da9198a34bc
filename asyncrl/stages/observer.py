"""What a stage shows of itself, in the learner's own forms: progress, metrics, health, status and trackers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any

from asyncrl.monitoring.catalogue import GAUGED
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.meters import PrometheusMetrics
from asyncrl.monitoring.progress import Progress
from asyncrl.monitoring.status import State, Status
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.status import STATUS_SECONDS, last_results, write_status


class Observer:
    def __init__(
        self,
        folder: RunFolder,
        ledger: Ledger,
        meters: PrometheusMetrics,
        health: Health,
        progress: Progress,
        track: Callable[[int, Mapping[str, Any]], None],
    ) -> None:
        self._folder, self._meters, self._health, self._progress, self._track = folder, meters, health, progress, track
        self._shown = last_results(ledger)
        self._shown |= {"step": ledger.last_finished_step(), "planned_steps": progress.total}
        self._recent, self._started = deque[float](maxlen=20), time.time()
        self.state: State = "loading"
        meters.set("last_step_timestamp_seconds", self._started)

    async def run(self) -> None:
        try:
            while True:
                self._look()
                await asyncio.sleep(STATUS_SECONDS)
        finally:
            self.state = "finished" if self.state == "finished" else "stopped"
            self._look()

    def step(self, line: Mapping[str, Any]) -> None:
        self._recent.append(line["elapsed"] - self._shown.get("elapsed", 0.0))
        self._shown |= {name: line[name] for name in ("step", "elapsed", "loss")} | {
            "step_seconds": fmean(self._recent)
        }
        for field, name in GAUGED.items():
            self._meters.set(name, line.get(field))
        self._meters.set("last_step_timestamp_seconds", time.time())
        self._meters.add("computed_tokens_total", line["computed_tokens"])
        self._meters.add("skipped_updates_total", line["skipped_updates"])
        self._health.progressed()
        self._progress.step(line)
        self._track(line["step"], line)

    def evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._shown |= {name: metrics.get(name) for name in ("eval_loss", "eval_accuracy")} | {"eval_step": step}
        self._health.progressed()
        self._progress.evaluation(step, metrics)
        self._track(step, metrics)

    def _look(self) -> None:
        self._health.not_ready = None if self.state == "running" else f"it is {self.state}."
        self._health.beat(f"step {self._shown['step'] + 1}" if self.state == "running" else None)
        for name in ("step", "planned_steps", "step_seconds", "eval_step", "eval_loss", "eval_accuracy"):
            self._meters.set(name, self._shown.get(name))
        with suppress(OSError):  # such as a full disk, which the ledger will meet too
            step, written = Checkpoints(self._folder.checkpoints).last_written() or (0, 0.0)
            self._meters.set("checkpoint_step", step)
            self._meters.set("checkpoint_timestamp_seconds", max(written, self._started))
            known = {"state": self.state, "time": time.time(), "checkpoint_step": step, "fault": self._health.fault()}
            write_status(self._folder, Status.model_validate(self._shown | known))
