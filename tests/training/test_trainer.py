"""The trainer on one device, against transformers and peft."""

import itertools

import numpy as np
import pytest
import torch

from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Optimizer
from asyncrl.models import whole_trees
from asyncrl.models.files import ModelFiles
from asyncrl.models.memory import sizes
from asyncrl.runtime.errors import UserError
from asyncrl.training import logprobs, state
from asyncrl.training import trainer as trainer_module
from asyncrl.training.loss import LossFunction, LossTerms
from benchmarks.harness.groups import make_datum
from benchmarks.harness.tiny import ARCHITECTURES, LORA, make_trainer, reference_logprobs, reference_model, save_model
from tests.training.batch import (
    CASES,
    DATA,
    LOSS,
    PROMPT,
    gradient,
    reference_gradient,
    reference_loss,
    relative_error,
)

TREE_ARCHITECTURES = ("llama", "qwen3", "gpt2", "sliding", "softcapped", "recurrent")


def bytes_saved_for_backward(trainer, data):
    """Returns the size of the tensors that autograd keeps during one `forward_backward`."""
    sizes_by_address = {}

    def record(tensor):
        storage = tensor.untyped_storage()
        sizes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        trainer.forward_backward(data, LOSS, 1)
    return sum(sizes_by_address.values())


@pytest.mark.parametrize("min_chain", [2, 3, 256])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_pass_equals_plain_peft_on_one_sequence_at_a_time(
    architecture, min_chain, model_files, device, monkeypatch
):
    monkeypatch.setattr(whole_trees, "MIN_CHAIN", min_chain)
    monkeypatch.setattr(whole_trees, "CPU_BLOCK", 5)
    monkeypatch.setattr(whole_trees, "GPU_BLOCK", 5)
    files = model_files(architecture)
    trainer = make_trainer(files, device=device)
    result = trainer.forward_backward(DATA, LOSS, 10)

    model = reference_model(files, trainer.snapshot())
    for case, actual in zip(CASES, result.logprobs_D, strict=True):
        expected = reference_logprobs(model, case.prompt, case.reply, case.temperature)
        assert actual[len(case.prompt) - 1 :] == pytest.approx(expected.tolist(), abs=1e-4)
    assert result.loss == pytest.approx(reference_loss(model).item() / 10, rel=1e-4)
    expected_gradient = reference_gradient(files, trainer.snapshot()) / 10
    assert relative_error(gradient(trainer.parameters), expected_gradient) < 1e-4

    unpacked_tokens = sum(datum.model_input.length for datum in DATA)
    shares_prefixes = result.computed_tokens < unpacked_tokens / 2
    assert shares_prefixes == (architecture in TREE_ARCHITECTURES)


@pytest.mark.parametrize("loss_name", LOSSES)
def test_gradient_does_not_depend_on_how_the_batch_is_cut(files, loss_name, monkeypatch):
    def gradient_with(pack_tokens, calls=1):
        trainer = make_trainer(files, pack_tokens=pack_tokens)
        for call in range(calls):
            trainer.forward_backward(DATA[call::calls], LOSSES[loss_name], 10)
        return gradient(trainer.parameters)

    whole = gradient_with(1000)
    monkeypatch.setattr(logprobs, "CPU_LOGITS", 3 * files.vocab_size)
    assert relative_error(gradient_with(1000), whole) < 1e-4
    assert relative_error(gradient_with(18), whole) < 1e-4
    assert relative_error(gradient_with(1), whole) < 1e-4  # Every microbatch uses activation checkpointing.
    assert relative_error(gradient_with(1000, calls=7), whole) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
def test_sequence_alone_gives_what_it_gives_in_a_tree(architecture, model_files):
    trainer = make_trainer(model_files(architecture))
    for datum, in_tree in zip(DATA, trainer.forward(DATA), strict=True):
        (alone,) = trainer.forward([datum])
        assert alone == pytest.approx(in_tree, abs=1e-4)


def test_window_that_the_config_names_and_the_model_ignores_is_not_applied(tmp_path):
    files = ModelFiles(str(save_model(tmp_path, sliding_window=20)))
    trainer = make_trainer(files)
    prompt = list(range(10, 50))
    actual, _ = trainer.forward([make_datum(prompt, [7, 8]), make_datum(prompt, [9, 8])])
    expected = reference_logprobs(reference_model(files, trainer.snapshot()), prompt, [7, 8])
    assert actual[-2:] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "recurrent"])
def test_gradient_repeats_bit_for_bit_when_torch_has_several_threads(model_files, architecture, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    trainer = make_trainer(model_files(architecture), pack_tokens=4096)
    # torch divides only a large operation among its threads. Here many tokens share their node's gradient.
    data = [make_datum(PROMPT, [30, 31, 2 + index % 250, 2 + index // 250], index % 7 - 3.3) for index in range(1000)]
    gradients = set()
    for _ in range(3):
        trainer.forward_backward(data, LOSS, 10)
        gradients.add(gradient(trainer.parameters).numpy().tobytes())
        trainer.drop_gradients()
    assert len(gradients) == 1


def test_gradient_is_the_same_bit_for_bit_in_one_thread_and_in_two(files, monkeypatch):
    def gradient_with(threads):
        monkeypatch.setattr(trainer_module, "microbatch_threads", lambda device: threads)
        trainer = make_trainer(files, pack_tokens=12)
        trainer.forward_backward(DATA * 2, LOSS, 10)
        return gradient(trainer.parameters)

    assert torch.equal(gradient_with(1), gradient_with(2))


def test_gradient_follows_a_family_that_scales_its_logits(tmp_path):
    files = ModelFiles(str(save_model(tmp_path, model_type="granite", logits_scaling=3.0)))
    trainer = make_trainer(files)
    trainer.forward_backward(DATA, LOSS, 1)
    expected = reference_gradient(files, trainer.snapshot())
    assert relative_error(gradient(trainer.parameters), expected) < 1e-4


def test_entropy_is_that_of_the_tempered_distribution(files):
    trainer = make_trainer(files)
    case = CASES[2]
    model = reference_model(files, trainer.snapshot())
    logits = model(torch.tensor([case.prompt + case.reply])).logits[0, len(case.prompt) - 1 : -1]
    expected = torch.distributions.Categorical(logits=logits / case.temperature).entropy().sum().item()
    assert trainer.forward_backward([DATA[2]], LOSS, 1).entropy == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_dropout_is_off(architecture, model_files):
    trainer = make_trainer(model_files(architecture))
    first = trainer.forward_backward(DATA, LOSS, 1).logprobs_D
    second = trainer.forward_backward(DATA, LOSS, 1).logprobs_D
    assert np.array_equal(np.concatenate(first), np.concatenate(second))


def test_bfloat16_computes_near_float32_and_keeps_float32_gradients(files, device):
    exact = make_trainer(files, device=device)
    rounded = make_trainer(files, device=device, dtype="bfloat16")
    exact_logprobs = np.concatenate(exact.forward(DATA))
    rounded_logprobs = np.concatenate(rounded.forward_backward(DATA, LOSS, 1).logprobs_D)
    assert 0 < np.abs(exact_logprobs - rounded_logprobs).mean() < 0.05
    assert relative_error(gradient(rounded.parameters), reference_gradient(files, exact.snapshot())) < 0.1
    assert {parameter.grad.dtype for parameter in rounded.parameters.values()} == {torch.float32}


def test_update_is_clipped_adam(files):
    trainer = make_trainer(files)
    trainer.forward_backward(DATA, LOSS, 1)
    norm = gradient(trainer.parameters).norm().item()
    expected = {}
    for name, parameter in trainer.parameters.items():
        clipped = parameter.grad * 0.01 / norm
        expected[name] = parameter.detach() - 0.1 * clipped / (clipped.abs() + 1e-4)  # This is Adam's first step.

    assert trainer.optim_step(Optimizer(max_grad_norm=0.01, eps=1e-4), 0.1) == pytest.approx(norm, rel=1e-4)
    for name, parameter in trainer.parameters.items():
        torch.testing.assert_close(parameter.detach(), expected[name], atol=1e-5, rtol=1e-3)


def test_gradient_that_is_not_finite_changes_nothing(files):
    trainer = make_trainer(files)
    before = trainer.save()
    trainer.forward_backward([make_datum(PROMPT, [30], advantage=np.nan)], LOSS, 1)
    assert np.isnan(trainer.optim_step(Optimizer(), 0.1))
    assert trainer.save() == before


def test_loss_that_is_not_finite_skips_one_update_even_with_a_finite_gradient(files):
    trainer = make_trainer(files)
    before = trainer.save()
    infinite_loss = LossFunction("infinite", lambda tokens: LossTerms(LOSS.terms(tokens).loss + torch.inf))
    trainer.forward_backward(DATA, infinite_loss, 1)
    assert np.isnan(trainer.optim_step(Optimizer(), 0.1))
    assert trainer.save() == before
    trainer.forward_backward(DATA, LOSS, 1)
    assert np.isfinite(trainer.optim_step(Optimizer(), 0.1))


def test_saved_trainer_goes_on_bit_for_bit(files):
    def step(trainer):
        trainer.forward_backward(DATA, LOSS, 10)
        trainer.optim_step(Optimizer(), 0.01)

    original = make_trainer(files, seed=1)
    step(original)
    restored = make_trainer(files, seed=2)
    restored.load(original.save())
    step(original)
    step(restored)
    assert original.save() == restored.save()


def test_state_from_a_later_release_is_refused(files, monkeypatch):
    trainer = make_trainer(files)
    with monkeypatch.context() as later_release:
        later_release.setattr(state, "STATE_FORMAT", 2)
        saved = trainer.save()
    with pytest.raises(UserError, match="format 2"):
        trainer.load(saved)


def test_forward_under_a_snapshot_leaves_the_weights_alone(files):
    trainer = make_trainer(files, seed=1)
    other = make_trainer(files, seed=2)
    before = trainer.snapshot()
    assert before != other.snapshot()
    under_snapshot = trainer.forward(DATA, other.snapshot())
    assert np.array_equal(np.concatenate(under_snapshot), np.concatenate(other.forward(DATA)))
    assert trainer.snapshot() == before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_estimate_is_near_what_is_kept_and_an_oversized_sequence_keeps_far_less(tmp_path, dtype):
    files = ModelFiles(str(save_model(tmp_path, hidden_size=256, intermediate_size=768, num_hidden_layers=6)))

    def bytes_per_token(pack_tokens):
        trainer = make_trainer(files, dtype=dtype, pack_tokens=pack_tokens)
        long = bytes_saved_for_backward(trainer, [make_datum([5] * 200, [6])])
        short = bytes_saved_for_backward(trainer, [make_datum([5] * 100, [6])])
        return (long - short) / 100

    within_budget = bytes_per_token(1000)
    oversized = bytes_per_token(50)
    estimate = sizes(files, LORA, dtype)
    assert 0.8 < estimate.activations / within_budget < 1.5
    assert oversized < min(within_budget / 10, estimate.recomputed)


def test_memory_of_a_tree_grows_linearly_with_the_length_of_its_replies(long_context_model):
    trainer = make_trainer(ModelFiles(str(long_context_model)), pack_tokens=10**5)

    def bytes_for(reply_length):
        data = [make_datum([5] * 30, [token] * reply_length) for token in (6, 7)]
        return bytes_saved_for_backward(trainer, data)

    assert bytes_for(3000) < 10 * bytes_for(300)


def test_out_of_memory_is_retried_with_a_smaller_budget_and_gives_the_same_gradient(files, monkeypatch):
    expected = make_trainer(files)
    expected.forward_backward(DATA[:1], LOSS, 10)
    expected.forward_backward(DATA, LOSS, 10)
    calls = itertools.count()

    def score_with_little_memory(model, microbatch, data):
        if next(calls) == 7:  # By then, other microbatches of the same attempt have produced gradients.
            torch.empty(2**55)
        if microbatch.size > 16:
            raise torch.OutOfMemoryError
        return logprobs.token_logprobs(model, microbatch, data)

    trainer = make_trainer(files, pack_tokens=1024)
    trainer.forward_backward(DATA[:1], LOSS, 10)
    trainer._score = score_with_little_memory
    monkeypatch.setattr(trainer_module, "_MIN_TOKEN_BUDGET", 4)
    trainer.forward_backward(DATA, LOSS, 10)
    assert trainer._token_budget == 8
    assert relative_error(gradient(trainer.parameters), gradient(expected.parameters)) < 1e-4


def test_out_of_memory_at_the_smallest_budget_names_the_setting_to_lower(files):
    def score_with_no_memory(model, microbatch, data):
        raise torch.OutOfMemoryError

    trainer = make_trainer(files)
    trainer._score = score_with_no_memory
    with pytest.raises(UserError, match=r"sampling\.max_tokens"):
        trainer.forward(DATA)
