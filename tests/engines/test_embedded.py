"""Tests of the embedded engine: the engine contract, and its KV cache and sampler."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest
import torch

from asyncrl.engines.embedded import EmbeddedEngine, caches
from asyncrl.engines.embedded.decoding import inverse_cdf
from asyncrl.engines.embedded.kv_pool import KVPool
from asyncrl.types import BASE_VERSION, ModelInput, SamplingParams
from benchmarks.harness.tiny import ARCHITECTURES, CPU, LORA, make_trainer, reference_model
from tests.engines.contract import PROMPT, TOKENS, EngineContract, gap, greedy


@asynccontextmanager
async def running(files, device=CPU, max_sequences=128):
    engine = EmbeddedEngine(files, "float32", device, LORA, max_sequences)
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(engine.run())
        yield engine
        serving.cancel()


class TestContract(EngineContract):
    @pytest.fixture
    async def engine(self, files, device):
        async with running(files, device) as engine:
            yield engine


@pytest.fixture
def pass_sizes(monkeypatch):
    """Records how many tokens each forward pass computes."""
    sizes = []
    forward = KVPool.forward

    def recording_forward(self, pool_size, queries, recurrence):
        sizes.append(len(queries))
        return forward(self, pool_size, queries, recurrence)

    monkeypatch.setattr(KVPool, "forward", recording_forward)
    return sizes


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_every_architecture_samples_what_peft_computes(architecture, model_files, device, monkeypatch, caplog):
    monkeypatch.setattr(caches, "_PREFILL_CHUNK_TOKENS", 13)
    files = model_files(architecture)
    adapter = make_trainer(files).snapshot()
    prompts = [TOKENS[: 1 + 7 * (number % 5)] for number in range(20)]
    async with running(files, device, max_sequences=12) as engine:
        await engine.load(1, adapter)
        requests = []
        for number, prompt in enumerate(prompts):
            params = SamplingParams(3 + number % 7, seed=number)
            requests.append(engine.sample(ModelInput.from_ints(prompt), params))
        replies = await asyncio.gather(*requests)

    model = reference_model(files, adapter)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert gap(model, prompt, reply) < 1e-4
    assert "one by one" not in caplog.text


async def test_shared_prompt_is_computed_once_and_finished_replies_not_at_all(files, pass_sizes):
    async with running(files) as engine:
        pass_sizes.clear()
        await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(length, seed=length)) for length in (1, 2, 3, 4)))
    assert pass_sizes == [len(TOKENS), 3, 2, 1]


async def test_seed_gives_the_same_reply_alone_and_in_a_batch(files):
    async with running(files) as engine:
        alone = await engine.sample(PROMPT, SamplingParams(12, seed=3))
        batch = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(12, seed=seed)) for seed in range(8)))
    assert alone.tokens == batch[3].tokens


async def test_running_reply_takes_new_weights_and_keeps_its_cache(files):
    old_adapter = make_trainer(files, seed=1).snapshot()
    new_adapter = make_trainer(files, seed=2).snapshot()
    async with running(files) as engine:
        await engine.load(1, old_adapter)
        long_request = asyncio.ensure_future(engine.sample(PROMPT, greedy(200)))
        await engine.sample(PROMPT, SamplingParams(3))
        await engine.load(2, new_adapter)
        reply = await long_request
    assert reply.versions == sorted(reply.versions)
    assert set(reply.versions) == {1, 2}

    # The last token that the old weights sampled is the first that the new weights read.
    switch = reply.versions.count(1) - 1
    old_input = torch.tensor([TOKENS + reply.tokens[:switch]])
    new_input = torch.tensor([reply.tokens[switch:-1]])
    old_output = reference_model(files, old_adapter)(old_input, use_cache=True)
    cache_name = "cache" if "cache" in old_output else "past_key_values"
    new_output = reference_model(files, new_adapter)(new_input, **{cache_name: old_output[cache_name]})
    logits = torch.cat([old_output.logits[0, len(TOKENS) - 1 :], new_output.logits[0]])
    expected = torch.log_softmax(logits, -1)[range(len(reply.tokens)), reply.tokens]
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


async def test_cache_stops_growing_once_it_holds_the_largest_batch_and_its_idle_tokens(files, monkeypatch):
    monkeypatch.setattr(caches, "_MAX_IDLE_TOKENS", 10)
    async with running(files) as engine:
        for token in range(2, 12):
            prompt = ModelInput.from_ints([token] * 20)
            await asyncio.gather(*(engine.sample(prompt, SamplingParams(5, seed=seed)) for seed in range(4)))
    batch_tokens = 20 + 4 * 4  # A reply's last token is never cached.
    pool_size = engine._cache._tree.size
    assert pool_size <= batch_tokens + 10
    assert engine._cache._tree.idle_count == pool_size


async def test_next_turn_finds_its_history_but_not_under_other_weights(files, pass_sizes):
    async with running(files) as engine:
        reply = await engine.sample(PROMPT, SamplingParams(3, seed=0))
        next_turn = ModelInput.from_ints([*TOKENS, *reply.tokens, 7, 8])
        pass_sizes.clear()
        await engine.sample(next_turn, SamplingParams(1))
        await engine.load(1, make_trainer(files).snapshot())
        await engine.sample(next_turn, SamplingParams(1))
    assert pass_sizes == [3, next_turn.length]


@pytest.mark.parametrize("max_idle_tokens", [0, 6])
async def test_reused_slots_never_serve_another_context(files, monkeypatch, max_idle_tokens):
    monkeypatch.setattr(caches, "_MAX_IDLE_TOKENS", max_idle_tokens)
    adapter = make_trainer(files).snapshot()
    models = {BASE_VERSION: reference_model(files), 1: reference_model(files, adapter)}
    rng = random.Random(0)

    async def sample_overlapping_prompts(engine):
        for _ in range(40):
            prompt = rng.choices([5, 6], k=rng.randint(1, 7))
            version = rng.choice(list(models))
            params = SamplingParams(rng.randint(1, 3))
            reply = await engine.sample(ModelInput.from_ints(prompt), params, version)
            assert gap(models[version], prompt, reply) < 1e-4

    async with running(files) as engine:
        await engine.load(1, adapter)
        await asyncio.gather(*(sample_overlapping_prompts(engine) for _ in range(3)))


def test_draws_fall_where_a_plain_cumulative_sum_puts_them():
    probs = torch.zeros(2, 700)
    probs[0, [3, 255, 256, 600, 698]] = torch.tensor([0.125, 0.25, 0.125, 0.25, 0.25])
    probs[1] = 1 / 700

    at_boundaries = [0.0, 0.125, 0.374, 0.375, 0.5, 0.99, 1 - 2**-53]
    first_row = torch.zeros(len(at_boundaries), dtype=int)
    assert inverse_cdf(probs, first_row, at_boundaries).tolist() == [3, 255, 255, 256, 600, 698, 698]

    midpoints = [(token + 0.5) / 700 for token in range(700)]
    second_row = torch.ones(700, dtype=int)
    assert inverse_cdf(probs, second_row, midpoints).tolist() == list(range(700))
