import pytest
import safetensors.torch
import torch

from asyncrl.weights import delta, quantised
from asyncrl.weights.adapter import Adapter


def random_walk(dtype, steps):
    """Yields weights that each step moves by about a hundredth of their size."""
    generator = torch.Generator().manual_seed(0)
    tensors = {"a": torch.zeros(301, 70), "b": torch.zeros(33)}
    for step in range(steps):
        scale = 0.01 if step else 1
        for tensor in tensors.values():
            tensor += scale * torch.randn(tensor.shape, generator=generator)
        cast = {name: tensor.to(dtype) for name, tensor in tensors.items()}
        yield Adapter(safetensors.torch.save(cast, {"format": "pt"}))


def distance(first, second):
    ours = safetensors.torch.load(first.data)
    theirs = safetensors.torch.load(second.data)
    return max((ours[name].float() - theirs[name].float()).abs().max().item() for name in ours)


@pytest.mark.parametrize(("dtype", "largest_error"), [(torch.float32, 0.03), (torch.bfloat16, 0.032)])
def test_both_sides_keep_the_same_bits_and_the_error_does_not_grow(dtype, largest_error, monkeypatch):
    monkeypatch.setattr(quantised, "_SLAB", 2048)
    held, *targets = random_walk(dtype, 200)
    for target in targets:
        payload, ours = quantised.toward(target, held)
        held = delta.decode(payload, ours.checksum, held)
        assert 0 < distance(held, target) < largest_error
    for _ in range(20):
        _, held = quantised.toward(target, held)
    assert distance(held, target) < 1e-6


def test_delta_is_under_a_tenth_of_the_bfloat16_weights():
    held, *targets = random_walk(torch.bfloat16, 10)
    for target in targets:
        payload, held = quantised.toward(target, held)
        assert 10 * len(payload) < len(target.data)


@pytest.mark.parametrize("size", [1e-3, 1e-30])
def test_update_of_equal_sizes_arrives_whole(size):
    """Adam's first update is of this kind."""
    signs = torch.randn(1024, generator=torch.Generator().manual_seed(0)).sign()
    base, target = (Adapter(safetensors.torch.save({"a": signs * scale})) for scale in (0, size))
    _, held = quantised.toward(target, base)
    assert distance(held, target) < size / 100


def test_rounding_is_torchs():
    numbers = torch.cat([torch.randn(10_000), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0])])
    expected = numbers.bfloat16().view(torch.int16).numpy()
    assert quantised._as_bfloat16(numbers.numpy()).tobytes() == expected.tobytes()


def test_step_from_another_base_or_cut_short_is_refused():
    first, second, third = random_walk(torch.float32, 3)
    payload, result = quantised.toward(second, first)
    for sent, base in ((payload, third), (payload[:-9], first), (payload, None)):
        with pytest.raises(delta.CorruptWeights):
            delta.decode(sent, result.checksum, base)
