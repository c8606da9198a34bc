"""The problems of a kind that needs no data file."""

from collections.abc import Callable
from dataclasses import dataclass

from asyncrl.types import Row

_TRAINING, _HELD_OUT = 10_000, 100


@dataclass(frozen=True)
class Numbered:
    """The held-out problems have the first numbers, and no number is in both."""

    make: Callable[[int], Row]
    held_out: bool

    @property
    def indices(self) -> range:
        return range(_HELD_OUT if self.held_out else _TRAINING)

    def row(self, index: int) -> Row:
        return self.make(index if self.held_out else _HELD_OUT + index)

    def where(self, index: int) -> str:
        return f"{'held-out' if self.held_out else 'training'} problem {index}"
