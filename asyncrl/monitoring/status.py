"""Defines a run's status, which a learner keeps up to date in status.json, and puts it into words."""

from collections.abc import Mapping
from typing import Literal, get_args

from pydantic import BaseModel

from asyncrl.monitoring.bottleneck import Bottleneck
from asyncrl.monitoring.progress import duration
from asyncrl.runtime.errors import counted
from asyncrl.types import Fate

# Groups are overdue once none has come back for this many seconds or this many steps, whichever is longer.
_OVERDUE_SECONDS = 30
_OVERDUE_STEPS = 3
_SILENT_SECONDS = 5

BY_AN_OPERATOR = "an operator asked for it"
"""The reason for a pause that is no fault."""

State = Literal["loading", "running", "paused", "finished", "stopped", "killed"]


class WorkerStatus(BaseModel):
    """Describes one connected worker, as the learner sees it."""

    name: str
    ready: bool
    leases: int  # The number of problems that it holds.
    version: int  # Its newest policy version.
    full: float  # The share of its recent time in which it could not have done more.
    silent_seconds: float  # The time since its last message.

    @property
    def is_silent(self) -> bool:
        return self.silent_seconds > _SILENT_SECONDS

    def line(self) -> str:
        """Returns the worker's line in the output of `asyncrl status`."""
        problems = counted(self.leases, "problem")
        activity = f"{problems}, version {self.version}, full {self.full:.0%}" if self.ready else "starting"
        silence = f", silent for {self.silent_seconds:.0f} s" if self.is_silent else ""
        return f"  {self.name}  {activity}{silence}"


class Status(BaseModel):
    """Describes a run at one moment. Its fields are public: `asyncrl status --json` prints them."""

    stage: str = "rl"
    state: State
    time: float
    step: int
    planned_steps: int | None = None
    elapsed: float = 0.0
    step_seconds: float | None = None
    reward: float | None = None
    eval_reward: float | None = None
    loss: float | None = None
    eval_loss: float | None = None
    eval_accuracy: float | None = None
    eval_step: int | None = None
    checkpoint_step: int = 0
    fates: dict[str, int] = {}
    in_flight: dict[str, int] = {}
    workers: list[WorkerStatus] = []
    workers_wanted: int | None = None
    learner_wait: float | None = None  # The share of the time in which the learner waited for groups.
    rollout_full: float | None = None  # The share of the time in which the workers were full.
    bottleneck: Bottleneck | None = None
    no_signal: bool = False  # None of the latest groups had rewards that differ.
    seconds_without_group: float = 0.0  # This counts only while some problems are leased.
    fault: str | None = None  # Why the run is unhealthy, if it is.
    paused: str | None = None  # Why it is paused, if it is.
    stopping: bool = False  # It has been asked to stop, and is ending its step.
    outages: dict[str, str] = {}  # The last failure of each environment that is down.
    open_evaluations: list[int] = []  # The steps whose evaluation has not ended.

    @property
    def troubles(self) -> list[str]:
        """The reasons why `asyncrl status --check` fails."""
        troubles = [f"env.{env} is down: {reason}" for env, reason in self.outages.items()]
        if self.fault:
            troubles.append(self.fault)
        if self.state == "killed":
            troubles.append("its learner was killed, and has not been started again.")
        if self.paused and self.paused != BY_AN_OPERATOR:
            troubles.append(f"it is paused, because {self.paused}.")
        return troubles

    @property
    def is_live(self) -> bool:
        return self.state in ("loading", "running", "paused")

    @property
    def advice(self) -> str:
        """Names an RL run's bottleneck and says what to do about it. It is empty for any other stage."""
        if self.state == "paused":
            return f"It is paused, because {self.paused}. Go on with `asyncrl control RUN resume`."
        if self.stage != "rl":
            return ""
        if self.outages:
            return "An environment is down. The run keeps trying it, and goes on by itself once it works."
        opening = "The bottleneck is the" if self.is_live else "The bottleneck was the"
        wait_share = f"{self.learner_wait or 0:.0%} of the time"
        silent_workers = [worker.name for worker in self.workers if worker.leases and worker.is_silent]
        match self.bottleneck:
            case None if self.fault:
                return "No bottleneck can be named while it is unhealthy."
            case None:
                return "No bottleneck can be named yet."
            case "workers" if self.is_live and self._ready_workers == 0:
                return f"{opening} workers: none is ready. Start one."
            case "workers":
                return f"{opening} workers: full, with the learner waiting {wait_share}. Add workers."
            case "learner":
                return f"{opening} learner, waiting only {wait_share}. Give it faster hardware, not more workers."
            case "data" if self.no_signal:
                return f"{opening} data: no group has signal, so no step fills. Check the reward, and add no workers."
            case "data":
                return f"{opening} data: too few problems to hand out. Add rows, not workers, or raise a weight of 0."
            case "max_lag" if self.is_live and silent_workers:
                return (
                    f"{silent_workers[0]} holds problems and is silent. Unless it is heard again, they go to other "
                    "workers after learner.lease_timeout."
                )
            case "max_lag" if self._groups_are_overdue:
                return (
                    f"No group has come back for {duration(self.seconds_without_group)}, and the workers are not busy. "
                    "An environment or its grader is slow, failing or hung. If it is only slow, raise max_lag."
                )
            case "max_lag":
                return (
                    f"{opening} max_lag cap: too few problems in flight to fill the workers, with the learner waiting "
                    f"{wait_share}. Raise max_lag or groups_per_step. More workers would add nothing."
                )

    def facts(self) -> dict[str, str]:
        """Returns the rows of the status table, by their labels. A row with nothing to say is left out."""
        is_rl = self.stage == "rl"
        rows = {
            "State": f"{self.state}, but unhealthy: {self.fault}" if self.fault else self.state,
            "Progress": self._format_progress(),
        }
        if is_rl:
            rows["Reward"] = self._format_results(self.reward, self.eval_reward)
        else:
            rows["Loss"] = self._format_results(self.loss, self.eval_loss)
        rows["Accuracy"] = self._format_results(None, self.eval_accuracy)
        rows["Down"] = "; ".join(f"env.{env}: {reason}" for env, reason in self.outages.items())
        rows["Evaluating"] = ", ".join(f"step {step}" for step in self.open_evaluations)
        if self.no_signal:
            rows["Warning"] = "the latest groups' rewards were all equal, so nothing is learnt"
        if is_rl:
            rows["Problems"] = format_fates(self.fates)
        rows["In flight"] = ", ".join(f"{count} {state}" for state, count in self.in_flight.items())
        rows["Checkpoint"] = f"step {self.checkpoint_step}" if self.checkpoint_step else "none"
        if is_rl and self.is_live:
            rows["Workers"] = f"{self._ready_workers} ready"
        return {label: text for label, text in rows.items() if text}

    def lines(self) -> list[str]:
        """Returns what `asyncrl status` prints: the table, a line for each worker, and the advice."""
        lines = [f"{label:<12}{text}" for label, text in self.facts().items()]
        lines += [worker.line() for worker in self.workers]
        if self.advice:
            lines += ["", self.advice]
        return lines

    @property
    def _ready_workers(self) -> int:
        return sum(worker.ready for worker in self.workers)

    @property
    def _groups_are_overdue(self) -> bool:
        step_seconds = self.step_seconds or 0
        limit = max(_OVERDUE_SECONDS, _OVERDUE_STEPS * step_seconds)
        return self.seconds_without_group > limit

    def _format_progress(self) -> str:
        of_total = f" of {self.planned_steps}" if self.planned_steps else ""
        text = f"step {self.step}{of_total}, after {duration(self.elapsed)}"
        if self.is_live and self.planned_steps and self.step_seconds and self.bottleneck != "data":
            steps_left = max(0, self.planned_steps - self.step)
            text += f", about {duration(steps_left * self.step_seconds)} left"
        return text

    def _format_results(self, in_training: float | None, held_out: float | None) -> str:
        parts = []
        if in_training is not None:
            parts.append(f"{in_training:.3f} in the last step")
        if held_out is not None:
            parts.append(f"{held_out:.3f} held out at step {self.eval_step}")
        return ", ".join(parts)


def format_fates(counts: Mapping[str, int] | Mapping[Fate, int]) -> str:
    """Lists how many problems ended with each fate, including the fates that none had."""
    return ", ".join(f"{counts.get(fate, 0)} {fate}" for fate in get_args(Fate))
