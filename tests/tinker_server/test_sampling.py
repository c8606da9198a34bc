"""Sampling through the real SDK, against what transformers and peft compute."""

import pytest
import tinker
import torch

from asyncrl.config.schema import Lora
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.types import ImageChunk
from benchmarks.harness.runs import wait_until
from benchmarks.harness.tinker_server import TinkerServer
from benchmarks.harness.tiny import END, reference_logprobs, reference_model, save_model
from tests import tiny_vision
from tests.engines.sglang.servers import SERVE, disabled_models
from tests.tinker_server.data import PROMPT, REPLY, make_datum, train, weights_of

WHOLE = tinker.ModelInput.from_ints(PROMPT + REPLY)
ONE_TOKEN = tinker.SamplingParams(max_tokens=1)


def require_reference_scores(sampler, model):
    """Checks a sampler's replies, and all that it can say of a prompt."""
    params = tinker.SamplingParams(max_tokens=4, temperature=0.7)
    for sequence in sampler.sample(tinker.ModelInput.from_ints(PROMPT), 2, params).result().sequences:
        expected = reference_logprobs(model, PROMPT, sequence.tokens, 0.7)
        assert sequence.logprobs == pytest.approx(expected.tolist(), abs=1e-3)

    tokens = PROMPT + REPLY
    expected_T_V = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(1).detach()
    first, *rest = sampler.compute_logprobs(WHOLE).result()
    assert first is None
    assert rest == pytest.approx(expected_T_V[range(5), tokens[1:]].tolist(), abs=1e-3)
    assert sampler.compute_logprobs(WHOLE, prompt_logprobs_last_n=2).result()[:4] == [None] * 4

    first, *rest = sampler.sample(WHOLE, 1, ONE_TOKEN, True, topk_prompt_logprobs=3).result().topk_prompt_logprobs
    top = expected_T_V.topk(3)
    assert first is None
    assert [[token for token, _ in row] for row in rest] == top.indices.tolist()
    torch.testing.assert_close(torch.tensor(rest)[..., 1], top.values, atol=1e-3, rtol=0)

    targets_T_K = torch.tensor([[-1, -1], [40, -1], [-1, -1], [41, 40], [-1, 0]])
    expected_T_K = expected_T_V.gather(1, targets_T_K.clamp(min=0)) * (targets_T_K >= 0)
    for table in (tinker.TensorData.from_torch(targets_T_K), tinker.TensorData.from_torch_sparse(targets_T_K, -1)):
        response = sampler.sample(WHOLE, 1, ONE_TOKEN, target_prompt_logprobs=table).result()
        torch.testing.assert_close(response.target_prompt_logprobs.to_torch(), expected_T_K, atol=1e-3, rtol=0)


def require_each_kind_of_sampler(server, files):
    with server.service_client() as service:
        samplers = [(service.create_sampling_client(base_model=files.name).result(), reference_model(files))]
        for rank, train_mlp in ((8, True), (4, False)):
            client = service.create_lora_training_client(files.name, rank=rank, train_mlp=train_mlp).result()
            train(client)
            model = reference_model(files, weights_of(client, server), Lora(rank=rank))
            path = client.save_weights_for_sampler("first").result().path
            samplers.append((client.save_weights_and_get_sampling_client().result(), model))
            samplers.append((service.create_sampling_client(model_path=path).result(), model))
            train(client)
            client.save_weights_and_get_sampling_client().result()
        for sampler, model in samplers:
            require_reference_scores(sampler, model)

        endless = tinker.SamplingParams(max_tokens=200, stop=[])
        replies = [each.tokens for each in samplers[0][0].sample(WHOLE, 24, endless).result().sequences]
        assert {len(tokens) for tokens in replies} == {200}
        assert any(END in tokens for tokens in replies)


def test_each_kind_of_sampler_keeps_its_own_weights(server, files):
    require_each_kind_of_sampler(server, files)


@pytest.mark.sglang
def test_each_kind_of_sampler_keeps_its_own_weights_on_sglang(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_DISABLED_MODEL_ARCHS", disabled_models(["llama"]))
    files = ModelFiles(str(save_model(tmp_path / "model", hidden_size=128, intermediate_size=128)))
    engine = ["rollout.engine=sglang", f"rollout.sglang.command={SERVE}", "tinker.max_rank=8"]
    with TinkerServer(tmp_path, files.name, *engine) as server:
        require_each_kind_of_sampler(server, files)


def test_sequence_that_fills_the_context_can_be_scored(service, files):
    sampler = service.create_sampling_client(base_model="tiny").result()
    assert len(sampler.compute_logprobs(tinker.ModelInput.from_ints([5] * files.context)).result()) == files.context


def test_replies_have_a_ratio_of_one_at_the_temperature_that_the_loss_is_given(client):
    sampler = client.save_weights_and_get_sampling_client().result()
    params = tinker.SamplingParams(max_tokens=5, temperature=0.5, stop=[])
    (reply,) = sampler.sample(tinker.ModelInput.from_ints(PROMPT), 1, params).result().sequences
    data = [make_datum(reply.tokens, logprobs=reply.logprobs, advantages=[1.0] * 5)]
    output = client.forward_backward(data, "importance_sampling", {"temperature": 0.5}).result()
    assert output.metrics["loss:sum"] == pytest.approx(-5, abs=1e-3)


def test_inflight_sampler_moves_on_to_newer_weights(client):
    sampler = client.save_weights_and_get_sampling_client(kind="inflight").result()
    before = sampler.compute_logprobs(WHOLE).result()
    train(client)
    newer = client.save_weights_and_get_sampling_client(kind="inflight").result()
    assert before != sampler.compute_logprobs(WHOLE).result() == newer.compute_logprobs(WHOLE).result()


def test_snapshots_in_use_stay_and_the_others_are_freed(server, client):
    reference = client.save_weights_and_get_sampling_client().result()
    forgotten = client.save_weights_and_get_sampling_client().result()
    expected = reference.compute_logprobs(WHOLE).result()
    for _ in range(6):
        train(client)
        client.save_weights_and_get_sampling_client().result().compute_logprobs(WHOLE).result()
        assert reference.compute_logprobs(WHOLE).result() == expected
    with pytest.raises(tinker.NotFoundError, match="max_snapshots"):
        forgotten.compute_logprobs(WHOLE).result()
    wait_until(lambda: len(list(server.checkpoints.glob(".scratch/*"))) == 3, 10)


def test_sampler_of_a_checkpoint_never_takes_the_weights_that_overwrote_it(service, client):
    sampler = service.create_sampling_client(client.save_weights_for_sampler("same").result().path).result()
    train(client)
    client.save_weights_for_sampler("same").result()
    with pytest.raises(tinker.RequestFailedError, match="overwritten"):
        sampler.compute_logprobs(WHOLE).result()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"prompt": tinker.ModelInput.from_ints([9999])}, "vocabulary"),
        ({"prompt": tinker.ModelInput.from_ints([5] * 300)}, "context"),
        ({"prompt": tinker.ModelInput.empty()}, "empty"),
        ({"prompt": tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"no", format="png")])}, "only text"),
        ({"sampling_params": tinker.SamplingParams(temperature=-1)}, "temperature"),
        ({"sampling_params": tinker.SamplingParams(stop=[9999])}, "stop token"),
        ({"num_samples": 10_000}, "max_sequences"),
        ({"topk_sample_logprobs": 2}, "topk_prompt_logprobs"),
    ],
)
def test_bad_request_is_refused_and_the_engine_goes_on(service, options, named):
    sampler = service.create_sampling_client(base_model="tiny").result()
    good = {"prompt": WHOLE, "num_samples": 1, "sampling_params": ONE_TOKEN}
    with pytest.raises(tinker.TinkerError, match=named):
        sampler.sample(**good | options).result(60)
    assert len(sampler.sample(**good).result().sequences) == 1


def test_images_are_trained_on_and_sampled_from_and_a_teacher_is_only_sampled(tmp_path, vision_files, files):
    vision = vision_files()
    messages = [tiny_vision.user_message(tiny_vision.noise_image(0), "ab")]
    inputs = tiny_vision.reference_inputs(vision, messages)
    expected = tiny_vision.reference_logprobs(tiny_vision.reference(vision), inputs, REPLY).tolist()
    chunks = [
        tinker.types.ImageChunk(data=chunk.data, format="png", expected_tokens=chunk.length)
        if isinstance(chunk, ImageChunk)
        else tinker.EncodedTextChunk(tokens=chunk.tokens)
        for chunk in Renderer.of(vision).build_generation_prompt(messages).chunks
    ]
    prompt = tinker.ModelInput(chunks=chunks)
    zeros = [0] * (prompt.length - 1)
    datum = tinker.Datum(
        model_input=prompt.append(tinker.EncodedTextChunk(tokens=REPLY[:-1])),
        loss_fn_inputs={"target_tokens": zeros + REPLY, "weights": [*map(float, zeros), 1.0, 1.0, 1.0]},
    )
    with (
        TinkerServer(tmp_path, vision.name, f"tinker.teachers=['{files.name}']") as server,
        server.service_client() as service,
    ):
        client = service.create_lora_training_client(vision.name, rank=4).result()
        loss = client.forward_backward([datum], "cross_entropy").result().metrics["loss:sum"]
        assert loss == pytest.approx(-sum(expected), abs=1e-3)
        sampler = client.save_weights_and_get_sampling_client().result()
        logprobs = sampler.compute_logprobs(prompt.append(tinker.EncodedTextChunk(tokens=REPLY))).result()
        assert logprobs[-3:] == pytest.approx(expected, abs=1e-3)

        require_reference_scores(service.create_sampling_client(base_model=files.name).result(), reference_model(files))
        with pytest.raises(tinker.BadRequestError, match="is a teacher"):
            service.create_lora_training_client(files.name).result()
