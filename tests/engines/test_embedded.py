import asyncio
from contextlib import asynccontextmanager

import pytest
import torch

from asyncrl.engines.embedded import EmbeddedEngine, attention, caches
from asyncrl.types import ModelInput, SamplingParams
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
    sizes, forward = [], attention.forward
    monkeypatch.setattr(attention, "forward", lambda *args: sizes.append(len(args[-1])) or forward(*args))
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


async def test_cache_stops_growing_once_it_holds_the_largest_batch(files):
    async with running(files) as engine:
        for round in range(10):
            prompt = ModelInput.from_ints([round + 2] * 20)
            await asyncio.gather(*(engine.sample(prompt, SamplingParams(5, seed=n)) for n in range(4)))
        assert len(engine._cache._free) == len(engine._cache._users) <= 20 + 4 * 4
