import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.weights import delta
from asyncrl.weights.adapter import Adapter


@given(st.integers(1, 50).flatmap(lambda size: st.tuples(*[st.binary(min_size=size, max_size=size)] * 2)))
def test_snapshot_and_delta_are_lossless(pair):
    old, new = map(Adapter, pair)
    assert delta.decode(delta.encode(new), new.checksum) == new
    assert delta.decode(delta.encode(new, old), new.checksum, old) == new


def test_small_update_gives_a_small_delta():
    weights = torch.randn(100_000, generator=torch.Generator().manual_seed(0)) / 20
    old, new = (Adapter(safetensors.torch.save({"w": w.bfloat16()})) for w in (weights, weights + 1e-4))
    assert len(delta.encode(new, old)) < len(new.data) / 3


def test_wrong_base_or_damage_is_detected():
    old, new = Adapter(b"old weights"), Adapter(b"new weights")
    payload = delta.encode(new, old)
    for bad, base in ((payload, new), (payload, None), (payload, Adapter(b"x")), (payload[:-2], old), (b"junk", old)):
        with pytest.raises(delta.CorruptWeights):
            delta.decode(bad, new.checksum, base)
