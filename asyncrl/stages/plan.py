"""What a stage gives the loop: its data, and what to do with a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from asyncrl.config.stages import StageConfig
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import Adapter, Attribute

T = TypeVar("T")

Figures: TypeAlias = dict[str, float | None]


class Batches(Protocol):
    @property
    def count(self) -> int:
        """Of the things in an epoch."""

    @property
    def size(self) -> int:
        """How many of them a step takes."""

    @property
    def checksum(self) -> int: ...

    def take(self, epoch: int | None, start: int) -> list[Any]:
        """The same for the same arguments. With no epoch, in their own order."""


class Objective(Protocol):
    def step(self, trainer: Trainer, reference: Adapter, batch: list[Any], learning_rate: float) -> Figures: ...

    def evaluate(self, trainer: Trainer, reference: Adapter, batches: Iterator[list[Any]]) -> Figures: ...


@dataclass(frozen=True)
class Plan:
    objective: Objective
    train: Batches
    held_out: Batches | None = None
    attributes: Sequence[Attribute] = ()  # of a reward model
    skipped: int = 0


@dataclass
class Picked(Generic[T]):
    """Things by their numbers. Each is made when its batch comes, so that a large file is never held as tokens."""

    numbers: Sequence[int]
    make: Callable[[int], T]
    checksum: int
    config: StageConfig
    _order: tuple[int | None, np.ndarray] | None = None

    @property
    def count(self) -> int:
        return len(self.numbers)

    @property
    def size(self) -> int:
        return self.config.batch_size

    def take(self, epoch: int | None, start: int) -> list[T]:
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, np.array(self.numbers)
            if epoch is not None and self.config.shuffle:
                np.random.default_rng([self.config.seed, epoch]).shuffle(self._order[1])
        return [self.make(number) for number in self._order[1][start : start + self.size].tolist()]
