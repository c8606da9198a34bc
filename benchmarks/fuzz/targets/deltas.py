"""Snapshots, lossless deltas and quantised deltas. An input's first byte chooses the base."""

from contextlib import suppress

import numpy as np
import safetensors.numpy
import zstandard

from asyncrl.weights import delta, quantised
from asyncrl.weights.adapter import Adapter
from benchmarks.fuzz.mutator import Mutator


def _adapter(dtype: str, scale: float) -> Adapter:
    weights = scale * np.linspace(-1, 1, 300, dtype=np.float32)
    if dtype == "F32":
        return Adapter(safetensors.numpy.save({"w": weights}))
    halves = (weights.view(np.uint32) >> 16).astype(np.uint16)
    file = safetensors.numpy.save({"ww": halves})  # numpy lacks bfloat16, so the header is rewritten at equal length.
    return Adapter(file.replace(b'"ww":{"dtype":"U16"', b'"w":{"dtype":"BF16"'))


_BASES = [None, _adapter("F32", 1), _adapter("BF16", 1)]
_TARGETS = [_adapter("F32", 2), _adapter("F32", 1.1), _adapter("BF16", 1.1)]
SEEDS = [bytes([index]) + delta.encode(_TARGETS[index], _BASES[index]) for index in range(3)]
SEEDS += [bytes([index]) + quantised.toward(_TARGETS[index], _BASES[index])[0] for index in (1, 2)]


def mutate(data: bytes, mutator: Mutator) -> bytes:
    mark = quantised.MARK if data[1:].startswith(quantised.MARK) else b""
    frame = data[1 + len(mark) :]
    if mutator.chance(0.1):
        return bytes([mutator.random.randrange(3)]) + mutator.random.choice([b"", quantised.MARK]) + frame
    with suppress(zstandard.ZstdError):
        if mutator.chance(0.15):
            return data[:1] + mark + _with_stated_size(frame, 1 << mutator.random.randrange(36))
        if mutator.chance(0.7) and 0 <= zstandard.frame_content_size(frame) < 1 << 20:
            return data[:1] + mark + zstandard.compress(mutator.change_bytes(zstandard.decompress(frame)))
    return data[:1] + mark + mutator.change_bytes(frame)


def _with_stated_size(frame: bytes, size: int) -> bytes:
    blocks = frame[zstandard.frame_header_size(frame) :]
    return zstandard.FRAME_HEADER + b"\xc0\x50" + size.to_bytes(8, "little") + blocks


def check(data: bytes) -> None:
    index = data[0] % len(_BASES)
    with suppress(delta.CorruptWeights), np.errstate(all="ignore"):
        assert delta.decode(data[1:], _TARGETS[index].checksum, _BASES[index]) == _TARGETS[index]
