"""A run at a glance: the record that a learner keeps up to date, and that record in words."""

from typing import Literal, get_args

from pydantic import BaseModel

from asyncrl.monitoring.bottleneck import Bottleneck
from asyncrl.monitoring.progress import duration
from asyncrl.types import Fate

_OVERDUE_SECONDS, _SILENT_SECONDS = 30, 5

State = Literal["loading", "running", "finished", "stopped", "killed"]


class WorkerStatus(BaseModel):
    name: str
    ready: bool
    leases: int
    version: int
    full: float
    silent_seconds: float

    @property
    def is_silent(self) -> bool:
        return self.silent_seconds > _SILENT_SECONDS


class Status(BaseModel):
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
    learner_wait: float | None = None
    rollout_full: float | None = None
    bottleneck: Bottleneck | None = None
    no_signal: bool = False  # in any of the latest groups
    seconds_without_group: float = 0.0  # while some were leased
    fault: str | None = None

    @property
    def is_live(self) -> bool:
        return self.state in ("loading", "running")

    @property
    def advice(self) -> str:
        if self.stage != "rl":
            return ""
        waits = f"{self.learner_wait or 0:.0%} of the time"
        lead = f"The bottleneck {'is' if self.is_live else 'was'} the"
        silent = [each.name for each in self.workers if each.leases and each.is_silent]
        match self.bottleneck:
            case "max_lag" if silent and self.is_live:
                return (
                    f"{silent[0]} holds problems and is silent. Unless it is heard again, they go to other workers "
                    "after learner.lease_timeout."
                )
            case None:
                return "No bottleneck can be named" + (" while it is unhealthy." if self.fault else " yet.")
            case "workers" if self.is_live and not any(worker.ready for worker in self.workers):
                return f"{lead} workers: none is ready. Start one."
            case "workers":
                return f"{lead} workers: full, with the learner waiting {waits}. Add workers."
            case "learner":
                return f"{lead} learner, waiting only {waits}. Give it faster hardware, not more workers."
            case "data" if self.no_signal:
                return f"{lead} data: no group has signal, so no step fills. Check the reward, and add no workers."
            case "data":
                return f"{lead} data: too few problems to hand out. Add rows, not workers."
            case "max_lag" if self.seconds_without_group > max(_OVERDUE_SECONDS, 3 * (self.step_seconds or 0)):
                return (
                    f"No group has come back for {duration(self.seconds_without_group)}, and the workers are not busy. "
                    "An environment or its grader is slow, failing or hung. If it is only slow, raise max_lag."
                )
            case "max_lag":
                return (
                    f"{lead} max_lag cap: too few problems in flight to fill the workers, with the learner waiting "
                    f"{waits}. Raise max_lag or groups_per_step. More workers would add nothing."
                )

    def facts(self) -> dict[str, str]:
        total = f" of {self.planned_steps}" if self.planned_steps else ""
        progress = f"step {self.step}{total}, after {duration(self.elapsed)}"
        if self.is_live and self.planned_steps and self.step_seconds and self.bottleneck != "data":
            progress += f", about {duration(max(0, self.planned_steps - self.step) * self.step_seconds)} left"
        is_rl = self.stage == "rl"
        rows = {
            "State": self.state + (f", but unhealthy: {self.fault}" if self.fault else ""),
            "Progress": progress,
            "Reward": self._figures(self.reward, self.eval_reward) * is_rl,
            "Loss": self._figures(self.loss, self.eval_loss) * (not is_rl),
            "Accuracy": self._figures(None, self.eval_accuracy),
            "Warning": "the latest groups' rewards were all equal, so nothing is learnt" * self.no_signal,
            "Problems": ", ".join(f"{self.fates.get(fate, 0)} {fate}" for fate in get_args(Fate)) * is_rl,
            "In flight": ", ".join(f"{count} {state}" for state, count in self.in_flight.items()),
            "Checkpoint": f"step {self.checkpoint_step}" if self.checkpoint_step else "none yet",
            "Workers": f"{sum(worker.ready for worker in self.workers)} ready" * (self.is_live and is_rl),
        }
        return {name: text for name, text in rows.items() if text}

    def lines(self) -> list[str]:
        lines = [f"{name:<12}{text}" for name, text in self.facts().items()]
        for each in self.workers:
            doing = (
                f"{each.leases} problems, version {each.version}, full {each.full:.0%}" if each.ready else "starting"
            )
            lines.append(f"  {each.name}  {doing}" + f", silent for {each.silent_seconds:.0f} s" * each.is_silent)
        return [*lines, "", self.advice] if self.advice else lines

    def _figures(self, trained: float | None, held_out: float | None) -> str:
        parts = [] if trained is None else [f"{trained:.3f} in the last step"]
        return ", ".join(parts if held_out is None else [*parts, f"{held_out:.3f} held out at step {self.eval_step}"])
