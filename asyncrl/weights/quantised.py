"""A lossy update: a step of seven levels from the weights that a worker has toward the learner's.

Each step starts from where the last one ended, so what it misses is part of the next: error feedback. Both sides take
it with the same float32 operations, so they end with the same bits.
"""

import json
from collections.abc import Iterator

import numpy as np
import zstandard
from numpy.typing import NDArray

from asyncrl.weights.adapter import Adapter

MARK = b"step"  # with which no zstd frame begins
_LEVELS, _BLOCK, _SLAB = 3, 256, 1 << 18  # levels on each side of zero; numbers with one scale; numbers at a time


def toward(target: Adapter, base: Adapter) -> tuple[bytes, Adapter]:
    """The payload, and the weights that it leads to."""
    goal, start, parts = _numbers(target.data), _numbers(base.data), list[bytes]()
    for slab in _slabs(len(start)):
        gaps_B_N = _blocks(_widened(goal[slab]) - _widened(start[slab]))
        scales_B = np.abs(gaps_B_N).max(1) / np.float32(_LEVELS)
        levels_B_N = np.rint(gaps_B_N / np.where(scales_B > 0, scales_B, 1)[:, None]).clip(-_LEVELS, _LEVELS)
        codes_N_2 = (levels_B_N + _LEVELS).astype(np.uint8).reshape(-1, 2)
        parts += [scales_B.astype("<f4").tobytes(), (codes_N_2[:, 0] << 4 | codes_N_2[:, 1]).tobytes()]
    steps = b"".join(parts)
    return MARK + zstandard.compress(steps, level=1), take(steps, base)


def take(steps: bytes, base: Adapter) -> Adapter:
    """Raises `ValueError` if they are not for weights of this size."""
    data, offset = bytearray(base.data), 0
    numbers = _numbers(data)
    for slab in _slabs(len(numbers)):
        blocks = -(-len(own := numbers[slab]) // _BLOCK)
        scales_B = np.frombuffer(steps, "<f4", blocks, offset)
        pairs_N = np.frombuffer(steps, np.uint8, blocks * _BLOCK // 2, offset + scales_B.nbytes)
        offset += scales_B.nbytes + pairs_N.nbytes
        levels_B_N = np.stack([pairs_N >> 4, pairs_N & 15], 1).reshape(blocks, -1).astype(np.float32) - _LEVELS
        moved = _widened(own) + (levels_B_N * scales_B[:, None]).ravel()[: len(own)]
        own[:] = moved if own.dtype == np.float32 else _as_bfloat16(moved)
    return Adapter(bytes(data))


def _numbers(file: bytes | bytearray) -> np.ndarray:
    """All tensors end to end. numpy has no bfloat16, so those come as their bits."""
    size = int.from_bytes(file[:8], "little")
    (dtype,) = {each["dtype"] for name, each in json.loads(file[8 : 8 + size]).items() if name != "__metadata__"}
    return np.frombuffer(file, {"F32": "<f4", "BF16": "<u2"}[dtype], offset=8 + size)


def _slabs(count: int) -> Iterator[slice]:
    return (slice(start, start + _SLAB) for start in range(0, count, _SLAB))


def _blocks(numbers: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.pad(numbers, (0, -len(numbers) % _BLOCK)).reshape(-1, _BLOCK)


def _widened(numbers: np.ndarray) -> NDArray[np.float32]:
    return numbers if numbers.dtype == np.float32 else (numbers.astype(np.uint32) << 16).view(np.float32)


def _as_bfloat16(numbers: NDArray[np.float32]) -> np.ndarray:
    """To the nearest, and a tie to the even one."""
    bits = numbers.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
