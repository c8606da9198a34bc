"""Recurrent layers on prefix trees, and the engine's cache of their states."""

import asyncio
import random

import pytest
import torch

from asyncrl.engines.embedded import caches, state_pool
from asyncrl.types import BASE_VERSION, ModelInput, SamplingParams
from asyncrl.weights.adapter import write_peft_folder
from benchmarks.harness.groups import make_datum
from benchmarks.harness.tiny import make_trainer, reference_logprobs
from tests.engines.contract import PROMPT, TOKENS, gap
from tests.engines.test_embedded import pass_sizes, running  # noqa: F401
from tests.families.test_conformance import with_peft
from tests.training.batch import LOSS, SAMPLER_LOGPROB, gradient, relative_error

MIXERS = ["qwen3_5", "nemotron_h", "lfm2"]


def trainer_and_reference(files, folder):
    trainer = make_trainer(files)
    write_peft_folder(folder, trainer.snapshot(), trainer.peft_config)
    return trainer, with_peft(files, folder)


@pytest.mark.parametrize("family", MIXERS)
def test_deep_forest_with_long_and_short_branches_has_the_gradient_of_its_sequences(family, family_files, tmp_path):
    trainer, reference = trainer_and_reference(family_files(family), tmp_path)
    rng = random.Random(0)
    sequences = [rng.choices(range(2, 250), k=150), rng.choices(range(2, 250), k=3)]
    for kept, added in [(1, 2), (2, 1), (70, 80), (71, 1), (72, 5), (149, 3), (100, 0)]:
        sequences.append(sequences[0][:kept] + rng.choices(range(2, 250), k=added))
    sequences.append([*sequences[4][:90], 7, 8])  # This branches off a branch.
    expected_D = [reference_logprobs(reference, tokens[:1], tokens[1:]) for tokens in sequences]
    (-(torch.cat(expected_D) - SAMPLER_LOGPROB).exp().sum()).backward()

    result = trainer.forward_backward([make_datum(tokens[:1], tokens[1:]) for tokens in sequences], LOSS, 1)

    assert result.computed_tokens < 250
    for logprobs, expected in zip(result.logprobs_D, expected_D, strict=True):
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    trained = {name.replace(".default", ""): p for name, p in reference.named_parameters() if p.requires_grad}
    assert relative_error(gradient(trainer.parameters), gradient(trained)) < 1e-3


@pytest.mark.parametrize(("family", "checkpoints"), [("qwen3_5", 3), ("nemotron_h", 256), ("lfm2", 0), ("lfm2", 3)])
async def test_reused_states_never_serve_another_context(family, checkpoints, family_files, tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "_MAX_IDLE_TOKENS", 12)
    monkeypatch.setattr(caches, "_PREFILL_CHUNK_TOKENS", 4)
    monkeypatch.setattr(state_pool, "_MAX_CHECKPOINTS", checkpoints)
    files = family_files(family)
    trainer, reference = trainer_and_reference(files, tmp_path)
    rng = random.Random(0)
    sampled = []

    async def chat(engine):
        history = []
        for turn in range(20):
            kept = rng.choice([0, len(history) // 2, len(history)])
            prompt = history[:kept] + rng.choices([5, 6], k=rng.randint(1, 5))
            version = rng.choice([BASE_VERSION, 1, 1, 1])
            params = SamplingParams(rng.randint(1, 3), seed=turn)
            reply = await engine.sample(ModelInput.from_ints(prompt), params, version)
            history = prompt + reply.tokens
            if version == 1:
                sampled.append((prompt, reply))

    async with running(files) as engine:
        await engine.load(1, trainer.snapshot())
        await asyncio.gather(*(chat(engine) for _ in range(3)))
    assert max(gap(reference, prompt, reply) for prompt, reply in sampled) < 1e-3
    assert len(engine._cache._states) <= checkpoints + 3


async def test_late_episode_next_turn_and_shared_system_prompt_go_on_from_saved_states(family_files, pass_sizes):  # noqa: F811
    async with running(family_files("qwen3_5")) as engine:
        reply = await engine.sample(PROMPT, SamplingParams(3, seed=0))
        pass_sizes.clear()
        for tokens in (TOKENS, [*TOKENS, *reply.tokens, 7, 8], [*TOKENS[:10], 3, 3, 3], [*TOKENS[:10], 4, 4, 4]):
            await engine.sample(ModelInput.from_ints(tokens), SamplingParams(1))
    # No state was kept where the third prompt leaves the first, but the fourth finds one there.
    assert pass_sizes == [1, 3, 13, 3]
