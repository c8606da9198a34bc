"""Compares the engine and the trainer with transformers' own forward pass on the processor's own inputs."""

import asyncio
from contextlib import asynccontextmanager
from itertools import product, takewhile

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

FAMILIES = ["idefics3", "smolvlm", "llava", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]}
CHATS = [
    [user_message(noise_image(1), "What is it?")],
    [user_message(noise_image(2), "What is it?")],  # This has the first chat's tokens, with another image.
    [user_message("Compare ", noise_image(1), noise_image(1), " with ", noise_image(3, (16, 40)))],
    [user_message(noise_image(1), "What is it?"), ANSWER, user_message("And ", noise_image(2), "?")],
]
DISTINCT_IMAGES = 3
REPLIES = [[40, 41, 42], [40, 50]]


@asynccontextmanager
async def serving(files, trainer=None):
    engine = EmbeddedEngine(files, "float32", tiny.CPU, tiny.LORA, 16)
    if trainer:
        await engine.load(1, trainer.snapshot())
    running = asyncio.create_task(engine.run())
    yield engine
    running.cancel()


def prompts_of(files):
    renderer = Renderer.of(files)
    return [renderer.build_generation_prompt(chat) for chat in CHATS]


def data_of(files):
    """Returns a datum for each chat with each reply."""
    data = []
    for prompt, reply in product(prompts_of(files), REPLIES):
        weights = [0] * prompt.length + [1] * len(reply)
        data.append(weighted_datum(prompt.to_ints() + reply, weights))
    return data


@pytest.fixture
def encoded_images(monkeypatch):
    """A list that gets an image's digest each time that the vision encoder runs on it."""
    digests = []
    encode = vision.VisionEncoder._encode

    def record_and_encode(encoder, image):
        digests.append(image.digest)
        return encode(encoder, image)

    monkeypatch.setattr(vision.VisionEncoder, "_encode", record_and_encode)
    return digests


@pytest.mark.parametrize("pack_tokens", [4096, 16])
@pytest.mark.parametrize("family", FAMILIES)
def test_trainer_has_the_models_own_logprobs_and_gradients(vision_files, family, pack_tokens, encoded_images):
    files = vision_files(family)
    trainer = tiny.make_trainer(files, pack_tokens=pack_tokens)
    model = reference(files, trainer)
    data = data_of(files)
    expected_D = []
    for chat, reply in product(CHATS, REPLIES):
        expected_D.append(reference_logprobs(model, reference_inputs(files, chat), reply))
    assert (expected_D[0] - expected_D[2]).abs().max() > 0.01  # These two differ only in their image.
    loss = -torch.cat(expected_D).sum()
    loss.backward()

    trainer.forward(data)
    logprobs_D = trainer.forward_backward(data, CROSS_ENTROPY, 1.0).logprobs_D

    for logprobs, expected in zip(logprobs_D, expected_D, strict=True):
        assert logprobs[-len(expected) :] == pytest.approx(expected.tolist(), abs=1e-4)
    gradients = {name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert gradients.keys() == trainer.parameters.keys()
    for name, parameter in trainer.parameters.items():
        assert "language_model" in name or "text_model" in name
        assert (parameter.grad - gradients[name]).norm() < 1e-3 * gradients[name].norm()
    assert len(encoded_images) == DISTINCT_IMAGES


def before_any_image_token(tokens, files):
    """Cuts a completion at a sampled image placeholder, which transformers would take for an image."""
    return list(takewhile(lambda token: token != files.config.image_token_id, tokens))


@pytest.mark.parametrize(("family", "has_plain_cache"), [*((family, False) for family in FAMILIES), ("idefics3", True)])
async def test_engine_samples_the_models_own_logprobs(vision_files, family, has_plain_cache, encoded_images):
    files = vision_files(family)
    trainer = tiny.make_trainer(files)
    model = reference(files, trainer)
    prompts = prompts_of(files)
    async with serving(files, trainer) as engine:
        if has_plain_cache:
            engine._cache = PlainCache(engine._base_model)
        for _ in range(2):  # The second round is served from the cache.
            # Each prompt is requested twice at once, as in a group.
            requests = [engine.sample(prompt, SamplingParams(4, 0.0)) for prompt in prompts for _ in range(2)]
            completions = await asyncio.gather(*requests)
            for chat, prompt, completion in zip(CHATS, prompts, completions[::2], strict=True):
                tokens = before_any_image_token(completion.tokens, files)
                expected = reference_logprobs(model, reference_inputs(files, chat), tokens)
                assert completion.logprobs[: len(tokens)] == pytest.approx(expected.tolist(), abs=1e-4)

                sequence = prompt.append(EncodedTextChunk(completion.tokens))
                recomputed = await engine.logprobs(sequence, 1)
                assert recomputed[-len(completion.tokens) :] == pytest.approx(completion.logprobs, abs=1e-4)
    assert len(encoded_images) == DISTINCT_IMAGES


def test_same_tokens_with_other_images_share_nothing_from_the_image_on(vision_files):
    files = vision_files()
    trainer = tiny.make_trainer(files)
    datum, _, with_other_image, *_ = data_of(files)
    length = datum.model_input.length
    tokens_before_image = datum.model_input.chunks[0].length

    different = trainer.forward_backward([datum, with_other_image], CROSS_ENTROPY, 1.0)
    identical = trainer.forward_backward([datum, datum], CROSS_ENTROPY, 1.0)

    assert different.computed_tokens == 2 * length - tokens_before_image
    assert identical.computed_tokens == length


def test_bound_on_the_cache_of_encoded_images_holds_and_changes_no_logprob(vision_files, monkeypatch):
    files = vision_files("qwen3_vl")
    trainer = tiny.make_trainer(files)
    data = data_of(files)
    with monkeypatch.context() as patch:
        patch.setattr(vision, "_CACHE_BYTES", 1)
        bounded_D = trainer.forward(data)
    assert len(trainer._base_model.vision._cache) == 1

    unbounded_D = trainer.forward(data)
    for bounded, unbounded in zip(bounded_D, unbounded_D, strict=True):
        assert bounded.tolist() == unbounded.tolist()


@pytest.mark.parametrize(
    ("image", "cause"),
    [(ImageChunk(noise_image(1)[:200]), "damaged"), (ImageChunk(noise_image(1), "png", 3), "expected_tokens = 3")],
    ids=["damaged", "wrong length"],
)
async def test_bad_image_fails_its_request_and_not_the_engine(vision_files, image, cause):
    def prompt_with(chunk):
        return ModelInput([EncodedTextChunk([5]), chunk, EncodedTextChunk([6])])

    good_image = ImageChunk(noise_image(1))
    async with serving(vision_files()) as engine:
        with pytest.raises(ProblemError, match=cause):
            await engine.sample(prompt_with(image), SamplingParams(1))
        completion = await engine.sample(prompt_with(good_image), SamplingParams(1))
    assert completion.tokens


def test_model_with_bidirectional_image_attention_trains_on_text(vision_files):
    files = vision_files("gemma3")
    trainer = tiny.make_trainer(files)
    (logprobs,) = trainer.forward([weighted_datum([5, 6, 7, 8], [0, 0, 1, 1])])
    expected = tiny.reference_logprobs(reference(files, trainer), [5, 6], [7, 8])
    assert logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)


def test_model_with_bidirectional_image_attention_is_refused_images(vision_files):
    with pytest.raises(ProblemError, match="both directions"):
        vision_files("gemma3").images.measured(noise_image(1))


def test_encoder_detects_bidirectional_attention_that_the_processor_does_not_reveal(vision_files, monkeypatch):
    files = vision_files("gemma3")
    trainer = tiny.make_trainer(files)
    monkeypatch.setattr(files.images, "measured", lambda image: image)
    with pytest.raises(ProblemError, match="attention_mask"):
        trainer._base_model.vision.encoded(ImageChunk(noise_image(1)))


def test_image_args_reach_the_processor(vision_files):
    name = vision_files().name
    unsplit = ModelFiles(name, None, {"do_image_splitting": False})
    assert unsplit.images.measured(noise_image(1)).length == 4 + 3
    assert ModelFiles(name).images.measured(noise_image(1)).length > 5 * 4


@pytest.mark.parametrize(
    ("image_args", "named"),
    [({"do_image_spliting": False}, '"do_image_splitting"'), ({"do_image_splitting": "False"}, "true or false")],
)
def test_misspelt_or_mistyped_image_arg_is_refused(vision_files, image_args, named):
    with pytest.raises(UserError, match=named):
        ModelFiles(vision_files().name, None, image_args)


def test_text_model_is_refused_image_args(files):
    with pytest.raises(UserError, match="only text"):
        ModelFiles(files.name, None, {"do_image_splitting": False})
