"""Compresses an adapter without loss, either alone (a snapshot) or against an earlier version (a delta).

An update leaves most signs and exponents unchanged, so the XOR of two versions is nearly zero in each number's high
bytes. Sorting the bytes into planes by their position in a number puts those zeros side by side for zstd.
"""

import math

import numpy as np
import zstandard

from asyncrl.weights import quantised
from asyncrl.weights.adapter import Adapter

MAX_ADAPTER_BYTES = 8 << 30
_MAX_EXPANSION = 1024  # A snapshot holds at most this many times its own size. zstd alone would allow 32,768.
_READ_BYTES = 16 << 20
_PLANES = 4  # Four bytes hold one float32 or two bfloat16s.


class CorruptWeights(Exception):
    """A payload, applied to this base, does not give weights with the promised checksum."""


def encode(adapter: Adapter, base: Adapter | None = None) -> bytes:
    """Returns a delta from `base` to `adapter`, or a snapshot of `adapter` if there is no base."""
    octets = np.frombuffer(adapter.data, np.uint8)
    if base is not None:
        octets = octets ^ np.frombuffer(base.data, np.uint8)
    planes = b"".join(octets[plane::_PLANES].tobytes() for plane in range(_PLANES))
    frame = zstandard.compress(planes, level=1)
    if base is not None:
        return frame
    # Only an adapter that is nearly all zeros needs this padding. A reader ignores what follows the frame.
    return frame.ljust(math.ceil(len(planes) / _MAX_EXPANSION), b"\0")


def decode(payload: bytes, checksum: str, base: Adapter | None = None) -> Adapter:
    """Returns the adapter that a snapshot, a lossless delta or a quantised delta leads to, and checks its checksum."""
    is_quantised = payload.startswith(quantised.MARK)
    frame = payload.removeprefix(quantised.MARK)
    try:
        content = _decompress(frame, base)
        adapter = quantised.take(content, base) if base and is_quantised else _from_planes(content, base)
    except (zstandard.ZstdError, ValueError) as error:
        raise CorruptWeights(str(error)) from None
    if adapter.checksum != checksum:
        raise CorruptWeights("the checksum differs")
    return adapter


def _decompress(frame: bytes, base: Adapter | None) -> bytes:
    """Returns a frame's content. A frame states its own size, so that alone must not decide what is allocated."""
    size = zstandard.frame_content_size(frame)
    if base is None:
        limit = min(MAX_ADAPTER_BYTES, _MAX_EXPANSION * len(frame))
    else:
        # A quantised delta pads its last block, which can make it larger than a tiny base.
        limit = len(base.data) + quantised.BLOCK_BYTES
    if not 0 <= size <= limit:
        raise CorruptWeights("the payload's size is unstated or past the limit")
    if base is not None:
        return zstandard.decompress(frame)
    pieces = []
    with zstandard.ZstdDecompressor().stream_reader(frame) as reader:
        while size > 0:
            piece = reader.read(min(size, _READ_BYTES))
            if not piece:
                raise CorruptWeights("the payload is shorter than it states")
            pieces.append(piece)
            size -= len(piece)
    return b"".join(pieces)


def _from_planes(content: bytes, base: Adapter | None) -> Adapter:
    planes = np.frombuffer(content, np.uint8)
    octets = np.empty_like(planes)
    for index, plane in enumerate(np.array_split(planes, _PLANES)):
        octets[index::_PLANES] = plane
    if base is not None:
        if len(base.data) != len(octets):
            raise CorruptWeights("the delta and its base differ in size")
        octets ^= np.frombuffer(base.data, np.uint8)
    return Adapter(octets.tobytes())
