"""Tests of `open_policy`, on the embedded engine."""

import pytest

from asyncrl.config.services import Rollout
from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.engines.policy import open_policy
from asyncrl.types import SamplingParams
from benchmarks.harness.tiny import LORA, make_trainer, reference_model
from tests.engines.contract import PROMPT, TOKENS, gap

ON_CPU = Rollout(engine="torch", device="cpu")
PARAMS = SamplingParams(8, seed=0)


async def test_policy_samples_with_its_adapter_and_its_base_model_without(files):
    adapter = make_trainer(files).snapshot()
    async with open_policy(files, adapter, lora=LORA, rollout=ON_CPU) as policy:
        adapted = await policy.sample(PROMPT, PARAMS)
        base = await policy.sample_base(PROMPT, PARAMS)
    assert gap(reference_model(files, adapter), TOKENS, adapted) < 1e-4
    assert gap(reference_model(files), TOKENS, base) < 1e-4
    assert adapted.logprobs != base.logprobs


async def test_policy_without_an_adapter_is_the_base_model(files):
    async with open_policy(files, rollout=ON_CPU) as policy:
        completion = await policy.sample(PROMPT, PARAMS)
    assert gap(reference_model(files), TOKENS, completion) < 1e-4


async def test_adapter_without_its_lora_settings_is_refused(files):
    with pytest.raises(ValueError, match="lora"):
        async with open_policy(files, make_trainer(files).snapshot(), rollout=ON_CPU):
            pass


async def test_error_in_the_block_is_raised_as_it_is(files):
    with pytest.raises(KeyError):
        async with open_policy(files, rollout=ON_CPU):
            raise KeyError


async def test_engine_that_fails_ends_the_block_with_its_error(files, monkeypatch):
    def run_out_of_memory(*arguments):
        raise MemoryError

    monkeypatch.setattr(EmbeddedEngine, "_step", run_out_of_memory)
    with pytest.raises(MemoryError):
        async with open_policy(files, rollout=ON_CPU) as policy:
            await policy.sample(PROMPT, PARAMS)
