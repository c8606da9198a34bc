"""The sampler and the trainer, beside transformers' own forward pass on the processor's own inputs."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import torch

from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.engines.embedded.caches import PlainCache
from asyncrl.models import vision
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.training.data import weighted_datum
from asyncrl.training.supervised import CROSS_ENTROPY
from asyncrl.types import EncodedTextChunk, ImageChunk, ModelInput, SamplingParams
from benchmarks.harness import tiny
from tests.tiny_vision import noise_image, reference, reference_inputs, reference_logprobs, user_message

FAMILIES = ["idefics3", "smolvlm", "llava", "qwen2_5_vl", "qwen3_vl"]
SAID = {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]}
CHATS = [
    [user_message(noise_image(1), "What is it?")],
    [user_message(noise_image(2), "What is it?")],  # the same tokens
    [user_message("Compare ", noise_image(1), noise_image(1), " with ", noise_image(3, (16, 40)))],
    [user_message(noise_image(1), "What is it?"), SAID, user_message("And ", noise_image(2), "?")],
]
REPLIES = [[40, 41, 42], [40, 50]]


@asynccontextmanager
async def serving(files, trainer=None):
    engine = EmbeddedEngine(files, "float32", tiny.CPU, tiny.LORA, 16)
    if trainer:
        await engine.load(1, trainer.snapshot())
    running = asyncio.create_task(engine.run())
    yield engine
    running.cancel()


def data_of(files):
    prompts = [Renderer.of(files).build_generation_prompt(chat).to_ints() for chat in CHATS]
    return [
        weighted_datum(prompt + reply, [0] * len(prompt) + [1] * len(reply)) for prompt in prompts for reply in REPLIES
    ]


@pytest.fixture
def encodings(monkeypatch):
    encoded, encode = [], vision.VisionEncoder._encode
    monkeypatch.setattr(
        vision.VisionEncoder, "_encode", lambda self, image: encoded.append(image.digest) or encode(self, image)
    )
    return encoded


@pytest.mark.parametrize("pack_tokens", [4096, 16])
@pytest.mark.parametrize("family", FAMILIES)
def test_trainer_has_the_models_own_logprobs_and_gradients(vision_files, family, pack_tokens, encodings):
    trainer = tiny.make_trainer(files := vision_files(family), pack_tokens=pack_tokens)
    model, data = reference(files, trainer), data_of(files)
    expected = [reference_logprobs(model, reference_inputs(files, chat), reply) for chat in CHATS for reply in REPLIES]
    (-torch.cat(expected).sum()).backward()

    trainer.forward(data)
    found = trainer.forward_backward(data, CROSS_ENTROPY, 1.0).logprobs_D

    assert (expected[0] - expected[2]).abs().max() > 0.01
    for ours, theirs in zip(found, expected, strict=True):
        assert ours[-len(theirs) :] == pytest.approx(theirs.tolist(), abs=1e-4)
    gradients = {name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert gradients.keys() == trainer.parameters.keys()
    for name, parameter in trainer.parameters.items():
        assert "language_model" in name or "text_model" in name
        assert (parameter.grad - gradients[name]).norm() < 1e-3 * gradients[name].norm()
    assert len(encodings) == 3


@pytest.mark.parametrize(("family", "is_plain"), [*((each, False) for each in FAMILIES), ("idefics3", True)])
async def test_engine_samples_the_models_own_logprobs(vision_files, family, is_plain, encodings):
    trainer = tiny.make_trainer(files := vision_files(family))
    model, prompts = reference(files, trainer), [Renderer.of(files).build_generation_prompt(chat) for chat in CHATS]
    async with serving(files, trainer) as engine:
        if is_plain:
            engine._cache = PlainCache(engine._base_model)
        for _ in range(2):  # the second time from the cache
            asked = [engine.sample(each, SamplingParams(4, 0.0)) for each in prompts for _ in range(2)]
            for chat, prompt, reply in zip(CHATS, prompts, (await asyncio.gather(*asked))[::2], strict=True):
                # transformers would take a sampled placeholder for an image.
                tokens = reply.tokens[: [*reply.tokens, files.config.image_token_id].index(files.config.image_token_id)]
                expected = reference_logprobs(model, reference_inputs(files, chat), tokens).tolist()
                assert reply.logprobs[: len(tokens)] == pytest.approx(expected, abs=1e-4)
                read = await engine.logprobs(prompt.append(EncodedTextChunk(reply.tokens)), 1)
                assert read[-len(reply.tokens) :] == pytest.approx(reply.logprobs, abs=1e-4)
    assert len(encodings) == 3


def test_same_tokens_with_other_images_share_nothing_from_the_image_on(vision_files):
    trainer, (first, _, second, *_) = tiny.make_trainer(files := vision_files()), data_of(files)
    before = first.model_input.chunks[0].length

    apart = trainer.forward_backward([first, second], CROSS_ENTROPY, 1.0).computed_tokens
    together = trainer.forward_backward([first, first], CROSS_ENTROPY, 1.0).computed_tokens

    assert (apart, together) == (2 * first.model_input.length - before, first.model_input.length)


def test_encoded_images_are_kept_within_a_bound(vision_files, monkeypatch):
    trainer, data = tiny.make_trainer(files := vision_files("qwen3_vl")), data_of(files)
    monkeypatch.setattr(vision, "_CACHE_BYTES", 1)
    found = trainer.forward(data)
    assert len(trainer._base_model.vision._cache) == 1
    monkeypatch.undo()
    assert [each.tolist() for each in found] == [each.tolist() for each in trainer.forward(data)]


async def test_bad_image_fails_its_request_and_not_the_engine(vision_files):
    def prompt(*image):
        return ModelInput([EncodedTextChunk([5]), ImageChunk(*image), EncodedTextChunk([6])])

    async with serving(vision_files()) as engine:
        with pytest.raises(ProblemError, match="an image is damaged"):
            await engine.sample(prompt(noise_image(1)[:200]), SamplingParams(1))
        with pytest.raises(ProblemError, match="expected_tokens = 3, and this model makes"):
            await engine.sample(prompt(noise_image(1), "png", 3), SamplingParams(1))
        assert (await engine.sample(prompt(noise_image(1)), SamplingParams(1))).tokens


def test_model_whose_images_attend_both_ways_is_refused_them_and_still_trains_on_text(vision_files, monkeypatch):
    trainer = tiny.make_trainer(files := vision_files("gemma3"))
    found = trainer.forward([weighted_datum([5, 6, 7, 8], [0, 0, 1, 1])])[0][1:]
    expected = tiny.reference_logprobs(reference(files, trainer), [5, 6], [7, 8])
    assert found == pytest.approx(expected.tolist(), abs=1e-4)
    with pytest.raises(ProblemError, match="attend in both directions"):
        files.images.measured(noise_image(1))
    monkeypatch.setattr(files.images, "measured", lambda image: image)  # as a family that gives no such sign
    with pytest.raises(ProblemError, match="reach its language model through attention_mask"):
        trainer._base_model.vision.encoded(ImageChunk(noise_image(1)))


def test_image_args_reach_the_processor(vision_files, files):
    name = vision_files().name
    assert ModelFiles(name, None, {"do_image_splitting": False}).images.measured(noise_image(1)).length == 4 + 3
    assert ModelFiles(name).images.measured(noise_image(1)).length > 5 * 4
    with pytest.raises(UserError, match='Did you mean "do_image_splitting"'):
        ModelFiles(name, None, {"do_image_spliting": False})
    with pytest.raises(UserError, match="true or false"):
        ModelFiles(name, None, {"do_image_splitting": "False"})
    with pytest.raises(UserError, match="reads only text"):
        ModelFiles(files.name, None, {"do_image_splitting": False})
