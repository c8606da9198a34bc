"""A run at a glance: the record that a learner keeps up to date, and that record in words."""

from typing import Literal, get_args

from pydantic import BaseModel

from asyncrl.monitoring.pace import Bottleneck
from asyncrl.monitoring.progress import duration
from asyncrl.types import Fate

State = Literal["loading", "running", "finished", "stopped"]


class WorkerStatus(BaseModel):
    name: str
    ready: bool
    leases: int
    version: int
    full: float
    silent_seconds: float


class Status(BaseModel):
    state: State
    time: float
    step: int
    planned_steps: int | None = None
    elapsed: float = 0.0
    step_seconds: float | None = None
    reward: float | None = None
    eval_reward: float | None = None
    eval_step: int | None = None
    checkpoint_step: int = 0
    fates: dict[str, int] = {}
    in_flight: dict[str, int] = {}
    workers: list[WorkerStatus] = []
    workers_wanted: int | None = None
    learner_wait: float | None = None
    rollout_full: float | None = None
    bottleneck: Bottleneck | None = None
    fault: str | None = None

    @property
    def is_live(self) -> bool:
        return self.state in ("loading", "running")

    @property
    def advice(self) -> str:
        waits, verb = f"{self.learner_wait or 0:.0%} of the time", "is" if self.is_live else "was"
        match self.bottleneck:
            case None:
                return "It is too early to name a bottleneck."
            case "workers" if self.is_live and not any(worker.ready for worker in self.workers):
                return "The bottleneck is the workers: none is ready. Start one."
            case "workers":
                return f"The bottleneck {verb} the workers: they are full while the learner waits {waits}. Add workers."
            case "learner":
                return (
                    f"The bottleneck {verb} the learner: it waits only {waits}. Give it a faster GPU, not more workers."
                )
            case "data":
                return f"The bottleneck {verb} the data: there are too few problems to hand out. Add rows, not workers."
            case "max_lag":
                return (
                    f"The bottleneck {verb} the max_lag cap: the learner waits {waits}, with too few problems in "
                    "flight to fill the workers. Raise max_lag or groups_per_step. More workers would add nothing."
                )

    def facts(self) -> dict[str, str]:
        total = f" of {self.planned_steps}" if self.planned_steps else ""
        progress = f"step {self.step}{total}, after {duration(self.elapsed)}"
        if self.is_live and self.planned_steps and self.step_seconds:
            progress += f", about {duration(max(0, self.planned_steps - self.step) * self.step_seconds)} left"
        rewards = [] if self.reward is None else [f"{self.reward:.3f} in the last step"]
        rewards += [] if self.eval_reward is None else [f"{self.eval_reward:.3f} held out at step {self.eval_step}"]
        rows = {
            "State": self.state + (f", but unhealthy: {self.fault}" if self.fault else ""),
            "Progress": progress,
            "Reward": ", ".join(rewards),
            "Problems": ", ".join(f"{self.fates.get(fate, 0)} {fate}" for fate in get_args(Fate)),
            "In flight": ", ".join(f"{count} {state}" for state, count in self.in_flight.items()),
            "Checkpoint": f"step {self.checkpoint_step}" if self.checkpoint_step else "none yet",
            "Workers": f"{sum(worker.ready for worker in self.workers)} ready" * self.is_live,
        }
        return {name: text for name, text in rows.items() if text}

    def lines(self) -> list[str]:
        lines = [f"{name:<12}{text}" for name, text in self.facts().items()]
        for each in self.workers:
            doing = (
                f"{each.leases} problems, version {each.version}, full {each.full:.0%}" if each.ready else "starting"
            )
            lines.append(
                f"  {each.name}  {doing}" + f", silent for {each.silent_seconds:.0f} s" * (each.silent_seconds > 5)
            )
        return [*lines, "", self.advice]
