"""Environments at the token level, under the Tinker Cookbook's names. The other two levels are built on these."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncrl.types import Metrics, ModelInput, StopCondition, Trajectory


@dataclass(frozen=True)
class StepResult:
    reward: float
    episode_done: bool
    next_observation: ModelInput = field(default_factory=ModelInput)
    next_stop_condition: StopCondition = ()
    metrics: Metrics = field(default_factory=dict)
    logs: Mapping[str, str | float] = field(default_factory=dict)


class Env(ABC):
    """One episode of one agent. An observation is always the whole prompt."""

    role: str = ""
    """An episode is compared with those of its group that have the same role."""
    excluded: bool = False
    """If it is true once the group is scored, the episode is only reported: it is in neither loss nor baseline."""

    @abstractmethod
    async def initial_observation(self) -> tuple[ModelInput, StopCondition]: ...

    @abstractmethod
    async def step(self, action: list[int], *, extra: Mapping[str, Any]) -> StepResult:
        """`action` includes its stop token. `extra["stop_reason"]` is "stop", or "length" if it was cut."""


class EnvGroupBuilder(ABC):
    """The episodes of one problem. They run concurrently, and are retried only as a whole."""

    @abstractmethod
    async def make_envs(self) -> Sequence[Env]: ...

    async def compute_group_rewards(
        self, trajectory_group: list[Trajectory], env_group: Sequence[Env]
    ) -> list[tuple[float, Metrics]]:
        """For each episode, a reward that is added to the sum of its steps' rewards."""
        return [(0.0, {}) for _ in trajectory_group]

    async def cleanup(self) -> None:  # noqa: B027
        """Runs after every attempt, however it ended."""

    def logging_tags(self) -> list[str]:
        """Names under which this group's reward is also reported."""
        return []


class RLDataset(ABC):
    @abstractmethod
    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        """The same problems for the same index, in every process."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of batches."""


class RLDatasetBuilder(ABC):
    @abstractmethod
    async def __call__(self) -> tuple[RLDataset, RLDataset | None]:
        """The training problems, and the held-out ones."""
