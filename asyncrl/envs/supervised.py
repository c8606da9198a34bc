"""A data set for `asyncrl sft` that is defined in code, under the Tinker Cookbook's names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from asyncrl.types import Datum


class SupervisedDataset(ABC):
    @abstractmethod
    def get_batch(self, index: int) -> Sequence[Datum]:
        """Data with `target_tokens` and `weights`: the same for the same index and epoch."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of batches."""

    def set_epoch(self, seed: int = 0) -> None:  # noqa: B027
        """Called with each epoch's number before its batches, to shuffle by."""


class SupervisedDatasetBuilder(ABC):
    @abstractmethod
    def __call__(self) -> tuple[SupervisedDataset, SupervisedDataset | None]:
        """The training data, and the held-out ones. It may be async."""
