import tracemalloc

import pytest
import safetensors.torch
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.weights import delta
from asyncrl.weights.adapter import Adapter

OLD = Adapter(b"old weights")
NEW = Adapter(b"new weights")


@st.composite
def adapters_of_equal_size(draw):
    size = draw(st.integers(1, 50))
    contents = st.binary(min_size=size, max_size=size)
    return Adapter(draw(contents)), Adapter(draw(contents))


def bfloat16_adapter(weights):
    return Adapter(safetensors.torch.save({"w": weights.bfloat16()}))


@given(st.binary(min_size=1, max_size=50))
def test_snapshot_is_lossless(data):
    adapter = Adapter(data)
    payload = delta.encode(adapter)
    assert delta.decode(payload, adapter.checksum) == adapter


@given(adapters_of_equal_size())
def test_delta_is_lossless(adapters):
    old, new = adapters
    payload = delta.encode(new, old)
    assert delta.decode(payload, new.checksum, old) == new


def test_small_update_gives_a_small_delta():
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(100_000, generator=generator) / 20
    old = bfloat16_adapter(weights)
    new = bfloat16_adapter(weights + 1e-4)
    assert len(delta.encode(new, old)) < len(new.data) / 3


@pytest.mark.parametrize("base", [NEW, None, Adapter(b"x")], ids=["other weights", "no base", "other size"])
def test_wrong_base_is_detected(base):
    payload = delta.encode(NEW, OLD)
    with pytest.raises(delta.CorruptWeights):
        delta.decode(payload, NEW.checksum, base)


@pytest.mark.parametrize("payload", [delta.encode(NEW, OLD)[:-2], b"junk"], ids=["truncated", "junk"])
def test_damaged_payload_is_detected(payload):
    with pytest.raises(delta.CorruptWeights):
        delta.decode(payload, NEW.checksum, OLD)


def peak_bytes_to_refuse(payload, base):
    tracemalloc.start()
    try:
        with pytest.raises(delta.CorruptWeights):
            delta.decode(payload, NEW.checksum, base)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("base", [OLD, None], ids=["delta", "snapshot"])
def test_size_that_a_frame_only_states_is_not_allocated(base):
    frame = delta.encode(NEW, base)
    header = zstandard.FRAME_HEADER + b"\xc0\x50" + (1 << 30).to_bytes(8, "little")
    assert peak_bytes_to_refuse(header + frame[zstandard.frame_header_size(frame) :], base) < 32 << 20


@pytest.mark.parametrize("base", [OLD, None], ids=["delta", "snapshot"])
def test_small_payload_with_a_huge_content_is_not_decompressed(base):
    assert peak_bytes_to_refuse(zstandard.compress(bytes(16 << 20)), base) < 1 << 20


def test_snapshot_of_zeros_is_lossless():
    zeros = Adapter(bytes(4 << 20))
    payload = delta.encode(zeros)
    assert delta.decode(payload, zeros.checksum) == zeros
    assert zstandard.decompress(payload) == zeros.data  # The first release's workers read it in this way.


def test_snapshot_that_takes_several_reads_is_lossless(monkeypatch):
    monkeypatch.setattr(delta, "_READ_BYTES", 4)
    assert delta.decode(delta.encode(NEW), NEW.checksum) == NEW
