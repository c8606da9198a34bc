import pytest
import safetensors.torch
import torch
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
