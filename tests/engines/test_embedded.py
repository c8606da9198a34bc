import asyncio
import random
from contextlib import asynccontextmanager

import pytest
import torch

from asyncrl.engines.embedded import EmbeddedEngine, caches
from asyncrl.engines.embedded.decoding import invert
from asyncrl.engines.embedded.pool import Pool
from asyncrl.types import BASE_VERSION, ModelInput, SamplingParams
from tests.engines.contract import PROMPT, TOKENS, EngineContract, gap
from tests.tiny import ARCHITECTURES, CPU, LORA, make_trainer, reference_model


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
def passes(monkeypatch):
    """How many tokens each forward pass computes."""
    sizes, forward = [], Pool.forward
    monkeypatch.setattr(Pool, "forward", lambda *args: sizes.append(len(args[-1])) or forward(*args))
    return sizes


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_every_architecture_samples_what_peft_computes(architecture, model_files, device, monkeypatch, caplog):
    monkeypatch.setattr(caches, "_PASS_TOKENS", 13)
    files = model_files(architecture)
    adapter = make_trainer(files).snapshot()
    prompts = [TOKENS[: 1 + 7 * (n % 5)] for n in range(20)]
    async with running(files, device, max_sequences=12) as engine:
        await engine.load(1, adapter)
        replies = await asyncio.gather(
            *(engine.sample(ModelInput.from_ints(p), SamplingParams(3 + n % 7, seed=n)) for n, p in enumerate(prompts))
        )
    model = reference_model(files, adapter)
    assert max(gap(model, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)) < 1e-4
    assert ("one by one" in caplog.text) == (architecture in ("softcapped", "recurrent"))


async def test_shared_prompt_is_computed_once_and_finished_replies_not_at_all(files, passes):
    async with running(files) as engine:
        passes.clear()
        await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(n, seed=n)) for n in (1, 2, 3, 4)))
    assert passes == [len(TOKENS), 3, 2, 1]


async def test_seed_gives_the_same_reply_alone_and_in_company(files):
    async with running(files) as engine:
        alone = await engine.sample(PROMPT, SamplingParams(12, seed=3))
        company = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(12, seed=n)) for n in range(8)))
    assert alone.tokens == company[3].tokens


async def test_running_reply_takes_new_weights_and_keeps_its_cache(files):
    adapters = {version: make_trainer(files, seed=version).snapshot() for version in (1, 2)}
    async with running(files) as engine:
        await engine.load(1, adapters[1])
        long = asyncio.ensure_future(engine.sample(PROMPT, SamplingParams(200, 0)))
        await engine.sample(PROMPT, SamplingParams(3))
        await engine.load(2, adapters[2])
        reply = await long
    assert reply.versions == sorted(reply.versions)
    assert set(reply.versions) == {1, 2}

    models = {version: reference_model(files, adapter) for version, adapter in adapters.items()}
    first = models[1](torch.tensor([TOKENS + reply.tokens[: reply.versions.count(1) - 1]]), use_cache=True)
    name = "cache" if "cache" in first else "past_key_values"
    second = models[2](torch.tensor([reply.tokens[reply.versions.count(1) - 1 : -1]]), **{name: first[name]})
    logits = torch.cat([first.logits[0, len(TOKENS) - 1 :], second.logits[0]])
    expected = torch.log_softmax(logits, -1)[range(len(reply.tokens)), reply.tokens]
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


async def test_cache_stops_growing_once_it_holds_the_largest_batch_and_its_spare(files, monkeypatch):
    monkeypatch.setattr(caches, "_SPARE_TOKENS", 10)
    async with running(files) as engine:
        for round in range(10):
            prompt = ModelInput.from_ints([round + 2] * 20)
            await asyncio.gather(*(engine.sample(prompt, SamplingParams(5, seed=n)) for n in range(4)))
        assert len(engine._cache._idle) == len(engine._cache._users) <= 20 + 4 * 4 + 10


async def test_next_turn_finds_its_history_but_not_under_other_weights(files, passes):
    async with running(files) as engine:
        reply = await engine.sample(PROMPT, SamplingParams(3, seed=0))
        longer = ModelInput.from_ints([*TOKENS, *reply.tokens, 7, 8])
        passes.clear()
        await engine.sample(longer, SamplingParams(1))
        await engine.load(1, make_trainer(files).snapshot())
        await engine.sample(longer, SamplingParams(1))
    assert passes == [3, longer.length]


@pytest.mark.parametrize("spare", [0, 6])
async def test_reused_slots_never_serve_another_context(files, monkeypatch, spare):
    monkeypatch.setattr(caches, "_SPARE_TOKENS", spare)
    adapter, chance = make_trainer(files).snapshot(), random.Random(0)
    models = {BASE_VERSION: reference_model(files), 1: reference_model(files, adapter)}

    async def ask(engine):
        for _ in range(40):
            prompt, version = chance.choices([5, 6], k=chance.randint(1, 7)), chance.choice(list(models))
            reply = await engine.sample(ModelInput.from_ints(prompt), SamplingParams(chance.randint(1, 3)), version)
            assert gap(models[version], prompt, reply) < 1e-4

    async with running(files) as engine:
        await engine.load(1, adapter)
        await asyncio.gather(*(ask(engine) for _ in range(3)))


def test_draws_fall_where_a_plain_running_sum_puts_them():
    chances = torch.zeros(2, 700)
    chances[0, [3, 255, 256, 600, 698]], chances[1] = torch.tensor([0.125, 0.25, 0.125, 0.25, 0.25]), 1 / 700
    uniform = [0.0, 0.125, 0.374, 0.375, 0.5, 0.99, 1 - 2**-53]
    assert invert(chances, torch.zeros(7, dtype=int), uniform).tolist() == [3, 255, 255, 256, 600, 698, 698]
    assert invert(chances, torch.ones(700, dtype=int), [(n + 0.5) / 700 for n in range(700)]).tolist() == [*range(700)]
