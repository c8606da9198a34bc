"""Adds to a run's monitor what only RL has: workers, problems in flight, and the bottleneck. It decides nothing."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any, get_args

from asyncrl.algorithms.update import UpdateResult
from asyncrl.config import Config
from asyncrl.learner.batch import Batch
from asyncrl.learner.buffer import RolloutBuffer
from asyncrl.learner.evaluation import Evaluations
from asyncrl.learner.metrics import LearnerMetrics
from asyncrl.learner.outages import Outages
from asyncrl.learner.parity import TOLERANCE, sampler_precision
from asyncrl.learner.scheduler import LeaseScheduler
from asyncrl.learner.workers import WorkerPool
from asyncrl.monitoring.bottleneck import Bottleneck, BottleneckEstimator, TimeShares
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.progress import Progress
from asyncrl.monitoring.status import Status, WorkerStatus
from asyncrl.protocol.learner_socket import LearnerSocket
from asyncrl.session.monitor import RunMonitor
from asyncrl.session.resume import ResumePoint

log = logging.getLogger(__name__)

_TOLERATED_JUDGE_FAILURES = 0.1  # as a share of a step's matches


class LearnerMonitor(RunMonitor):
    def __init__(
        self,
        config: Config,
        resumed: ResumePoint,
        progress: Progress,
        metrics: LearnerMetrics,
        health: Health,
        socket: LearnerSocket,
        scheduler: LeaseScheduler,
        buffer: RolloutBuffer,
        workers: WorkerPool,
        outages: Outages,
        evaluations: Evaluations,
    ) -> None:
        self.scrape_targets: list[dict[str, Any]] = []
        """The workers' metrics addresses, in the form of Prometheus' HTTP service discovery."""
        self._envs = list(config.env)
        self._outages = outages
        self._evaluations = evaluations
        self._events = metrics
        self._timeline = metrics.timeline
        self._socket = socket
        self._scheduler = scheduler
        self._buffer = buffer
        self._workers = workers
        self._ready: dict[str, int] = {}  # The ready workers at the last refresh. Finding them looks at every worker.
        self._estimator = BottleneckEstimator(config.window)
        self._last_without_leases = time.monotonic()
        self._link_totals_at_last_step = self._link_totals()
        self._rejected_at_last_refresh = socket.rejected
        super().__init__(config, resumed, progress, metrics, health)
        metrics.set("logprob_gap_limit", TOLERANCE[sampler_precision(config)])
        self.reconfigure(config, progress.total)

    def reconfigure(self, config: Config, planned_steps: int | None) -> None:
        self._groups_per_step = config.groups_per_step
        self._follows = config.follows
        self._progress.total = planned_steps
        self._estimator.max_in_flight = config.window
        self._metrics.set("planned_steps", planned_steps)
        self._metrics.set("groups_in_flight_limit", config.window)

    def waiting_for_groups(self) -> AbstractContextManager[None]:
        return self._timeline.waiting_for_groups()

    def step_line(self, batch: Batch, result: UpdateResult, version: int, logprob_gap: float | None) -> dict[str, Any]:
        """Returns the step's line of metrics.jsonl."""
        link_totals = self._link_totals()
        link_counts = {name: total - self._link_totals_at_last_step[name] for name, total in link_totals.items()}
        self._link_totals_at_last_step = link_totals
        has_started = self._timeline.has_started
        return {
            "step": batch.step,
            **self._events.end_step(batch, result.fates_P),
            **result.metrics,
            **link_counts,
            "logprob_gap": logprob_gap,
            "version": version,
            "learning_rate": batch.settings.learning_rate,
            "rollout_full": round(self._estimator.shares.full, 3) if has_started else None,
            "bottleneck": self._bottleneck if has_started else None,
        }

    def record_step(self, line: Mapping[str, Any]) -> None:
        super().record_step(line)
        self._estimator.step_seconds = self.step_seconds or 0.0
        for field, value in line.items():
            match field.split("/", 3):
                case ["env", env, "reward"]:
                    self._metrics.set("reward", value, env)
                case ["env", env, "metrics", name]:
                    self._metrics.set("env_metric", value, env, name)
                    if name == "judge_failed":
                        self._warn_of_judge_failures(env, value)

    def status(self) -> Status:
        is_running = self.state == "running" and not self.paused
        last_sign_of_groups = max(self._events.last_group_at, self._last_without_leases)
        fields = {
            "fates": dict(self._events.fates),
            "in_flight": self._scheduler.in_flight,
            "workers": self._worker_statuses(),
            "workers_wanted": self._workers_wanted,
            "learner_wait": self._estimator.shares.waiting if is_running else None,
            "rollout_full": self._estimator.shares.full if is_running else None,
            "bottleneck": self._bottleneck if is_running else None,
            "outages": {env: reason.rpartition("\n")[2][:200] for env, reason in self._outages.reasons.items()},
            "open_evaluations": [evaluation.step for evaluation in self._evaluations.running.values()],
            "no_signal": self._buffer.has_no_signal,
            "seconds_without_group": time.monotonic() - last_sign_of_groups,
        }
        return super().status().model_copy(update=fields)

    def _refresh(self, seconds: float) -> None:
        self._ready = self._workers.ready
        super()._refresh(seconds)
        if self.paused and self._timeline.is_waiting:
            self._timeline.leave_out(seconds)
        elif not self.paused:
            self._estimate_bottleneck(seconds)
            self._metrics.add("learner_wait_seconds_total", seconds if self._timeline.is_waiting else 0)
        self._set_gauges()
        self._metrics.add("rejected_messages_total", self._socket.rejected - self._rejected_at_last_refresh)
        self._rejected_at_last_refresh = self._socket.rejected
        if not (self._ready and self._scheduler.has_leases):
            self._last_without_leases = time.monotonic()
        is_held_up = self.paused or self._outages.reasons
        if self.state == "running" and self._follows and self._buffer.waits_for_data and not is_held_up:
            self._progress.waiting_for_data(len(self._scheduler.queued), self._groups_per_step)
        self.scrape_targets = [
            {"targets": [state.metrics_address], "labels": {"__meta_asyncrl_worker": worker}}
            for worker, state in self._workers.connected.items()
            if state.metrics_address
        ]

    def _awaited_progress(self) -> str | None:
        waits_out_an_outage = self._outages.reasons and self._buffer.is_drained
        if self._buffer.waits_for_data or waits_out_an_outage:  # A restart would not help.
            return None
        if not self._timeline.is_waiting and not self._buffer.is_drained:
            return super()._awaited_progress()
        return "a group from its workers" if self._ready else "a worker"

    def _set_evaluation_gauges(self, step: int, metrics: Mapping[str, Any]) -> None:
        super()._set_evaluation_gauges(step, metrics)
        for env in self._envs:
            self._metrics.set("eval_reward", metrics.get(f"eval_env/{env}/reward"), env)
            self._metrics.set("eval_reward_error", metrics.get(f"eval_env/{env}/reward_error"), env)

    @property
    def _bottleneck(self) -> Bottleneck:
        return self._estimator.bottleneck(len(self._ready))

    @property
    def _workers_wanted(self) -> int:
        """A worker that is still starting was wanted a moment ago, so it counts until one is at work."""
        if self.paused:  # The estimate dates from before the pause, and only evaluations need a worker now.
            return 1
        ready = self._ready
        if ready and self._timeline.has_started:
            return self._estimator.workers_wanted(len(ready))
        return max(1, len(self._workers.connected))

    def _estimate_bottleneck(self, seconds: float) -> None:
        is_waiting = self._timeline.is_waiting
        lacks_data = is_waiting and self._buffer.lacks_data
        fullness = [self._workers.connected[worker].heartbeat.full for worker in self._ready]
        if fullness or lacks_data:
            full = fmean(fullness) if fullness else 0.0
            self._estimator.record(seconds, TimeShares(float(is_waiting), float(lacks_data), full))

    def _set_gauges(self) -> None:
        bottleneck = self._bottleneck if self.state == "running" and not self.paused else None
        for env in self._envs:
            self._metrics.set("env_down", int(self._outages.is_down(env)), env)
        self._metrics.set("open_evaluations", len(self._evaluations.running))
        for cause in get_args(Bottleneck):
            self._metrics.set("bottleneck", 1 if cause == bottleneck else 0, cause)
        for state, count in self._scheduler.in_flight.items():
            self._metrics.set("groups_in_flight", count, state)
        ready = len(self._ready)
        self._metrics.set("workers", ready, "ready")
        self._metrics.set("workers", len(self._workers.connected) - ready, "starting")
        self._metrics.set("workers_wanted", self._workers_wanted)

    def _worker_statuses(self) -> list[WorkerStatus]:
        leases = Counter(pending.worker for pending in self._scheduler.open.values())
        ready = self._workers.ready
        now = time.monotonic()
        return [
            WorkerStatus(
                name=worker,
                ready=worker in ready,
                leases=leases[worker],
                version=state.heartbeat.version,
                full=state.heartbeat.full,
                silent_seconds=now - state.last_heard,
            )
            for worker, state in self._workers.connected.items()
        ]

    def _link_totals(self) -> dict[str, int]:
        """Returns the socket's counters.

        The socket outlasts a full disk and this monitor does not, so the socket keeps these totals itself.
        """
        return {"rejected": self._socket.rejected, "disconnects": self._socket.connections.ended}

    def _warn_of_judge_failures(self, env: str, share: float) -> None:
        if share > _TOLERATED_JUDGE_FAILURES and self._step.bit_count() == 1:  # at each power of two
            log.warning("env.%s: the judge failed in %.0f%% of this step's matches.", env, 100 * share)
