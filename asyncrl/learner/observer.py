"""What the learner shows of itself: metrics, health, its status and its workers' addresses. It decides nothing."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import product
from statistics import fmean
from typing import Any, get_args

from asyncrl.config import Config
from asyncrl.learner.buffer import Batch, RolloutBuffer
from asyncrl.learner.parity import TOLERANCE
from asyncrl.learner.workers import WorkerPool
from asyncrl.monitoring.bottleneck import Bottleneck, BottleneckEstimator, TimeShares
from asyncrl.monitoring.catalogue import GAUGED, LEARNER
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.meters import PrometheusMetrics
from asyncrl.monitoring.progress import Progress
from asyncrl.monitoring.status import State, Status, WorkerStatus
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.store.status import STATUS_SECONDS, last_results, write_status
from asyncrl.types import Fate, Setback

log = logging.getLogger(__name__)

_TICK_SECONDS, _RECENT_STEPS = 0.1, 20


class Display:
    """What the HTTP port serves. It outlasts an outage."""

    def __init__(self, config: Config) -> None:
        self.health = Health(config.learner.health_timeout)
        self.meters = meters = PrometheusMetrics(LEARNER, self.health)
        self.targets: list[dict[str, Any]] = []
        self.started = time.time()
        for env, fate in product(config.env, get_args(Fate)):  # a rate misses a counter's first value
            meters.add("groups_total", 0, env, fate)
        for env, setback in product(config.env, get_args(Setback)):
            meters.add("setbacks_total", 0, env, setback)
            meters.add("truncated_replies_total", 0, env)
        meters.set("logprob_gap_limit", TOLERANCE[config.dtype])
        meters.set("groups_in_flight_limit", config.window)
        meters.set("last_step_timestamp_seconds", self.started)
        meters.set("step_seconds", 0)


class Observer:
    def __init__(
        self,
        config: Config,
        display: Display,
        ledger: Ledger,
        intake: RolloutBuffer,
        fleet: WorkerPool,
        progress: Progress,
        track: Callable[[int, Mapping[str, Any]], None],
    ) -> None:
        self._config, self._display, self._intake, self._fleet = config, display, intake, fleet
        self._meters, self._progress, self._track = display.meters, progress, track
        self._folder, self._pace = RunFolder(config.run_dir), BottleneckEstimator(config.window)
        self._fates, self._results = Counter[str](ledger.fates()), last_results(ledger)
        self._checkpoint_step, self._recent, self._last_group = 0, deque[float](maxlen=_RECENT_STEPS), time.monotonic()
        self.state: State = "loading"
        self.is_waiting = False  # for a step's groups
        self._meters.set("step", intake.step)
        self._meters.set("planned_steps", progress.total)
        if evaluated := ledger.evaluations().get(step := self._results.get("eval_step", -1)):
            self._show_evaluation(step, evaluated)

    async def run(self) -> None:
        looked = written = time.monotonic() - STATUS_SECONDS
        try:
            while True:
                now = time.monotonic()
                self._look(now - looked)
                if (looked := now) - written >= STATUS_SECONDS:
                    self._write_status()
                    written = now
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            self.state = "finished" if self.state == "finished" else "stopped"
            self._look(0)
            self._display.health.not_ready = f"it has {self.state}."
            self._write_status()

    @property
    def pace(self) -> dict[str, Any]:
        """For a step's line."""
        known = self._fleet.first_lease is not None
        return {
            "rollout_full": round(self._pace.shares.full, 3) if known else None,
            "bottleneck": self._pace.bottleneck(len(self._fleet.ready)) if known else None,
        }

    def step(self, line: Mapping[str, Any], batch: Batch, fates_P: list[Fate]) -> None:
        meters, seconds = self._meters, line["elapsed"] - self._results.get("elapsed", 0.0)
        self._recent.append(seconds)
        self._pace.step_seconds = fmean(self._recent)
        self._results |= {name: line[name] for name in ("elapsed", "reward", "loss")}
        self._display.health.progressed()
        meters.set("step_seconds", self._pace.step_seconds)
        meters.set("last_step_timestamp_seconds", time.time())
        for field, name in GAUGED.items():
            meters.set(name, line[field])
        for field, value in line.items():
            match field.split("/", 3):
                case ["env", env, "reward"]:
                    meters.set("reward", value, env)
                case ["env", env, "metrics", name]:
                    meters.set("env_metric", value, env, name)
                    if name == "judge_failed" and value > 0.1 and batch.step.bit_count() == 1:
                        log.warning("env.%s: the judge failed in %.0f%% of this step's matches.", env, 100 * value)
        meters.add("computed_tokens_total", line["computed_tokens"])
        meters.add("skipped_updates_total", line["skipped_updates"])
        for entry, group, fate in zip(batch.entries, batch.groups, fates_P, strict=True):
            self._count(entry.problem.env, fate, 1)
            for turn in group.turns:
                meters.observe("reply_tokens", len(turn.tokens), entry.problem.env)
                meters.add("truncated_replies_total", turn.truncated, entry.problem.env)
        self._progress.step(line)
        self._track(batch.step, line)

    def evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        if step >= self._results.get("eval_step", 0) and metrics["eval_reward"] is not None:
            self._results |= {"eval_step": step, "eval_reward": metrics["eval_reward"]}
            self._show_evaluation(step, metrics)
        self._progress.evaluation(step, metrics)
        self._track(step, metrics)

    def status(self) -> Status:
        fleet, now = self._fleet, time.monotonic()
        leases, ready = Counter(ticket.worker for ticket in self._intake.admission.open.values()), fleet.ready
        workers = [
            WorkerStatus(
                name=name,
                ready=name in ready,
                leases=leases[name],
                version=peer.beat.version,
                full=peer.beat.full,
                silent_seconds=now - peer.heard,
            )
            for name, peer in fleet.peers.items()
        ]
        is_paced = self.state == "running"
        return Status(
            state=self.state,
            time=time.time(),
            step=self._intake.step,
            planned_steps=self._progress.total,
            step_seconds=self._pace.step_seconds or None,
            checkpoint_step=self._checkpoint_step,
            fates=self._fates,
            in_flight=self._intake.admission.in_flight,
            workers=workers,
            workers_wanted=self._wanted,
            learner_wait=self._pace.shares.waiting if is_paced else None,
            rollout_full=self._pace.shares.full if is_paced else None,
            bottleneck=self._pace.bottleneck(len(ready)) if is_paced else None,
            no_signal=self._intake.has_no_signal,
            seconds_without_group=now - self._last_group,
            fault=self._display.health.fault(),
            **self._results,
        )

    @property
    def _wanted(self) -> int:
        """One that is still starting was wanted a moment ago."""
        fleet = self._fleet
        if fleet.first_lease is None:
            return max(1, len(fleet.peers))
        return self._pace.workers_wanted(len(fleet.ready)) if fleet.ready else max(1, len(fleet.peers))

    def _look(self, seconds: float) -> None:
        fleet, meters, ready = self._fleet, self._meters, self._fleet.ready
        lacks_data = self.is_waiting and self._intake.lacks_data
        if ready or lacks_data:
            full = fmean(fleet.peers[name].beat.full for name in ready) if ready else 0.0
            self._pace.note(seconds, TimeShares(self.is_waiting, lacks_data, full))
        meters.add("learner_wait_seconds_total", seconds * self.is_waiting)
        if not (ready and self._intake.admission.leased):
            self._last_group = time.monotonic()
        self._take_news()
        for cause in get_args(Bottleneck):
            meters.set("bottleneck", self.state == "running" and cause == self._pace.bottleneck(len(ready)), cause)
        for state, count in self._intake.admission.in_flight.items():
            meters.set("groups_in_flight", count, state)
        meters.set("workers", len(ready), "ready")
        meters.set("workers", len(fleet.peers) - len(ready), "starting")
        meters.set("workers_wanted", self._wanted)
        self._display.targets = [
            {"targets": [peer.metrics_address], "labels": {"__meta_asyncrl_worker": name}}
            for name, peer in fleet.peers.items()
            if peer.metrics_address
        ]
        self._display.health.not_ready = None if self.state == "running" else "it is loading the model."
        self._display.health.beat(self._awaited())

    def _awaited(self) -> str | None:
        if self.state != "running" or self._intake.waits_for_data:
            return None
        if not self.is_waiting and not self._intake.is_drained:
            return f"step {self._intake.step + 1} to be computed and saved"
        return "a group from its workers" if self._fleet.ready else "a worker"

    def _take_news(self) -> None:
        intake, fleet = self._intake, self._fleet
        for (env, event), count in intake.news.items():
            if event == "accepted":
                self._display.health.progressed()
                self._last_group = time.monotonic()
            elif event in get_args(Setback):
                self._meters.add("setbacks_total", count, env, event)
            else:
                self._count(env, event, count)
        for name, amount in fleet.take_news().items():
            self._meters.add(name, amount)
        for seconds in fleet.publisher.encodings:
            self._meters.observe("weights_encode_seconds", seconds)
        intake.news.clear()
        fleet.publisher.encodings.clear()

    def _count(self, env: str, fate: str, count: int) -> None:
        self._fates[fate] += count
        self._meters.add("groups_total", count, env, fate)

    def _show_evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._meters.set("eval_step", step)
        for env in self._config.env:
            self._meters.set("eval_reward", metrics.get(f"eval_env/{env}/reward"), env)
            self._meters.set("eval_reward_error", metrics.get(f"eval_env/{env}/reward_error"), env)

    def _write_status(self) -> None:
        with suppress(OSError):  # such as a full disk, which the ledger will meet too
            self._checkpoint_step, written = Checkpoints(self._folder.checkpoints).last_written() or (0, 0.0)
            self._meters.set("checkpoint_step", self._checkpoint_step)
            self._meters.set("checkpoint_timestamp_seconds", max(written, self._display.started))
            write_status(self._folder, self.status())
