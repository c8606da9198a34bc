"""The token-level environment API, under the Tinker Cookbook's names. Chats and reward functions are built on it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncrl.types import Metrics, ModelInput, StopCondition, Trajectory


@dataclass(frozen=True)
class StepResult:
    """What an `Env` returns for one action."""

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
    """If this is true once the group is scored, the episode is reported but is in neither the loss nor a baseline."""

    @abstractmethod
    async def initial_observation(self) -> tuple[ModelInput, StopCondition]:
        """Returns the first prompt, and the condition on which its completion stops."""

    @abstractmethod
    async def step(self, action: list[int], *, extra: Mapping[str, Any]) -> StepResult:
        """Takes the sampled tokens, with their stop token, and returns a reward and the next observation.

        `extra["stop_reason"]` is "stop", or "length" if the completion was truncated.
        """


class EnvGroupBuilder(ABC):
    """One problem, which makes a group's episodes. They run concurrently, and are retried only as a whole."""

    @abstractmethod
    async def make_envs(self) -> Sequence[Env]:
        """Returns one `Env` for each episode of the group."""

    async def compute_group_rewards(
        self, trajectory_group: list[Trajectory], env_group: Sequence[Env]
    ) -> list[tuple[float, Metrics]]:
        """Returns a reward and metrics for each episode. The reward is added to the sum of its steps' rewards."""
        return [(0.0, {}) for _ in trajectory_group]

    async def cleanup(self) -> None:  # noqa: B027
        """Runs after every attempt, however it ended."""

    def logging_tags(self) -> list[str]:
        """Returns names under which this group's reward is also reported."""
        return []


class RLDataset(ABC):
    """A set of problems that is defined in code, in batches."""

    @abstractmethod
    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        """Returns one batch. An index must give the same problems in every process."""

    @abstractmethod
    def __len__(self) -> int:
        """Returns the number of batches."""


class RLDatasetBuilder(ABC):
    """Builds an environment's data sets. The learner and every worker call it."""

    @abstractmethod
    async def __call__(self) -> tuple[RLDataset, RLDataset | None]:
        """Returns the training problems and the held-out ones."""
