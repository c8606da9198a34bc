"""What the trainer needs of a loss: a function from the scored tokens to one term for each of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor


@dataclass(frozen=True)
class Scored:
    """The scored tokens of some whole sequences, end to end."""

    p: Tensor
    inputs: Mapping[str, Tensor]
    sequence: Tensor

    @property
    def q(self) -> Tensor:
        return self.inputs["logprobs"]

    @property
    def A(self) -> Tensor:
        return self.inputs["advantages"]


class Terms(NamedTuple):
    loss: Tensor
    clipped: Tensor | None = None


@dataclass(frozen=True)
class Loss:
    name: str
    terms: Callable[..., Terms]
    per_sequence: bool = False  # its denominator counts sequences, not tokens
    proximal: bool = False  # it reads the learner's logprobs from before the step

    @property
    def options(self) -> dict[str, Any]:
        return dict(getattr(self.terms, "keywords", {}))

    def given(self, **options: Any) -> Self:
        return replace(self, terms=partial(self.terms, **options))
