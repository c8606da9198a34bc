"""Plain data that every room shares."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import groupby
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from asyncrl.images.chunks import ImageChunk as ImageChunk
from asyncrl.images.chunks import image_of
from asyncrl.runtime.errors import ProblemError, UserError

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

    @property
    def length(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class ModelInput:
    """Everything that the model sees before it replies."""

    chunks: Sequence[EncodedTextChunk | ImageChunk] = ()

    @classmethod
    def from_ints(cls, tokens: Iterable[int]) -> Self:
        """It takes back what `to_ints` gave, images too."""
        if min(plain := tuple(map(int, tokens := list(tokens))), default=0) >= 0:
            return cls((EncodedTextChunk(plain),))
        chunks: list[EncodedTextChunk | ImageChunk] = []
        for image, group in groupby(tokens, key=image_of):
            run = list(group)
            if image and run == image.as_tokens() * (count := len(run) // image.length):
                chunks += [image] * count
            elif image and run[0] != image.first_token:
                raise ProblemError("the tokens begin within an image. Keep all of it, or none.")
            else:
                chunks.append(EncodedTextChunk(tuple(run if image else map(int, run))))
        return cls(tuple(chunks))

    @classmethod
    def empty(cls) -> Self:
        return cls()

    def append(self, chunk: EncodedTextChunk | ImageChunk) -> Self:
        return type(self)((*self.chunks, chunk))

    def append_int(self, token: int) -> Self:
        return self.append(EncodedTextChunk((token,)))

    def to_ints(self) -> list[int]:
        """An image gives negative numbers, which know it for as long as they stay in a list."""
        runs = (chunk.as_tokens() if isinstance(chunk, ImageChunk) else chunk.tokens for chunk in self.chunks)
        return [token for run in runs for token in run]

    @property
    def length(self) -> int:
        return sum(chunk.length for chunk in self.chunks)


def as_model_input(theirs: Any) -> ModelInput:
    """Ours, or Tinker's."""
    return ModelInput(
        tuple(
            EncodedTextChunk(tuple(chunk.tokens))
            if hasattr(chunk, "tokens")
            else ImageChunk(chunk.data, chunk.format, chunk.expected_tokens)
            for chunk in theirs.chunks
        )
    )


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = None  # or else until the context is full
    temperature: float = 1.0  # 0 is greedy, with the logprobs of temperature 1
    stop: StopCondition | None = None  # beside the model's own end tokens
    seed: int | None = None
    top_k: int = -1
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.top_k != -1 or self.top_p != 1:
            raise UserError("top_k and top_p would bias the logprobs. Remove them, and lower the temperature.")
        if (self.max_tokens is not None and self.max_tokens < 1) or not 0 <= self.temperature < float("inf"):
            raise UserError("max_tokens must be at least 1, and the temperature at least 0.")

    @property
    def stops(self) -> StopCondition:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()


@dataclass(frozen=True)
class LogprobQuery(SamplingParams):
    """A judge's."""

    watched: Sequence[int] = ()  # tokens whose logprobs, as the reply's first, are wanted


@dataclass(frozen=True, kw_only=True)
class AdamParams:
    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0  # 0 is no clipping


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


class TensorData(np.ndarray):
    """A numpy array that also has the methods of Tinker's class."""

    def __new__(cls, data: Any, dtype: str | None = None, shape: Sequence[int] | None = None) -> Self:
        is_foreign = hasattr(data, "tolist") and not isinstance(data, np.ndarray)  # torch's, on any device, or Tinker's
        array = np.asarray(data.tolist() if is_foreign else data, dtype)
        return (array if shape is None else array.reshape(shape)).view(cls)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is plain."""
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    @classmethod
    def from_numpy(cls, array: Any) -> Self:
        return cls(array)

    from_torch = from_numpy

    @property
    def data(self) -> Any:
        return self.ravel().tolist()

    def to_numpy(self) -> NDArray[Any]:
        return np.asarray(self)

    def to_torch(self) -> Any:
        return import_module("torch").tensor(self.tolist())


@dataclass(frozen=True)
class Datum:
    """One sequence to train on.

    `model_input` lacks the last token. Each of `loss_fn_inputs` has its length: `target_tokens` (which lacks the
    first), `mask` (non-zero where the target is scored), and whatever the loss reads.
    """

    model_input: ModelInput
    loss_fn_inputs: Mapping[str, Any]
    temperature: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "loss_fn_inputs", {name: TensorData(v) for name, v in self.loss_fn_inputs.items()})

    def with_inputs(self, **inputs: Any) -> Self:
        return type(self)(self.model_input, {**self.loss_fn_inputs, **inputs}, self.temperature)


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
