"""Gradients with respect to the learner's logprob, against values worked out on paper."""

import math

import pytest
import torch

from asyncrl.algorithms.losses import LOSSES, make_loss
from asyncrl.config import schema
from asyncrl.runtime.errors import UserError
from asyncrl.training.loss import ScoredTokens


def gradients(name, ratios, advantages, sequence_index=None, proximal=None, **options):
    """Returns each token's gradient and whether it was clipped. `ratios` and `proximal` are ratios to the sampler."""
    sampler_logprobs = torch.full((len(ratios),), -3.0, dtype=torch.float64)
    logprobs = sampler_logprobs + torch.tensor(ratios, dtype=torch.float64).log()
    logprobs.requires_grad_()
    inputs = {"logprobs": sampler_logprobs, "advantages": torch.tensor(advantages, dtype=torch.float64)}
    if proximal:
        inputs["proximal_logprobs"] = sampler_logprobs + torch.tensor(proximal, dtype=torch.float64).log()
    sequence_index = sequence_index or [0] * len(ratios)
    tokens = ScoredTokens(logprobs, inputs, torch.tensor(sequence_index), max(sequence_index) + 1)
    terms = make_loss(schema.Loss(name=name, **options)).terms(tokens)
    terms.loss.sum().backward()
    clipped = None if terms.clipped is None else terms.clipped.tolist()
    return logprobs.grad.tolist(), clipped


@pytest.mark.parametrize(
    ("name", "options", "ratio", "advantage", "gradient", "clipped"),
    [
        ("importance_sampling", {}, 1.5, 2, -3.0, None),
        ("importance_sampling", {}, 10, -0.5, 5.0, None),
        ("cispo", {}, 1.5, 2, -3.0, False),
        ("cispo", {}, 0.1, -2, 0.2, False),
        ("cispo", {}, 10, 2, -8.0, True),
        ("cispo", {}, 10, -2, 8.0, True),
        ("cispo", {"clip_low_threshold": 0.5}, 0.1, 2, -1.0, True),
        ("ppo", {}, 1.1, 2, -2.2, False),
        ("ppo", {}, 0.9, -2, 1.8, False),
        ("ppo", {}, 1.5, 2, 0.0, True),
        ("ppo", {}, 0.5, -2, 0.0, True),
        ("ppo", {}, 1.5, -2, 3.0, False),  # The clip never hides a move in the wrong direction.
        ("ppo", {}, 0.5, 2, -1.0, False),
        ("ppo", {"clip_high_threshold": 2}, 1.5, 2, -3.0, False),
        ("dro", {}, 1, 2, -2.0, None),
        ("dro", {}, math.e**2, 2, -1.9, None),
        ("dro", {"beta": 0.5}, 1 / math.e, -2, 1.5, None),
    ],
)
def test_gradient_is_the_one_derived_on_paper(name, options, ratio, advantage, gradient, clipped):
    found, flags = gradients(name, [ratio], [advantage], **options)
    assert found == pytest.approx([gradient])
    assert flags == (None if clipped is None else [clipped])


def test_decoupled_ppo_clips_around_the_weights_before_the_step_and_caps_the_correction():
    found, clipped = gradients("decoupled_ppo", [2.2, 3, 11, 1, 1], [2, 2, 2, -2, 2], proximal=[2, 2, 10, 2, 2])
    assert found == pytest.approx([-2 * 1.1 * 2, 0, -4 * 1.1 * 2, 0, -2 * 0.5 * 2])
    assert clipped == [False, True, False, True, False]


def test_decoupled_ppo_clips_nothing_in_the_first_update_however_stale_the_sample():
    found, clipped = gradients("decoupled_ppo", [3, 10], [2, 2])
    assert found == pytest.approx([-6, -8])
    assert clipped == [False, False]


def test_gspo_uses_each_sequences_geometric_mean_ratio():
    options = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}
    ratios = [2.42, 0.5, 4, 1, 1, 8, 1]  # The three sequences have geometric means of 1.1, 2 and 2.
    advantages = [2, 2, 2, 2, -3, -3, -3]
    found, clipped = gradients("gspo", ratios, advantages, [0, 0, 1, 1, 2, 2, 2], **options)
    assert found == pytest.approx([-1.1, -1.1, 0, 0, 2, 2, 2])
    assert clipped == [False, False, True, True, False, False, False]


@pytest.mark.parametrize("name", LOSSES)
def test_extreme_ratios_keep_the_gradient_finite_in_float32(name):
    logprobs = torch.tensor([0.0, -500.0, 0.0], requires_grad=True)
    inputs = {"logprobs": torch.tensor([-500.0, 0.0, -500.0]), "advantages": torch.tensor([1.0, -1.0, 0.0])}
    terms = LOSSES[name].terms(ScoredTokens(logprobs, inputs, torch.arange(3), 3))
    terms.loss.sum().backward()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "cipso"}, r'loss\.name "cipso".*"cispo"'),
        ({"name": "ppo", "clip_high_threshold": 0.2}, r"loss\.clip_high_threshold"),
        ({"name": "dro", "betta": 1}, r'loss\.betta.*"beta"'),
    ],
)
def test_bad_loss_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        make_loss(schema.Loss(**settings))
