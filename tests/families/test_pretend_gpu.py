"""Every family on a pretend GPU: no tensor is on the wrong device, and the host does not wait within a pass."""

import numpy as np
import pytest
import torch

from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Optimizer
from asyncrl.engines.embedded import EmbeddedEngine, cached_attention
from asyncrl.engines.generation import Generation
from asyncrl.models import whole_trees
from asyncrl.training import logprobs
from asyncrl.training.trainer import Trainer
from asyncrl.types import Datum, ModelInput, SamplingParams
from benchmarks.harness.families import FAMILIES
from benchmarks.harness.groups import make_datum
from benchmarks.harness.pretend_gpu import pretend_gpu, usage
from benchmarks.harness.tiny import CPU, LORA, make_trainer
from tests.training.batch import DATA, LOSS, PROMPT, gradient, relative_error

# The host reads the step's sums and its logprobs, once all its microbatches are queued.
WAITS_OF_A_STEP = {"trainer.py:_forward_backward": 1, "scored.py:logprobs_by_datum": 1}


def trainer_on(device, files, adapter, pack_tokens=1000):
    trainer = Trainer(files, LORA, "float32", device, 0, pack_tokens)
    trainer.start_from(adapter)
    return trainer


def sample(files, adapter, device, steps=3):
    """Returns the completions of a few prompts. `usage` is left with what the last decode step did."""
    engine = EmbeddedEngine(files, "float32", device, LORA, 8)
    versions = {1: engine._lora.prepare(adapter)}
    prompts = [ModelInput.from_ints(prompt) for prompt in (PROMPT, PROMPT, PROMPT[:3])]
    generations = [
        Generation(prompt, SamplingParams(steps, seed=seed), 1, files, 100) for seed, prompt in enumerate(prompts)
    ]
    for _ in range(steps):
        usage.clear()
        engine._step({1: [each for each in generations if not each.stop_reason]}, versions)
    assert engine.failed_fast_paths == 0
    return [each.completion(engine._cache.routes(each)) for each in generations]


def test_device_refuses_to_mix_with_the_cpu_and_counts_each_kind_of_wait():
    with pretend_gpu() as device:
        values = torch.arange(4.0, device=device)
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(4)
        usage.clear()
        values + torch.ones(4).to(device, non_blocking=True)
        assert not usage.waits
        assert values.sum().item() == 6
        assert values[values > 1].tolist() == [2, 3]
        assert values[[1]].cpu() == 1
        torch.ones(4).to(device)
        assert usage.waits.total() == 6


@pytest.mark.parametrize("family", FAMILIES)
def test_family_trains_and_samples_as_on_the_cpu_and_waits_only_for_results(family, family_files, monkeypatch):
    files = family_files(family)
    monkeypatch.setattr(logprobs, "GPU_LOGITS", 8 * files.vocab_size)
    on_cpu = make_trainer(files)
    adapter = on_cpu.snapshot()
    completions = sample(files, adapter, CPU)
    sampled = make_datum(PROMPT, completions[0].tokens)
    data = [*DATA, Datum(sampled.model_input, sampled.loss_fn_inputs, routes=completions[0].routes)]
    expected = on_cpu.forward_backward(data, LOSS, 1)

    with pretend_gpu() as device:
        trainer = trainer_on(device, files, adapter, pack_tokens=24)
        usage.clear()
        actual = trainer.forward_backward(data, LOSS, 1)
        assert usage.waits == WAITS_OF_A_STEP
        assert actual.failed_fast_paths == 0
        assert np.concatenate(actual.logprobs_D) == pytest.approx(np.concatenate(expected.logprobs_D), abs=1e-4)
        assert relative_error(gradient(trainer.parameters), gradient(on_cpu.parameters)) < 1e-3
        assert trainer.optim_step(Optimizer(), 0.01) == pytest.approx(on_cpu.optim_step(Optimizer(), 0.01), rel=1e-3)

        for completion, expected_completion in zip(sample(files, adapter, device), completions, strict=True):
            assert completion.tokens == expected_completion.tokens
            assert completion.logprobs == pytest.approx(expected_completion.logprobs, abs=1e-4)
        assert usage.waits.keys() <= {"decoding.py:draw", "routing.py:own_routes"}
        assert usage.waits.total() <= 3


@pytest.mark.parametrize("loss_name", LOSSES)
def test_no_loss_waits_for_the_device(files, loss_name):
    adapter = make_trainer(files).snapshot()
    with pretend_gpu() as device:
        trainer = trainer_on(device, files, adapter)
        usage.clear()
        trainer.forward_backward(DATA, LOSSES[loss_name], 1)
        assert usage.waits == WAITS_OF_A_STEP


def test_tensor_on_the_wrong_device_is_reported_and_counted_by_the_trainer(files, monkeypatch, caplog):
    monkeypatch.setattr(whole_trees, "upload", lambda values, device: torch.tensor(values))
    on_cpu = make_trainer(files)
    with pretend_gpu() as device:
        result = trainer_on(device, files, on_cpu.snapshot()).forward_backward(DATA, LOSS, 1)
    assert result.failed_fast_paths == 1
    assert "`prefix_trees` failed its trial (Expected all tensors to be on the same device" in caplog.text
    assert result.loss == pytest.approx(on_cpu.forward_backward(DATA, LOSS, 1).loss, rel=1e-4)


def test_tensor_on_the_wrong_device_is_reported_and_counted_by_the_engine(files, monkeypatch, caplog):
    monkeypatch.setattr(cached_attention, "upload", lambda values, device: torch.tensor(np.array(values)))
    with pretend_gpu() as device:
        assert EmbeddedEngine(files, "float32", device, LORA, 8).failed_fast_paths == 1
    assert "`prefix_trees` failed its trial" in caplog.text
