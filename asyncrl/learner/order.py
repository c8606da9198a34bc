"""Which problem comes next. No I/O."""

import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

LONGEST_REST = 31  # epochs


class Stream(Protocol):
    """One environment's problems."""

    @property
    def is_ready(self) -> bool: ...

    def take(self) -> tuple[int, int]:
        """An epoch and an index."""


class Mix:
    """The environments in proportion to their weights. One that has nothing to give saves up no turns."""

    def __init__(self, streams: Mapping[str, Stream], weights: Mapping[str, float]) -> None:
        self._streams, self._weights = streams, weights
        self._due = {env: 0.5 / weights[env] for env in streams}

    @property
    def is_ready(self) -> bool:
        return any(stream.is_ready for stream in self._streams.values())

    def take(self) -> tuple[str, int, int]:
        env = min((env for env, stream in self._streams.items() if stream.is_ready), key=self._due.__getitem__)
        self._due = {other: max(due, self._due[env]) for other, due in self._due.items()}
        self._due[env] += 1 / self._weights[env]
        return env, *self._streams[env].take()


class EpochSampler:
    """A fixed set of problems, epoch after epoch. One that was solved n times in a row sits out 2^n - 1 epochs."""

    def __init__(
        self, size: int, seed: Sequence[int] | None, epochs: int | None, epoch: int = 0, drawn: Collection[int] = ()
    ) -> None:
        """`drawn` is what an earlier process drew in `epoch`: not a cursor, so that rows may be added between runs."""
        self._size, self._seed, self._epochs, self._epoch = size, seed, epochs, epoch - 1
        self._drawn, self._left = list(drawn), np.zeros(0, np.int64)
        self._rest, self._back_in = np.zeros(size, np.int8), np.zeros(size, np.int64)

    @property
    def is_ready(self) -> bool:
        while not len(self._left) and (self._epochs is None or self._epoch + 1 < self._epochs):
            self._epoch += 1
            order = _shuffled(np.arange(self._size), self._seed, self._epoch)
            self._left = order[~np.isin(order, self._drawn) & (self._back_in[order] <= self._epoch)]
            self._drawn = []
        return bool(len(self._left))

    def take(self) -> tuple[int, int]:
        index, self._left = int(self._left[0]), self._left[1:]
        return self._epoch, index

    def note(self, epoch: int, index: int, solved: bool) -> None:
        if index < self._size:
            rest = self._rest[index] = min(2 * int(self._rest[index]) + 1, LONGEST_REST) if solved else 0
            self._back_in[index] = epoch + 1 + rest


class StreamSampler:
    """Problems as they come. Those that come together are shuffled, and a first turn goes before any second."""

    def __init__(self, seed: Sequence[int] | None, epochs: int) -> None:
        self._seed = seed
        self._waiting = [OrderedDict[int, None]() for _ in range(epochs)]

    @property
    def is_ready(self) -> bool:
        return any(self._waiting)

    def take(self) -> tuple[int, int]:
        epoch = next(epoch for epoch, waiting in enumerate(self._waiting) if waiting)
        return epoch, self._waiting[epoch].popitem(last=False)[0]

    def add(self, epoch: int, indices: Sequence[int]) -> None:
        self._waiting[epoch].update(dict.fromkeys(_shuffled(np.array(indices, np.int64), self._seed, epoch).tolist()))

    def withdraw(self, indices: Iterable[int]) -> None:
        for index in indices:
            for waiting in self._waiting:
                waiting.pop(index, None)


def order_seed(seed: int, env: str) -> tuple[int, int]:
    return seed, zlib.crc32(env.encode())


def _shuffled(indices: np.ndarray, seed: Sequence[int] | None, epoch: int) -> np.ndarray:
    if seed is not None:
        np.random.default_rng([seed[0], epoch, *seed[1:]]).shuffle(indices)
    return indices
