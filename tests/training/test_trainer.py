import itertools
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers

from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Lora, Optimizer
from asyncrl.models.files import ModelFiles
from asyncrl.models.memory import sizes
from asyncrl.runtime.errors import UserError
from asyncrl.training import logprobs
from asyncrl.training import trainer as training
from asyncrl.training.adapting import lora_config
from asyncrl.training.loss import Terms
from asyncrl.weights.adapter import write_peft_folder
from tests.groups import make_datum
from tests.tiny import ARCHITECTURES, END, LORA, make_trainer, reference_logprobs, reference_model, save_model

FIRST, SECOND = [0, 20, 21, END, 22, 23, 24, 25], [0, 20, 21, 40, 41]  # the end token is also the padding
CASES = [  # prompt, reply, advantage, temperature
    (FIRST, [30, 31, 32, END], 1.0, 1.0),
    (FIRST, [30, 31, 33, 34, 35, 36, 37], -0.5, 1.0),
    (FIRST, [30, 31, 32, END], 0.25, 0.6),
    (FIRST, [30, 31], 2.0, 1.0),
    (FIRST, [END], -1.0, 1.0),
    (SECOND, [30, 31, 32], 0.7, 1.3),
    ([9], [8, 7, 6], -0.3, 1.0),
]
DATA = [make_datum(*case) for case in CASES]
TOKENS = sum(datum.model_input.length for datum in DATA)
LOSS = LOSSES["importance_sampling"]


def gradient(parameters):
    return torch.cat([parameters[name].grad.flatten().cpu() for name in sorted(parameters)])


def reference_gradient(files, adapter):
    model = reference_model(files, adapter)
    for prompt, reply, advantage, temperature in CASES:
        (-(reference_logprobs(model, prompt, reply, temperature) + 6).exp() * advantage).sum().backward()
    return gradient({name: p for name, p in model.named_parameters() if p.requires_grad})


def relative_error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("chain", [2, 3, 256])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_gradients_equal_those_of_plain_peft_a_sequence_at_a_time(
    architecture, chain, model_files, device, monkeypatch
):
    monkeypatch.setattr(logprobs, "CHAIN", chain)
    monkeypatch.setattr(logprobs, "CPU_BLOCK", 5)
    monkeypatch.setattr(logprobs, "GPU_BLOCK", 5)
    files = model_files(architecture)
    trainer = make_trainer(files, device=device)
    result = trainer.forward_backward(DATA, LOSS, 10)

    model, total = reference_model(files, trainer.snapshot()), 0
    for (prompt, reply, advantage, temperature), ours in zip(CASES, result.logprobs_D, strict=True):
        theirs = reference_logprobs(model, prompt, reply, temperature)
        assert ours[len(prompt) - 1 :] == pytest.approx(theirs.tolist(), abs=1e-4)
        total -= ((theirs + 6).exp() * advantage).sum() / 10
    total.backward()

    expected = gradient({name: p for name, p in model.named_parameters() if p.requires_grad})
    assert relative_error(gradient(trainer.parameters), expected) < 1e-4
    assert result.loss == pytest.approx(total.item(), rel=1e-4)
    assert (result.computed_tokens < TOKENS / 2) == (architecture in ("llama", "qwen3", "gpt2", "sliding"))


@pytest.mark.parametrize("name", LOSSES)
def test_gradient_does_not_depend_on_how_the_batch_is_cut(files, name, monkeypatch):
    def cut(pack_tokens, calls=1):
        trainer = make_trainer(files, pack_tokens=pack_tokens)
        for part in range(calls):
            trainer.forward_backward(DATA[part::calls], LOSSES[name], 10)
        return gradient(trainer.parameters)

    whole = cut(1000)
    monkeypatch.setattr(logprobs, "CPU_LOGITS", 3 * files.vocab_size)
    for pieces in (cut(1000), cut(18), cut(1), cut(1000, calls=7)):  # with 1, layers are computed twice
        assert relative_error(pieces, whole) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
def test_sequence_alone_gives_what_it_gives_in_a_tree(architecture, model_files):
    trainer = make_trainer(model_files(architecture))
    for datum, in_tree in zip(DATA, trainer.forward(DATA), strict=True):
        assert trainer.forward([datum])[0] == pytest.approx(in_tree, abs=1e-4)


def test_window_that_the_config_names_and_the_model_ignores_is_not_applied(tmp_path):
    files = ModelFiles(str(save_model(tmp_path, sliding_window=20)))
    trainer, prompt = make_trainer(files), [*range(10, 50)]
    ours = trainer.forward([make_datum(prompt, [7, 8]), make_datum(prompt, [9, 8])])[0]
    theirs = reference_logprobs(reference_model(files, trainer.snapshot()), prompt, [7, 8])
    assert ours[-2:] == pytest.approx(theirs.tolist(), abs=1e-4)


def test_gradient_is_the_same_bit_for_bit_in_one_lane_and_in_two(files, monkeypatch):
    def through(lanes):
        monkeypatch.setattr(training, "lanes", lambda device: lanes)
        trainer = make_trainer(files, pack_tokens=12)
        trainer.forward_backward(DATA * 2, LOSS, 10)
        return gradient(trainer.parameters)

    assert torch.equal(through(1), through(2))


def test_gradient_follows_a_family_that_scales_its_logits(tmp_path):
    files = ModelFiles(str(save_model(tmp_path, model_type="granite", logits_scaling=3.0)))
    trainer = make_trainer(files)
    trainer.forward_backward(DATA, LOSS, 1)
    assert relative_error(gradient(trainer.parameters), reference_gradient(files, trainer.snapshot())) < 1e-4


def test_entropy_is_that_of_the_tempered_distribution(files):
    trainer, (prompt, reply, _, temperature) = make_trainer(files), CASES[2]
    logits = reference_model(files, trainer.snapshot())(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    expected = torch.distributions.Categorical(logits=logits / temperature).entropy().sum().item()
    assert trainer.forward_backward(DATA[2:3], LOSS, 1).entropy == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_dropout_is_off(architecture, model_files):
    trainer = make_trainer(model_files(architecture))
    first, second = (trainer.forward_backward(DATA, LOSS, 1).logprobs_D for _ in range(2))
    assert np.array_equal(np.concatenate(first), np.concatenate(second))


def test_bfloat16_computes_near_float32_and_keeps_float32_weights(files, device):
    exact, rounded = make_trainer(files, device=device), make_trainer(files, device=device, dtype="bfloat16")
    gap = np.concatenate(exact.forward(DATA)) - np.concatenate(rounded.forward_backward(DATA, LOSS, 1).logprobs_D)
    assert 0 < np.abs(gap).mean() < 0.05
    assert relative_error(gradient(rounded.parameters), reference_gradient(files, exact.snapshot())) < 0.1
    assert {parameter.grad.dtype for parameter in rounded.parameters.values()} == {torch.float32}


def test_update_is_clipped_adam(files):
    trainer, settings = make_trainer(files), Optimizer(max_grad_norm=0.01, eps=1e-4)
    trainer.forward_backward(DATA, LOSS, 1)
    before = {name: (p.detach().clone(), p.grad.clone()) for name, p in trainer.parameters.items()}
    norm = gradient(trainer.parameters).norm().item()
    assert trainer.optim_step(settings, 0.1) == pytest.approx(norm, rel=1e-4)
    for name, (weight, grad) in before.items():
        clipped = grad * 0.01 / norm  # Adam's first step is g / (|g| + eps)
        expected = weight - 0.1 * clipped / (clipped.abs() + 1e-4)
        torch.testing.assert_close(trainer.parameters[name].detach(), expected, atol=1e-5, rtol=1e-3)


def test_gradient_that_is_not_finite_changes_nothing(files):
    trainer = make_trainer(files)
    before = trainer.save()
    trainer.forward_backward([make_datum(FIRST, [30], advantage=np.nan)], LOSS, 1)
    assert np.isnan(trainer.optim_step(Optimizer(), 0.1))
    assert trainer.save() == before


def test_loss_that_is_not_finite_changes_nothing_even_with_a_finite_gradient(files):
    trainer = make_trainer(files)
    before = trainer.save()
    infinite = SimpleNamespace(terms=lambda scored: Terms(LOSS.terms(scored).loss + torch.inf))
    trainer.forward_backward(DATA, infinite, 1)
    assert np.isnan(trainer.optim_step(Optimizer(), 0.1))
    assert trainer.save() == before
    trainer.forward_backward(DATA, LOSS, 1)
    assert np.isfinite(trainer.optim_step(Optimizer(), 0.1))


def test_saved_trainer_goes_on_bit_for_bit(files):
    def step(trainer):
        trainer.forward_backward(DATA, LOSS, 10)
        trainer.optim_step(Optimizer(), 0.01)

    first, second = make_trainer(files, seed=1), make_trainer(files, seed=2)
    step(first)
    second.load(first.save())
    step(first)
    step(second)
    assert first.save() == second.save()


def test_forward_under_a_snapshot_leaves_the_weights_alone(files):
    ours, other = make_trainer(files, seed=1), make_trainer(files, seed=2)
    before = ours.snapshot()
    assert np.array_equal(np.concatenate(ours.forward(DATA, other.snapshot())), np.concatenate(other.forward(DATA)))
    assert ours.snapshot() == before != other.snapshot()


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_adapter_folder_loads_with_peft(architecture, model_files, tmp_path):
    files = model_files(architecture)
    trainer = make_trainer(files)
    write_peft_folder(tmp_path, trainer.snapshot(), trainer.peft_config)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(files.name), tmp_path)
    theirs = reference_logprobs(model, *CASES[0][:2])
    assert trainer.forward(DATA[:1])[0][len(FIRST) - 1 :] == pytest.approx(theirs.tolist(), abs=1e-4)


def test_unknown_target_is_refused_with_the_nearest_layer(files):
    with pytest.raises(UserError, match='Did you mean "q_proj"'):
        lora_config(files, Lora(targets=["q_prj"]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_estimate_is_near_what_is_kept_and_a_long_sequence_keeps_far_less(tmp_path, dtype):
    files = ModelFiles(str(save_model(tmp_path, hidden_size=256, intermediate_size=768, num_hidden_layers=6)))

    def kept(length, pack_tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        trainer = make_trainer(files, dtype=dtype, pack_tokens=pack_tokens)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.forward_backward([make_datum([5] * length, [6])], LOSS, 1)
        return sum(storages.values())

    whole, recomputed = ((kept(200, budget) - kept(100, budget)) / 100 for budget in (1000, 50))
    estimate = sizes(files, LORA, dtype)
    assert 0.8 < estimate.activations / whole < 1.5
    assert recomputed < min(whole / 10, estimate.recomputed)


def test_what_a_tree_of_long_replies_keeps_grows_as_its_length(roomy_model):
    trainer, storages = make_trainer(ModelFiles(str(roomy_model)), pack_tokens=10**5), {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def kept(length):
        storages.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.forward_backward([make_datum([5] * 30, [n] * length) for n in (6, 7)], LOSS, 1)
        return sum(storages.values())

    assert kept(3000) < 10 * kept(300)


def test_out_of_memory_is_retried_with_a_smaller_budget_and_gives_the_same_gradient(files, monkeypatch):
    expected, trainer, score = make_trainer(files), make_trainer(files, pack_tokens=1024), training.score
    for each in (expected, trainer):
        each.forward_backward(DATA[:1], LOSS, 10)
    expected.forward_backward(DATA, LOSS, 10)
    packs = itertools.count()

    def cramped(network, pack, data):
        if next(packs) == 7:  # after some packs have added their gradients
            torch.empty(2**55)
        if pack.tokens_B_T.size > limit:
            raise torch.OutOfMemoryError
        return score(network, pack, data)

    trainer._score = cramped
    monkeypatch.setattr(training, "_SMALLEST_BUDGET", 4)
    limit = 16
    trainer.forward_backward(DATA, LOSS, 10)
    assert trainer._budget == 8
    assert relative_error(gradient(trainer.parameters), gradient(expected.parameters)) < 1e-4
    limit = 0
    with pytest.raises(UserError, match="one sequence at a time"):
        trainer.forward(DATA)


def test_state_from_a_later_release_is_refused(files, monkeypatch):
    trainer = make_trainer(files)
    with monkeypatch.context() as later:
        later.setattr(training, "STATE_FORMAT", 2)
        state = trainer.save()
    with pytest.raises(UserError, match="Upgrade"):
        trainer.load(state)
