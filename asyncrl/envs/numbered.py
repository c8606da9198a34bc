"""The generated problems of a kind that needs no data file."""

from collections.abc import Callable
from dataclasses import dataclass

from asyncrl.types import Row

_TRAINING_COUNT = 10_000
_HELD_OUT_COUNT = 100


@dataclass(frozen=True)
class Numbered:
    """Problems that are generated from their numbers. The held-out ones take the first numbers, so none is in both."""

    generate_row: Callable[[int], Row]
    held_out: bool

    @property
    def indices(self) -> range:
        return range(_HELD_OUT_COUNT if self.held_out else _TRAINING_COUNT)

    def row(self, index: int) -> Row:
        number = index if self.held_out else _HELD_OUT_COUNT + index
        return self.generate_row(number)

    def where(self, index: int) -> str:
        split = "held-out" if self.held_out else "training"
        return f"{split} problem {index}"
