"""Plain data that every room shares."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]

Row: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]
Metrics: TypeAlias = dict[str, float]
StopCondition: TypeAlias = Sequence[str | int]
StopReason: TypeAlias = Literal["stop", "length"]

Fate: TypeAlias = Literal["trained", "no_signal", "failed"]
Setback: TypeAlias = Literal["error", "stale", "lost"]

BASE_VERSION = 0
"""The model without an adapter. Published versions count from 1."""


def common_prefix(first: Sequence[int] | Ints, second: Sequence[int] | Ints) -> int:
    """How many tokens the two begin alike with."""
    size = min(len(first), len(second))
    differing = np.flatnonzero(np.not_equal(first[:size], second[:size]))
    return int(differing[0]) if len(differing) else size


@dataclass(frozen=True)
class EncodedTextChunk:
    tokens: Sequence[int]


@dataclass(frozen=True)
class ModelInput:
    """Everything that the model sees before it replies."""

    chunks: Sequence[EncodedTextChunk] = ()

    @classmethod
    def from_ints(cls, tokens: Iterable[int]) -> Self:
        return cls((EncodedTextChunk(tuple(map(int, tokens))),))

    @classmethod
    def empty(cls) -> Self:
        return cls()

    def to_ints(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.tokens]

    @property
    def length(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy, with the logprobs of temperature 1
    stop: StopCondition = ()  # beside the model's own end tokens
    seed: int | None = None
    watched: Sequence[int] = ()  # tokens whose logprobs, as the reply's first, are wanted


@dataclass(frozen=True)
class Completion:
    """A reply as it was sampled, its stop token included, with the weights' version at each token."""

    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    stop_reason: StopReason
    watched: Sequence[float] = ()


Sampler: TypeAlias = Callable[[ModelInput, SamplingParams], Awaitable[Completion]]


@dataclass(frozen=True)
class Transition:
    ob: ModelInput
    ac: Completion
    reward: float
    episode_done: bool
    metrics: Metrics = field(default_factory=dict)
    logs: Mapping[str, str | float] = field(default_factory=dict)
    masked: bool = False  # its reply is not trained on


@dataclass(frozen=True)
class Trajectory:
    transitions: list[Transition]
    final_ob: ModelInput
    out_of_budget: bool = False  # it had no turns, tokens or context left to go on with
    excluded: bool = False  # it is only reported


@dataclass(frozen=True)
class TrajectoryGroup:
    trajectories_G: list[Trajectory]
    final_rewards_G: list[float]
    metrics_G: list[Metrics]

    def get_total_rewards(self) -> list[float]:
        return [
            sum(transition.reward for transition in trajectory.transitions) + final
            for trajectory, final in zip(self.trajectories_G, self.final_rewards_G, strict=True)
        ]


@dataclass(frozen=True)
class Datum:
    """One sequence to train on.

    `model_input` lacks the last token. Each of `loss_fn_inputs` has its length: `target_tokens` (which lacks the
    first), `mask` (non-zero where the target is scored), and whatever the loss reads.
    """

    model_input: ModelInput
    loss_fn_inputs: Mapping[str, NDArray[Any]]
    temperature: float = 1.0


@dataclass(frozen=True)
class Problem:
    """What a lease is for. An evaluation's problem is `pinned` to the version that it measures."""

    env: str
    epoch: int
    index: int
    row: str  # JSON
    pinned: int | None = None

    @property
    def id(self) -> str:
        return f"{self.env}/{self.epoch if self.pinned is None else f'eval@{self.pinned}'}/{self.index}"
