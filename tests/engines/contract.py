"""What every engine promises. A subclass supplies the fixtures `engine` (running, in float32) and `files`."""

import asyncio
from collections import Counter

import pytest
import safetensors.torch
import torch

from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import BASE_VERSION, LogprobQuery, ModelInput, SamplingParams
from asyncrl.weights.adapter import Adapter
from tests.tiny import END, make_trainer, reference_logprobs, reference_model

TOKENS = [0, *range(40, 70)]
PROMPT = ModelInput.from_ints(TOKENS)


def gap(model, prompt, reply, temperature=1.0):
    expected = reference_logprobs(model, prompt, reply.tokens, temperature)
    return (expected - torch.tensor(reply.logprobs)).abs().max().item()


class EngineContract:
    @pytest.fixture
    def adapters(self, files):
        return {version: make_trainer(files, seed=version).snapshot() for version in (1, 2)}

    @pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
    async def test_logprobs_are_those_of_peft_at_the_temperature(self, engine, files, adapters, temperature):
        await engine.load(1, adapters[1])
        prompts = [TOKENS, TOKENS, TOKENS, TOKENS[:9], [*TOKENS[:9], 5, END, 6]]
        requests = [
            (ModelInput.from_ints(p), SamplingParams(8 + n, temperature, seed=n)) for n, p in enumerate(prompts)
        ]
        replies = await asyncio.gather(*(engine.sample(*request) for request in requests))
        model = reference_model(files, adapters[1])
        for prompt, reply in zip(prompts, replies, strict=True):
            assert gap(model, prompt, reply, temperature) < 1e-4
            assert reply.versions == [1] * len(reply.tokens)

    async def test_logprobs_of_given_tokens_are_those_of_the_version_even_if_they_are_cached(
        self, engine, files, adapters
    ):
        await engine.load(1, adapters[1])
        await engine.sample(PROMPT, SamplingParams(2), 1)
        for version in (1, BASE_VERSION):
            expected = reference_logprobs(reference_model(files, adapters.get(version)), TOKENS[:1], TOKENS[1:])
            assert await engine.logprobs(PROMPT, version) == pytest.approx(expected.tolist(), abs=1e-4)

    async def test_each_request_gets_the_weights_that_it_names_whatever_is_cached(self, engine, files, adapters):
        await engine.load(1, adapters[1])
        warming = asyncio.ensure_future(engine.sample(PROMPT, SamplingParams(40, 0), 1))
        await engine.sample(PROMPT, SamplingParams(1), 1)
        await engine.load(2, adapters[2])
        named = [None, 1, 2, BASE_VERSION]
        replies = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(8, 0), version) for version in named))
        await warming
        for version, reply in zip([2, 1, 2, BASE_VERSION], replies, strict=True):
            assert set(reply.versions) == {version}
            for other in (BASE_VERSION, 1, 2):
                assert (gap(reference_model(files, adapters.get(other)), TOKENS, reply) < 1e-4) == (other == version)

    async def test_samples_follow_the_whole_distribution_whatever_the_generation_config_says(self, engine, files):
        replies = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(1, 0.6, seed=n)) for n in range(400)))
        expected = torch.softmax(reference_model(files)(torch.tensor([TOKENS])).logits[0, -1] / 0.6, 0).detach()
        counts = Counter(reply.tokens[0] for reply in replies)
        ranked = expected.argsort(descending=True)
        for tokens in (ranked[:1], ranked[1:10], ranked[10:50], ranked[50:]):
            share = expected[tokens].sum().item()
            seen = sum(counts[token] for token in tokens.tolist()) / 400
            assert abs(seen - share) < 4 * (share * (1 - share) / 400) ** 0.5

    async def test_samples_of_one_prompt_differ(self, engine):
        replies = await asyncio.gather(*(engine.sample(PROMPT, SamplingParams(8, seed=n)) for n in range(4)))
        assert len({tuple(reply.tokens) for reply in replies}) == 4

    async def test_reply_keeps_its_stop_token_and_a_cut_one_is_given_none(self, engine):
        cut = await engine.sample(PROMPT, SamplingParams(6, 0))
        assert (len(cut.tokens), cut.stop_reason) == (6, "length")
        assert END not in cut.tokens
        for limit in (6, cut.tokens.index(cut.tokens[3]) + 1):  # also when it is the last that fits
            stopped = await engine.sample(PROMPT, SamplingParams(limit, 0, stop=[cut.tokens[3]]))
            assert (stopped.tokens, stopped.stop_reason) == (cut.tokens[: cut.tokens.index(cut.tokens[3]) + 1], "stop")

    async def test_stop_string_ends_a_reply_at_the_token_that_completes_it(self, engine, files):
        whole = await engine.sample(PROMPT, SamplingParams(40, 0))
        pairs = (files.tokenizer.decode(whole.tokens[at : at + 2]) for at in range(2, len(whole.tokens) - 2))
        stop = next(text for text in pairs if text.isascii())
        reply = await engine.sample(PROMPT, SamplingParams(40, 0, stop=[stop]))
        assert (reply.tokens, reply.stop_reason) == (whole.tokens[: len(reply.tokens)], "stop")
        assert stop in files.tokenizer.decode(reply.tokens)
        assert stop not in files.tokenizer.decode(reply.tokens[:-1])

    async def test_reply_is_cut_at_the_end_of_the_context(self, engine):
        reply = await engine.sample(ModelInput.from_ints([5] * (engine.context - 10)), SamplingParams(50, 0))
        assert (len(reply.tokens), reply.stop_reason) == (10, "length")

    @pytest.mark.parametrize(("tokens", "message"), [([], "empty"), ([5] * 256, "context"), ([999], "vocabulary")])
    async def test_impossible_prompt_fails_alone(self, engine, tokens, message):
        with pytest.raises(ProblemError, match=message):
            await engine.sample(ModelInput.from_ints(tokens), SamplingParams(4))
        assert (await engine.sample(PROMPT, SamplingParams(1))).tokens

    @pytest.mark.parametrize("fault", ["renamed", "missing", "layer missing", "extra", "reshaped", "empty"])
    async def test_adapter_that_does_not_fit_is_refused_and_does_no_harm(self, engine, adapters, fault):
        await engine.load(1, adapters[1])
        tensors = safetensors.torch.load(adapters[2].data)
        name = min(tensors)
        tensor = tensors.pop(name)
        match fault:
            case "renamed":
                tensors[name.replace("layers", "blocks")] = tensor
            case "layer missing":
                del tensors[name.replace("lora_A", "lora_B")]
            case "extra":
                tensors |= {name: tensor, "stray.weight": tensor.clone()}
            case "reshaped":
                tensors[name] = tensor[:, :-1].contiguous()
            case "empty":
                tensors = {}
        with pytest.raises(UserError, match="adapter"):
            await engine.load(2, Adapter(safetensors.torch.save(tensors)))
        assert (await engine.sample(PROMPT, SamplingParams(1))).versions == [1]

    async def test_cancelled_request_disturbs_no_other_and_its_version_can_be_unloaded(self, engine, files, adapters):
        await engine.load(1, adapters[1])
        doomed = asyncio.ensure_future(engine.sample(PROMPT, SamplingParams(100, 0), 1))
        await engine.sample(PROMPT, SamplingParams(1), 1)
        await engine.load(2, adapters[2])
        other = asyncio.ensure_future(engine.sample(PROMPT, SamplingParams(12, 0)))
        doomed.cancel()
        await asyncio.wait([doomed])
        await engine.unload(1)
        assert gap(reference_model(files, adapters[2]), TOKENS, await other) < 1e-4
        with pytest.raises(LookupError):
            await engine.sample(PROMPT, SamplingParams(1), 1)

    async def test_watched_tokens_have_the_base_models_logprobs_as_the_replys_first(self, engine, files, adapters):
        await engine.load(1, adapters[1])
        requests = [LogprobQuery(2, 0, watched=watched) for watched in ([70, 5, 200], [], [9])]
        replies = await asyncio.gather(*(engine.sample(PROMPT, each, BASE_VERSION) for each in requests))
        for request, reply in zip(requests, replies, strict=True):
            expected = [reference_logprobs(reference_model(files), TOKENS, [token]).item() for token in request.watched]
            assert list(reply.watched) == pytest.approx(expected, abs=1e-4)
