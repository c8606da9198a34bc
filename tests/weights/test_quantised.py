import pytest
import safetensors.torch
import torch

from asyncrl.learner.publisher import Publisher
from asyncrl.protocol.messages import Fetch
from asyncrl.weights import delta, quantised
from asyncrl.weights.adapter import Adapter

LAST_FAILS_LATE = """
import asyncio, pathlib
async def reward(completion, problem):
    if problem["n"] == 4:
        while '"step": 2' not in pathlib.Path({metrics!r}).read_text():
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.3)
        raise ValueError
    return len(completion.encode()) + hash(completion) % 97
"""


def walk(dtype, steps):
    """Weights that each step moves by about a hundredth of their size."""
    generator, tensors = torch.Generator().manual_seed(0), {"a": torch.zeros(301, 70), "b": torch.zeros(33)}
    for step in range(steps):
        tensors = {k: v + torch.randn(v.shape, generator=generator) * (0.01 if step else 1) for k, v in tensors.items()}
        yield Adapter(safetensors.torch.save({k: v.to(dtype) for k, v in tensors.items()}, {"format": "pt"}))


def distance(first, second):
    first, second = (safetensors.torch.load(each.data) for each in (first, second))
    return max((first[name].float() - second[name].float()).abs().max().item() for name in first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_sides_keep_the_same_bits_and_the_error_does_not_grow(dtype, monkeypatch):
    monkeypatch.setattr(quantised, "_SLAB", 2048)
    held, *targets = walk(dtype, 200)
    for target in targets:
        payload, ours = quantised.toward(target, held)
        held = delta.decode(payload, ours.checksum, held)
        assert 0 < distance(held, target) < (0.012 if dtype == torch.float32 else 0.032)
        assert len(payload) < (301 * 70 + 33) * 2 / 4
    for _ in range(12):
        held = quantised.toward(target, held)[1]
    assert distance(held, target) < 1e-6


def test_rounding_is_torchs():
    numbers = torch.cat([torch.randn(10_000), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0])])
    assert quantised._as_bfloat16(numbers.numpy()).tobytes() == numbers.bfloat16().view(torch.int16).numpy().tobytes()


def test_step_from_another_base_or_cut_short_is_refused():
    first, second, third = walk(torch.float32, 3)
    payload, result = quantised.toward(second, first)
    for sent, base in ((payload, third), (payload[:-9], first), (payload, None)):
        with pytest.raises(delta.CorruptWeights):
            delta.decode(sent, result.checksum, base)


async def test_a_version_is_the_same_weights_for_every_worker_and_exact_under_evaluation():
    told, pinned, exact = {}, set(), dict(enumerate(walk(torch.float32, 4), 1))
    publisher, held = Publisher(told.__setitem__), {}

    async def fetch(version, base):
        chunk = await publisher.answer(Fetch(version=version, base=base, offset=0))
        return delta.decode(chunk.data, chunk.checksum, held.get(chunk.base))

    for version, adapter in exact.items():
        publisher.add(version, adapter, pinned)
        pinned |= {version} & {4}
        held[version] = await fetch(version, version - 1 or None)
    assert [held[version] == exact[version] for version in exact] == [True, False, False, True]
    assert told == {2: held[2], 3: held[3]}
    assert [await fetch(3, None), await fetch(3, 1)] == [held[3]] * 2


async def test_run_with_quantised_deltas_passes_its_probes(project):
    lines = await project.train("learner.deltas=quantised", "learner.probe_every=1", "steps=8", "max_lag=0", workers=2)
    gaps = [line["logprob_gap"] for line in lines if line["logprob_gap"] is not None]
    assert (len(gaps) > 3, max(gaps) < 1e-4) == (True, True)
    assert max(line["sampler_kl"] for line in lines) > 1e-6


async def test_run_that_turns_out_late_to_have_ended_evaluates_its_exact_weights(project):
    project.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(5)])
    project.write_code(LAST_FAILS_LATE.format(metrics=str(project.run / "metrics.jsonl")))
    last = (await project.train("learner.deltas=quantised", "steps=", "epochs=1", project.with_eval))[-1]
    assert (last["step"], last["eval_version"]) == (2, last["version"] + 1)
