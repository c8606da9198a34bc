"""A lossy delta, which moves each weight that a worker has toward the learner's by one of seven levels.

Each delta starts from the weights that the last one led to, so its rounding error becomes part of the next delta. This
is error feedback. The levels lie so far apart that most weights stay where they are, and zstd's entropy coder then
needs under 1.5 bits for a weight. The learner and the worker apply a delta with the same float32 operations, so they
get the same bits.

Shape suffixes: B is blocks, N is the numbers in a block, and P is pairs of numbers, which share one byte.
"""

import json
import math
from collections.abc import Iterator

import numpy as np
import zstandard
from numpy.typing import NDArray

from asyncrl.weights.adapter import Adapter

MARK = b"step"  # A quantised delta starts with these bytes, and no zstd frame does.
_LEVELS = 3  # There are this many levels on each side of zero.
_SPACING = 1.9  # The distance between levels, in root mean squares of a block's gaps.
_BLOCK = 256  # This many numbers share one scale.
BLOCK_BYTES = 4 + _BLOCK // 2  # In a delta, a block is its scale and half a byte for each number.
_SLAB = 1 << 18  # This many numbers are processed at a time, which bounds the temporary arrays.


def toward(target: Adapter, base: Adapter) -> tuple[bytes, Adapter]:
    """Returns a delta that moves `base` close to `target`, and the weights that it leads to."""
    target_weights = _flat_weights(target.data)
    base_weights = _flat_weights(base.data)
    parts: list[bytes] = []
    for chunk in _chunks(len(base_weights)):
        gaps_B_N = _in_blocks(_as_float32(target_weights[chunk]) - _as_float32(base_weights[chunk]))
        scales_B, levels_B_N = _quantise(gaps_B_N)
        codes_P_2 = (levels_B_N + _LEVELS).astype(np.uint8).reshape(-1, 2)
        packed_P = codes_P_2[:, 0] << 4 | codes_P_2[:, 1]
        parts += [scales_B.astype("<f4").tobytes(), packed_P.tobytes()]
    content = b"".join(parts)
    return MARK + _entropy_coded(parts), take(content, base)


def _quantise(gaps_B_N: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns each gap's level, and for each block the scale with which its levels come closest to its gaps."""
    largest_B_1 = np.abs(gaps_B_N).max(1, keepdims=True)
    relative_B_N = gaps_B_N / np.where(largest_B_1 > 0, largest_B_1, 1)  # The square of a tiny gap would be zero.
    spacings_B_1 = _SPACING * np.sqrt(np.square(relative_B_N).mean(1, keepdims=True))
    levels_B_N = np.rint(relative_B_N / np.where(spacings_B_1 > 0, spacings_B_1, 1)).clip(-_LEVELS, _LEVELS)
    scales_B = (gaps_B_N * levels_B_N).sum(1) / np.maximum(np.square(levels_B_N).sum(1), 1)
    return _as_float32(_as_bfloat16(scales_B)), levels_B_N  # A rounded scale has two zero bytes.


def _entropy_coded(parts: list[bytes]) -> bytes:
    """Returns one zstd frame, in which each part has its own Huffman table.

    Short matches are common by chance, and cost more than they save. So zstd looks for as few as it can.
    """
    parameters = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj(sum(map(len, parts)))
    blocks = [compressor.compress(part) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for part in parts]
    return b"".join(blocks) + compressor.flush()


def take(content: bytes, base: Adapter) -> Adapter:
    """Returns `base` after a decompressed delta. It raises `ValueError` if the delta is too short for the weights."""
    data = bytearray(base.data)
    all_weights = _flat_weights(data)
    offset = 0
    for chunk in _chunks(len(all_weights)):
        weights = all_weights[chunk]  # This is a view, so writing to it changes `data`.
        block_count = math.ceil(len(weights) / _BLOCK)
        scales_B = np.frombuffer(content, "<f4", block_count, offset)
        offset += scales_B.nbytes
        packed_P = np.frombuffer(content, np.uint8, block_count * _BLOCK // 2, offset)
        offset += packed_P.nbytes

        codes_P_2 = np.stack([packed_P >> 4, packed_P & 15], 1)
        levels_B_N = codes_P_2.reshape(block_count, -1).astype(np.float32) - _LEVELS
        changes = (levels_B_N * scales_B[:, None]).ravel()[: len(weights)]
        updated = _as_float32(weights) + changes
        weights[:] = updated if weights.dtype == np.float32 else _as_bfloat16(updated)
    return Adapter(bytes(data))


def _flat_weights(file: bytes | bytearray) -> np.ndarray:
    """Returns a flat view of all the tensors in a safetensors file. numpy lacks bfloat16, so that comes as uint16."""
    header_size = int.from_bytes(file[:8], "little")
    header = json.loads(file[8 : 8 + header_size])
    (dtype,) = {tensor["dtype"] for name, tensor in header.items() if name != "__metadata__"}
    return np.frombuffer(file, {"F32": "<f4", "BF16": "<u2"}[dtype], offset=8 + header_size)


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _SLAB) for start in range(0, count, _SLAB))


def _in_blocks(numbers: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.pad(numbers, (0, -len(numbers) % _BLOCK)).reshape(-1, _BLOCK)


def _as_float32(numbers: np.ndarray) -> NDArray[np.float32]:
    return numbers if numbers.dtype == np.float32 else (numbers.astype(np.uint32) << 16).view(np.float32)


def _as_bfloat16(numbers: NDArray[np.float32]) -> np.ndarray:
    """Returns the bits of the nearest bfloat16 numbers. A tie goes to the even one."""
    bits = numbers.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
