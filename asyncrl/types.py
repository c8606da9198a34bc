"""The plain data types that every package shares. Most of them mirror Tinker's types of the same name."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import chain
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from asyncrl.images.chunks import ImageChunk as ImageChunk
from asyncrl.model_input import EncodedTextChunk as EncodedTextChunk
from asyncrl.model_input import ModelInput as ModelInput
from asyncrl.runtime.errors import UserError

Ints: TypeAlias = NDArray[np.int32]
Indices: TypeAlias = NDArray[np.int64]
Routes: TypeAlias = NDArray[np.int16]
"""The experts that tokens were sent to. Its axes are the tokens, the layers with experts, and a token's experts."""
UNKNOWN_EXPERT = -1
Floats: TypeAlias = NDArray[np.float32]

Row: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]
Metrics: TypeAlias = dict[str, float]
StopCondition: TypeAlias = Sequence[str | int]
StopReason: TypeAlias = Literal["stop", "length"]

Fate: TypeAlias = Literal["trained", "no_signal", "failed"]
"""How a problem ended. Each problem gets exactly one fate in an epoch."""
Setback: TypeAlias = Literal["error", "stale", "lost", "outage"]
"""Why one attempt at a problem gave no usable group. An "outage" is a failure that is not held against the problem."""

MAX_KEPT_TOKENS = 1024
"""The most tokens that top-p or top-k may keep at one position. Each kept set is sent and stored."""

BASE_VERSION = 0
"""The policy version of the model without an adapter. Published versions count from 1."""


def common_prefix(first: Sequence[int] | NDArray[np.integer], second: Sequence[int] | NDArray[np.integer]) -> int:
    """Returns the length of the longest prefix that two token sequences share."""
    size = min(len(first), len(second))
    differing = np.flatnonzero(np.not_equal(first[:size], second[:size]))
    return int(differing[0]) if len(differing) else size


@dataclass(frozen=True)
class SamplingParams:
    """The settings for sampling one reply. A `top_k` of -1 or 0, and a `top_p` of 1, keep every token."""

    max_tokens: int | None = None  # With None, sampling may go on until the context is full.
    temperature: float = 1.0  # 0 is greedy, and reports the logprobs of temperature 1.
    stop: StopCondition | None = None  # The model's own end tokens always stop a reply too.
    seed: int | None = None
    top_k: int = -1
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (-1 <= self.top_k <= MAX_KEPT_TOKENS and 0 < self.top_p <= 1):
            raise UserError(f"top_k must be from -1 to {MAX_KEPT_TOKENS}, and top_p above 0 and at most 1.")
        if (self.max_tokens is not None and self.max_tokens < 1) or not 0 <= self.temperature < float("inf"):
            raise UserError("max_tokens must be at least 1, and the temperature at least 0.")

    @property
    def stops(self) -> StopCondition:
        """The stop strings and tokens as a sequence, even if `stop` is a single string or None."""
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or ()


class Truncation(NamedTuple):
    """Keeps those of the `top_k` likeliest tokens whose likelier tokens together have less than `top_p` of the mass."""

    top_k: int
    top_p: float

    @classmethod
    def of(cls, params: SamplingParams) -> Self | None:
        """Returns None if these settings sample from the whole distribution, or greedily."""
        if params.temperature == 0 or (params.top_k < 1 and params.top_p == 1):
            return None
        return cls(params.top_k if params.top_k >= 1 else MAX_KEPT_TOKENS, params.top_p)


@dataclass(frozen=True, eq=False)
class KeptSets:
    """For each of a sequence's positions, the tokens that top-p or top-k left to sample from."""

    sizes: Ints
    """The size of each position's set. 0 stands for the whole vocabulary."""
    tokens: Ints
    """The sets, end to end."""

    @classmethod
    def of(cls, sets: Sequence[Sequence[int]]) -> Self:
        sizes = np.array([len(kept) for kept in sets], np.int32)
        return cls(sizes, np.fromiter(chain.from_iterable(sets), np.int32))

    def at(self, positions: Iterable[int]) -> list[Ints]:
        """Returns the sets at these positions."""
        ends = np.cumsum(self.sizes)
        return [self.tokens[ends[position] - self.sizes[position] : ends[position]] for position in positions]


@dataclass(frozen=True)
class LogprobQuery(SamplingParams):
    """Sampling settings that also ask for the logprobs of chosen tokens. A judge reads its verdict from them."""

    watched: Sequence[int] = ()  # Each token's logprob as the reply's first token is reported.


@dataclass(frozen=True)
class UntilLength(SamplingParams):
    """Sampling settings under which the model's own end tokens do not stop a reply."""


@dataclass(frozen=True, kw_only=True)
class AdamParams:
    """The settings for one step of AdamW."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0  # 0 turns clipping off.


@dataclass(frozen=True)
class Completion:
    """A reply as it was sampled, including its stop token, with each token's logprob and policy version."""

    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    stop_reason: StopReason
    watched: Sequence[float] = ()  # These are the logprobs that a `LogprobQuery` asked for.
    routes: Routes | None = field(default=None, compare=False, repr=False)
    """For a mixture of experts, the routes of the last tokens that went through the model.

    Those are the prompt's tokens and the reply's, without the last one sampled. An engine gives the routes of them all.
    """
    kept_sets: KeptSets | None = field(default=None, compare=False, repr=False)
    """With top-p or top-k, the set that each token was drawn from. The logprobs are renormalised over these sets."""


Sampler: TypeAlias = Callable[[ModelInput, SamplingParams], Awaitable[Completion]]


@dataclass(frozen=True)
class Transition:
    """One turn of an episode: the observation `ob`, the action `ac` that the policy sampled, and its reward."""

    ob: ModelInput
    ac: Completion
    reward: float
    episode_done: bool
    metrics: Metrics = field(default_factory=dict)
    logs: Mapping[str, str | float] = field(default_factory=dict)
    masked: bool = False  # A masked turn's reply is not trained on.


@dataclass(frozen=True)
class Trajectory:
    """The turns of one episode, and the observation after the last of them."""

    transitions: list[Transition]
    final_ob: ModelInput
    out_of_budget: bool = False  # The episode ran out of turns, tokens or context.
    excluded: bool = False  # An excluded episode is reported, and not trained on.
    messages: Sequence[Message] = field(default=(), compare=False, repr=False)  # A token-level episode has none.


@dataclass(frozen=True)
class TrajectoryGroup:
    """The G episodes of one problem, with the reward and metrics that each got at its end."""

    trajectories_G: list[Trajectory]
    final_rewards_G: list[float]
    metrics_G: list[Metrics]

    def get_total_rewards(self) -> list[float]:
        """Returns each episode's final reward plus the rewards of its turns."""
        return [
            sum(transition.reward for transition in trajectory.transitions) + final
            for trajectory, final in zip(self.trajectories_G, self.final_rewards_G, strict=True)
        ]


class TensorData(np.ndarray):
    """A numpy array that also has the methods of Tinker's class."""

    def __new__(cls, data: Any, dtype: str | None = None, shape: Sequence[int] | None = None) -> Self:
        # A torch tensor on any device, and Tinker's TensorData, are both converted through a list.
        is_foreign = hasattr(data, "tolist") and not isinstance(data, np.ndarray)
        array = np.asarray(data.tolist() if is_foreign else data, dtype)
        if shape is not None:
            array = array.reshape(shape)
        return array.view(cls)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Makes the results of arithmetic plain numpy arrays and scalars."""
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

    `model_input` is the sequence without its last token. Every array in `loss_fn_inputs` has that same length:
    `target_tokens` (the sequence without its first token), `mask` (non-zero where the target is scored), and whatever
    else the loss reads.
    """

    model_input: ModelInput
    loss_fn_inputs: Mapping[str, Any]
    temperature: float = 1.0
    routes: Routes | None = field(default=None, compare=False, repr=False)
    """For routing replay, the experts that the sampler sent each token of `model_input` to."""
    kept_sets: KeptSets | None = field(default=None, compare=False, repr=False)
    """With top-p or top-k, the set that each target was drawn from. Its logprob is renormalised over that set."""

    def __post_init__(self) -> None:
        arrays = {name: TensorData(values) for name, values in self.loss_fn_inputs.items()}
        object.__setattr__(self, "loss_fn_inputs", arrays)

    def with_inputs(self, **inputs: Any) -> Self:
        """Returns a copy with these loss inputs added or replaced."""
        return replace(self, loss_fn_inputs={**self.loss_fn_inputs, **inputs})


NO_ROW = "null"
"""Stands in a `Problem` whose row is not in memory."""


@dataclass(frozen=True)
class Problem:
    """One row of an environment in one epoch, which is the unit of work that a worker leases.

    An evaluation's problem has an `eval_version`, which is the policy version that must sample it.
    """

    env: str
    epoch: int
    index: int
    row: str  # The row is kept as JSON.
    eval_version: int | None = None

    @property
    def id(self) -> str:
        epoch = self.epoch if self.eval_version is None else f"eval@{self.eval_version}"
        return f"{self.env}/{epoch}/{self.index}"
