"""The 8-bit sampler. The tests run on any CPU, since a tiny model needs no fast kernel."""

import numpy as np
import pytest
import torch

from asyncrl.config.services import Rollout
from asyncrl.engines import choice
from asyncrl.engines.embedded import EmbeddedEngine, int8
from asyncrl.engines.embedded.int8 import Int8Product
from asyncrl.runtime.errors import UserError
from benchmarks.harness.families import FAMILIES
from benchmarks.harness.tiny import CPU, LORA, make_trainer
from tests.engines.contract import TOKENS
from tests.training.batch import relative_error


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_one_huge_feature_does_not_drown_the_others(dtype):
    torch.manual_seed(0)
    layer = torch.nn.Linear(192, 40).to(dtype)
    layer.weight[:, 7] = 0
    inputs = torch.randn(1, 5, 192).to(dtype)
    inputs[:, :, 7] = 30
    inputs[:, 4] = 0
    original = inputs.clone()
    outputs = Int8Product(layer, dtype)(inputs)
    assert relative_error(outputs.float(), layer(inputs).float()) < 0.03  # Without the rotation it is 0.07.
    assert torch.equal(outputs[0, 4], layer.bias)
    assert torch.equal(inputs, original)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_with_an_adapter_are_near_the_exact_ones(family, family_files):
    files = family_files(family)
    adapter = make_trainer(files).snapshot()
    logprobs = []
    for quantisation in (None, "int8"):
        engine = EmbeddedEngine(files, "float32", CPU, LORA, 4, quantisation)
        assert engine.failed_fast_paths == 0
        logprobs.append(np.array(engine._compute_logprobs(TOKENS, engine._lora.prepare(adapter))))
    exact, quantised = logprobs
    assert 1e-5 < np.median(np.abs(exact - quantised)) < 0.1 * exact.std()


def test_faulty_kernel_is_reported_and_left_off(files, monkeypatch, caplog):
    monkeypatch.setattr(int8.torch, "_int_mm", lambda left, right: left.abs().int() @ right.int())
    engine = EmbeddedEngine(files, "float32", CPU, None, 4, "int8")
    assert engine.failed_fast_paths == 1
    assert "`int8_products` failed its trial" in caplog.text
    exact = EmbeddedEngine(files, "float32", CPU, None, 4)
    weights = engine._versions[0]
    assert engine._compute_logprobs(TOKENS, weights) == exact._compute_logprobs(TOKENS, weights)


@pytest.mark.parametrize(
    ("has_vnni", "settings"), [(False, {}), (True, {"url": "http://127.0.0.1:1"}), (True, {"engine": "sglang"})]
)
def test_engine_that_cannot_quantise_refuses_the_setting(monkeypatch, has_vnni, settings):
    monkeypatch.setattr(choice, "cpu_has", lambda instructions: has_vnni)
    with pytest.raises(UserError, match=r"rollout\.quantisation"):
        choice.require_quantisation(Rollout(quantisation="int8", device="cpu", **settings))


async def test_run_reports_the_gap_and_weights_each_token_by_its_ratio(project, monkeypatch):
    monkeypatch.setattr(choice, "cpu_has", lambda instructions: True)
    project.write_code("def reward(completion): return sum(map(ord, completion)) % 97 / 97")
    lines = await project.train("max_lag=0", "steps=2", "rollout.quantisation=int8", "rollout.device=cpu")
    assert [line["trained"] for line in lines] == [2, 2]
    assert all(1e-4 < line["logprob_gap"] < 0.1 for line in lines)
    assert all(line["effective_samples"] < 1 - 1e-7 for line in lines)
