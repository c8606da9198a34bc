"""Which problem comes next. No I/O."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np


@dataclass(frozen=True)
class Stream:
    """An environment's problems, and how far an earlier process got with them."""

    env: str
    size: int
    weight: float = 1.0
    shuffle: bool = True
    epoch: int = 0
    drawn: Collection[int] = ()


def mix(streams: Sequence[Stream], seed: int, epochs: int | None) -> Iterator[tuple[str, int, int]]:
    """(environment, epoch, index), each once, with the environments in proportion to their weights."""
    live = {stream.env: (stream, _walk(stream, seed, epochs)) for stream in streams}
    taken = dict.fromkeys(live, 0)
    while live:
        env = min(live, key=lambda name: (taken[name] + 0.5) / live[name][0].weight)
        if place := next(live[env][1], None):
            taken[env] += 1
            yield env, *place
        else:
            del live[env]


def _walk(stream: Stream, seed: int, epochs: int | None) -> Iterator[tuple[int, int]]:
    for epoch in count(stream.epoch) if epochs is None else range(stream.epoch, epochs):
        indices = np.arange(stream.size)
        if stream.shuffle:
            np.random.default_rng([seed, epoch, zlib.crc32(stream.env.encode())]).shuffle(indices)
        if epoch == stream.epoch:  # by what was drawn, not by a cursor, so that rows may be added between runs
            indices = indices[~np.isin(indices, list(stream.drawn))]
        yield from ((epoch, int(index)) for index in indices)
