"""What a stage gives the training loop: its batches, and the objective that turns a batch into an update."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from asyncrl.config.stages import StageConfig
from asyncrl.training.backend import TrainerBackend
from asyncrl.weights.adapter import Adapter, Attribute

T = TypeVar("T")

Figures: TypeAlias = dict[str, float | None]


class Batches(Protocol):
    """A data set that can be read in batches from any position, so that a run can resume."""

    @property
    def count(self) -> int:
        """The number of items in an epoch."""

    @property
    def size(self) -> int:
        """The number of items that a step takes."""

    @property
    def checksum(self) -> int:
        """Identifies the data. A run stores it, to notice when it is resumed on other data."""

    def take(self, epoch: int | None, start: int) -> list[Any]:
        """Returns the batch that starts at this item, the same one every time. With no epoch nothing is shuffled."""


class Objective(Protocol):
    """A stage's loss and metrics. `reference` is the adapter that the run started from."""

    def step(self, trainer: TrainerBackend, reference: Adapter, batch: list[Any], learning_rate: float) -> Figures:
        """Takes one optimizer step on the batch, and returns its metrics."""

    def evaluate(self, trainer: TrainerBackend, reference: Adapter, batches: Iterator[list[Any]]) -> Figures:
        """Returns the metrics over all the held-out batches."""


@dataclass(frozen=True)
class Plan:
    """Everything that distinguishes one stage's run from another's."""

    objective: Objective
    train: Batches
    held_out: Batches | None = None
    attributes: Sequence[Attribute] = ()
    """The outputs of a reward model's head."""
    skipped: int = 0
    """The number of rows that cannot be used."""
    encodings: Mapping[Path, str] = field(default_factory=dict)
    """The codec of each text file that was read."""


@dataclass
class LazyBatches(Generic[T]):
    """Batches whose items are loaded by index when they are taken, so a large file is never held as tokens."""

    indices: Sequence[int]
    load: Callable[[int], T]
    checksum: int
    config: StageConfig
    _cached_order: tuple[int | None, np.ndarray] | None = None

    @property
    def count(self) -> int:
        return len(self.indices)

    @property
    def size(self) -> int:
        return self.config.batch_size

    def take(self, epoch: int | None, start: int) -> list[T]:
        indices = self._order(epoch)[start : start + self.size]
        return [self.load(index) for index in indices.tolist()]

    def _order(self, epoch: int | None) -> np.ndarray:
        if self._cached_order is not None:
            cached_epoch, order = self._cached_order
            if cached_epoch == epoch:
                return order
        order = np.array(self.indices)
        if epoch is not None and self.config.shuffle:
            np.random.default_rng([self.config.seed, epoch]).shuffle(order)
        self._cached_order = (epoch, order)
        return order
