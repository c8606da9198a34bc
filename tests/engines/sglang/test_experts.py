"""Tests a mixture of experts on a real server. Triton's interpreter runs SGLang's kernels, so replies are short.

The model is a GLM-4.5, whose first layer is dense and whose second has routed and shared experts.
"""

import asyncio

import numpy as np
import peft
import pytest
import torch

from asyncrl.engines.sglang.client import Client, Unavailable
from asyncrl.engines.sglang.flags import command_line
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.types import BASE_VERSION, ModelInput, SamplingParams
from asyncrl.weights.adapter import write_peft_folder
from benchmarks.harness.families import published_model
from benchmarks.harness.runs import Project, until
from benchmarks.harness.tiny import make_trainer
from tests.engines.contract import PROMPT, TOKENS, gap, greedy
from tests.engines.sglang.servers import ADMIN_KEY, running_engine, running_server

pytestmark = pytest.mark.sglang


@pytest.fixture(scope="module")
def files(served_files):
    # With LoRA, and only without CUDA, SGLang applies the scaling factor twice.
    return served_files("glm4_moe", routed_scaling_factor=1.0, n_routed_experts=4, n_group=1)


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    """A server with the flags that a worker would give its own."""
    folder = tmp_path_factory.mktemp("server")
    config = Project(folder, files.name).load("dtype=float32", "max_lag=0")
    command = command_line(config, files, ServedAdapter(files, config.lora, config.dtype))
    flags = " ".join([*command[command.index("--dtype") :], "--admin-api-key", ADMIN_KEY])
    with running_server(files.name, folder, flags) as api:
        yield api


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    return f"rollout.url={server.url}"


@pytest.fixture(scope="module")
def adapters(files):
    return {version: make_trainer(files, seed=version, spread=0.3).snapshot() for version in (1, 2)}


@pytest.fixture(scope="module")
def models(files, adapters, tmp_path_factory):
    """Each version as plain peft loads it."""
    models = {BASE_VERSION: published_model(files.name)}
    for version, adapter in adapters.items():
        folder = tmp_path_factory.mktemp("adapter")
        write_peft_folder(folder, adapter, make_trainer(files).peft_config)
        models[version] = peft.PeftModel.from_pretrained(published_model(files.name), folder).eval()
    return models


def reference_routes(model, tokens):
    """Returns the experts that transformers' routers choose for each token but the last."""
    choices = []
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    hooks = [router.register_forward_hook(lambda _, inputs, output: choices.append(output[2])) for router in routers]
    model(input_ids=torch.tensor([tokens[:-1]]))
    for hook in hooks:
        hook.remove()
    return torch.stack(choices, dim=1).sort().values.tolist()


async def test_versions_in_one_batch_have_the_logprobs_and_routes_of_peft(project, files, url, adapters, models):
    async with running_engine(project, files, url) as engine:
        for version, adapter in adapters.items():
            await engine.load(version, adapter)
        replies = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(5, 0.7), version) for version in models))

    for version, reply in zip(models, replies, strict=True):
        assert [other for other, model in models.items() if gap(model, TOKENS, reply, 0.7) < 1e-4] == [version]
        assert reply.routes.dtype == np.int16
        assert reply.routes.tolist() == reference_routes(models[version], TOKENS + reply.tokens)


async def test_cached_prefix_has_its_routes(project, files, url, adapters, models, generations):
    async with running_engine(project, files, url) as engine:
        await engine.load(1, adapters[1])
        first = await engine.sample(PROMPT, SamplingParams(2))
        history = [*TOKENS, *first.tokens, 7, 8]
        second = await engine.sample(ModelInput.from_ints(history), SamplingParams(2))
    assert generations[-1]["cached_tokens"] >= len(TOKENS)
    assert second.routes.tolist() == reference_routes(models[1], history + second.tokens)


async def test_each_segment_keeps_the_routes_of_its_version(project, files, url, adapters, models, generations):
    async with running_engine(project, files, url, "rollout.sglang.segment_tokens=2") as engine:
        await engine.load(1, adapters[1])
        generations.clear()
        sampling = asyncio.ensure_future(engine.sample(PROMPT, greedy(8)))
        await until(lambda: generations)
        await engine.load(2, adapters[2])
        reply = await sampling

    assert set(reply.versions) == {1, 2}
    routes = {version: reference_routes(models[version], TOKENS + reply.tokens) for version in (1, 2)}
    versions = [1] * (len(TOKENS) - 1) + reply.versions  # A token's routes lead to the next token.
    assert reply.routes.tolist() == [routes[version][position] for position, version in enumerate(versions)]


async def test_segment_that_is_sent_again_adds_its_routes_once(project, files, url, models, monkeypatch):
    call = Client.call
    is_lost = iter([False, True])

    async def lossy_call(self, route, *arguments, **options):
        answer = await call(self, route, *arguments, **options)
        if route == "/generate" and next(is_lost, False):
            raise Unavailable("the answer was lost")
        return answer

    async with running_engine(project, files, url, "rollout.sglang.segment_tokens=2") as engine:
        monkeypatch.setattr(Client, "call", lossy_call)
        reply = await engine.sample(PROMPT, greedy(5))
        assert engine.retries == 1
    assert reply.routes.tolist() == reference_routes(models[BASE_VERSION], TOKENS + reply.tokens)


async def test_reply_that_is_cut_at_a_stop_string_has_no_later_routes(project, files, url, models, generations):
    """The string spans two segments, so the server does not see it and samples on."""
    async with running_engine(project, files, url) as engine:
        whole = await engine.sample(PROMPT, greedy(12))
        texts = {end: files.tokenizer.decode(whole.tokens[end - 1 : end + 1]) for end in range(2, 11)}
        engine.segment_tokens = next(end for end, text in texts.items() if text.isascii())
        reply = await engine.sample(PROMPT, greedy(12, stop=[texts[engine.segment_tokens]]))

    assert reply.tokens == whole.tokens[: engine.segment_tokens + 1]
    assert generations[-1]["completion_tokens"] > 1
    assert reply.routes.tolist() == reference_routes(models[BASE_VERSION], TOKENS + reply.tokens)
