"""An unknown family is trained correctly and told what it costs, and a fast path that fails its trial says so."""

import dataclasses
import importlib.util

import pytest

from asyncrl.models import experts
from asyncrl.models.costs import model_costs
from asyncrl.models.families import lfm2, mixtral
from asyncrl.models.files import ModelFiles
from asyncrl.types import SamplingParams
from asyncrl.weights.adapter import write_peft_folder
from benchmarks.harness.families import save_family_model
from benchmarks.harness.tiny import SIZES, make_trainer, save_model
from tests.engines.contract import PROMPT, TOKENS, gap
from tests.engines.test_embedded import running
from tests.families.test_conformance import peft_gradients, with_peft
from tests.training.batch import DATA, LOSS, gradient, relative_error

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2, "use_mamba_kernels": False}


async def assert_computes_what_peft_does(files, folder):
    trainer = make_trainer(files)
    write_peft_folder(folder, trainer.snapshot(), trainer.peft_config)
    reference = with_peft(files, folder)
    trainer.forward_backward(DATA, LOSS, 1)
    assert relative_error(gradient(trainer.parameters), gradient(peft_gradients(reference))) < 1e-3
    async with running(files) as engine:
        await engine.load(1, trainer.snapshot())
        assert gap(reference, TOKENS, await engine.sample(PROMPT, SamplingParams(4, seed=0))) < 1e-3
    return trainer


@pytest.mark.parametrize(
    ("settings", "costs"),
    [
        ({"model_type": "olmoe", **EXPERTS}, ["no routing replay"]),
        ({"model_type": "jamba", **EXPERTS, **JAMBA}, ["one reply at a time", "no routing replay"]),
    ],
    ids=["mixture", "hybrid mixture"],
)
async def test_unknown_family_is_adapted_whole_and_its_costs_are_named(settings, costs, tmp_path):
    files = ModelFiles(str(save_model(tmp_path / "model", **SIZES, **settings)))
    trainer = await assert_computes_what_peft_does(files, tmp_path / "adapter")
    assert any(".experts." in name for name in trainer.parameters)
    assert not any(".router." in name or ".gate." in name for name in trainer.parameters)
    for phrase, cost in zip(costs, model_costs(files, is_on_gpu=False), strict=True):
        assert phrase in cost


async def test_wrong_mixer_is_not_used(tmp_path, monkeypatch, caplog):
    wrong = dataclasses.replace(lfm2.FAMILY.mixer, forward=lambda layer, hidden, recurrence: hidden)
    monkeypatch.setattr(lfm2, "FAMILY", dataclasses.replace(lfm2.FAMILY, mixer=wrong))
    await assert_computes_what_peft_does(ModelFiles(str(save_family_model(tmp_path, "lfm2"))), tmp_path / "adapter")
    assert "`prefix_trees` failed its trial" in caplog.text


async def test_wrong_router_weights_and_a_failing_kernel_are_not_used(tmp_path, monkeypatch, caplog):
    wrong = dataclasses.replace(mixtral.FAMILY.experts, weights=lambda router, logits, chosen: logits.gather(1, chosen))
    monkeypatch.setattr(mixtral, "FAMILY", dataclasses.replace(mixtral.FAMILY, experts=wrong))
    monkeypatch.setattr(experts, "_grouped_product", None)
    await assert_computes_what_peft_does(ModelFiles(str(save_family_model(tmp_path, "mixtral"))), tmp_path / "adapter")
    assert "no routing replay" in caplog.text
    assert "a copy of every expert" in caplog.text


@pytest.mark.parametrize(("family", "extra"), [("qwen3_5", "deltanet"), ("nemotron_h", "mamba")])
def test_missing_gpu_kernels_are_named_with_their_extra(family, extra, family_files, monkeypatch):
    files = family_files(family)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (cost,) = model_costs(files, is_on_gpu=True)
    assert f"`{extra}` extra" in cost


def test_rotary_frequencies_that_depend_on_the_batch_are_warned_of(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    folder = save_family_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    (cost,) = model_costs(ModelFiles(str(folder)), is_on_gpu=False)
    assert "64 tokens" in cost
