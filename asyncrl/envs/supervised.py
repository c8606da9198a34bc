"""The API for an `asyncrl sft` data set that is defined in code, under the Tinker Cookbook's names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from asyncrl.types import Datum


class SupervisedDataset(ABC):
    """A set of training sequences, in batches."""

    @abstractmethod
    def get_batch(self, index: int) -> Sequence[Datum]:
        """Returns data with `target_tokens` and `weights`. The same index and epoch must give the same data."""

    @abstractmethod
    def __len__(self) -> int:
        """Returns the number of batches."""

    def set_epoch(self, seed: int = 0) -> None:  # noqa: B027
        """Receives each epoch's number before that epoch's batches are read. Override it to shuffle."""


class SupervisedDatasetBuilder(ABC):
    """Builds the data sets for supervised fine-tuning."""

    @abstractmethod
    def __call__(self) -> tuple[SupervisedDataset, SupervisedDataset | None]:
        """Returns the training data and the held-out data. It may be async."""
