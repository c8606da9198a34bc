"""The clients, as a training loop of a user's own calls them."""

import asyncio
import gc
import sys
from pathlib import Path

import numpy as np
import pytest
import tinker
import torch

import asyncrl
from asyncrl import AdamParams, Datum, ModelInput, SamplingParams, ServiceClient, TensorData, UserError, types
from asyncrl.config.schema import Lora
from asyncrl.weights.adapter import read_peft_folder
from benchmarks.harness.runs import wait_until
from benchmarks.harness.tiny import reference_logprobs, reference_model
from tests.stage_project import CHATS

PROMPT = [5, 6, 7]
REPLY = [8, 9, 10]
REPLY_START = len(PROMPT) - 1  # The position whose target is the reply's first token.
ADAM = AdamParams(learning_rate=0.02)
LORA = Lora(rank=4)

# Each takes the learner's logprobs p, the sampler's q and the advantages A.
FORMULAS = {
    "importance_sampling": lambda p, q, A: -(p - q).exp() * A,
    "ppo": lambda p, q, A: -torch.min((p - q).exp() * A, (p - q).exp().clamp(0.8, 1.2) * A),
    "cispo": lambda p, q, A: -(p - q).exp().clamp(0, 4).detach() * p * A,
    "dro": lambda p, q, A: -p * A + 0.025 * (p - q) ** 2,
}
SAMPLER_LOGPROBS = [-5.0, -9.0, -6.0]
ADVANTAGES = [1.0, -2.0, 0.0]


@pytest.fixture
def service(tmp_path):
    with ServiceClient(run_dir=tmp_path, dtype="float32") as service:
        yield service


@pytest.fixture
def client(service, files):
    return service.create_lora_training_client(base_model=files.name, rank=4, seed=0).result()


def make_datum(reply=REPLY, **reply_inputs):
    """Returns a datum with the given loss inputs on its reply, by default weights of 1, and zeros on its prompt."""
    tokens = PROMPT + reply
    reply_inputs = reply_inputs or {"weights": [1.0] * len(reply)}
    inputs = {name: [0.0] * REPLY_START + values for name, values in reply_inputs.items()}
    return Datum(ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:], **inputs})


def train(client, steps=1):
    for _ in range(steps):
        client.forward_backward([make_datum()], "cross_entropy")
        client.optim_step(ADAM)


def current_weights(client):
    return read_peft_folder(Path(client.save_weights_for_sampler("now").result().path))


def gradient(client):
    with client._adapter._shared.turn(client._adapter._number) as trainer:
        return torch.cat([parameter.grad.flatten() for parameter in trainer.parameters.values()])


@pytest.mark.parametrize("name", FORMULAS)
def test_named_loss_is_the_sum_of_its_formula(client, files, name):
    train(client)
    logprobs = reference_logprobs(reference_model(files, current_weights(client), LORA), PROMPT, REPLY)
    expected = FORMULAS[name](logprobs, torch.tensor(SAMPLER_LOGPROBS), torch.tensor(ADVANTAGES)).sum().item()
    data = [make_datum(logprobs=SAMPLER_LOGPROBS, advantages=ADVANTAGES)]
    for method in (client.forward, client.forward_backward):
        output = method(data, name).result()
        assert output.metrics["loss:sum"] == pytest.approx(expected, rel=1e-4)
        actual_logprobs = output.loss_fn_outputs[0]["logprobs"].tolist()[REPLY_START:]
        assert actual_logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", FORMULAS)
def test_custom_loss_has_the_value_and_gradient_of_the_named_loss_with_its_formula(client, name):
    def custom_loss(data, logprobs):
        inputs = data[0].loss_fn_inputs
        sampler_logprobs = inputs["logprobs"].to_torch()[REPLY_START:]
        advantages = inputs["advantages"].to_torch()[REPLY_START:]
        terms = FORMULAS[name](logprobs[0][REPLY_START:], sampler_logprobs, advantages)
        return terms.sum(), {"mine": 1.0}

    train(client)
    data = [make_datum(logprobs=SAMPLER_LOGPROBS, advantages=ADVANTAGES)]
    named = client.forward_backward(data, name).result()
    named_gradient = gradient(client)
    custom = client.forward_backward_custom(data, custom_loss).result()
    assert custom.metrics == pytest.approx({"loss:sum": named.metrics["loss:sum"], "mine": 1}, rel=1e-4)
    torch.testing.assert_close(gradient(client), 2 * named_gradient, atol=1e-4, rtol=1e-3)


def test_sampling_clients_keep_their_weights_while_training_goes_on(service, client, files):
    samplers = [service.create_sampling_client(base_model=files.name)]
    saves = []
    for step in range(3):
        train(client)
        samplers.append(client.save_weights_and_get_sampling_client())
        saves.append(client.save_weights_for_sampler(f"step-{step}"))
    samplers.append(service.create_sampling_client(model_path=saves[0].result().path))

    params = SamplingParams(max_tokens=4, temperature=0.7)
    responses = {sampler: sampler.sample(ModelInput.from_ints(PROMPT), 2, params) for sampler in reversed(samplers)}
    trained = [read_peft_folder(Path(save.result().path)) for save in saves]
    whole = PROMPT + REPLY
    for sampler, adapter in zip(samplers, [None, *trained, trained[0]], strict=True):
        model = reference_model(files, adapter, LORA)
        for sequence in responses[sampler].result().sequences:
            expected = reference_logprobs(model, PROMPT, sequence.tokens, 0.7)
            assert sequence.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        first, *rest = sampler.compute_logprobs(ModelInput.from_ints(whole)).result()
        assert first is None
        assert rest == pytest.approx(reference_logprobs(model, whole[:1], whole[1:]).tolist(), abs=1e-4)
    assert len(service._engines._engines) == 1


def test_weights_leave_the_engine_with_their_sampling_client(service, client):
    sampler = client.save_weights_and_get_sampling_client()
    sampler.compute_logprobs(ModelInput.from_ints(PROMPT)).result()
    (served,) = service._engines._engines
    engine = served._engine.result()

    def loaded_versions():
        gc.collect()
        return len(engine._versions)

    assert loaded_versions() == 2  # The base model counts too.
    del sampler
    wait_until(lambda: loaded_versions() == 1, 10)


def test_seed_repeats_a_call_whose_samples_differ(client):
    sampler = client.save_weights_and_get_sampling_client()
    params = SamplingParams(max_tokens=5, seed=3, stop="never")

    def sample():
        response = sampler.sample(ModelInput.from_ints(PROMPT), 4, params).result()
        return [tuple(sequence.tokens) for sequence in response.sequences]

    first = sample()
    assert sample() == first
    assert len(set(first)) == 4


def test_saved_state_goes_on_bit_for_bit_only_with_its_optimizer(service, client):
    train(client, 2)
    path = client.save_state("two").result().path
    with_optimizer = service.create_training_client_from_state_with_optimizer(path)
    without_optimizer = service.create_training_client_from_state(path)
    assert current_weights(without_optimizer) == current_weights(client)

    for each in (client, with_optimizer, without_optimizer):
        train(each)
    assert current_weights(with_optimizer) == current_weights(client)
    assert current_weights(without_optimizer) != current_weights(client)

    client.load_state(path)
    train(client)
    assert current_weights(client) == current_weights(without_optimizer)


def test_saved_state_is_not_overwritten_unasked(client):
    client.save_state("first")
    with pytest.raises(UserError, match="overwrite=True"):
        client.save_state("first").result()


async def test_async_forms_keep_their_order(service, files):
    client = await service.create_lora_training_client_async(files.name, rank=4, seed=0)
    futures = []
    for _ in range(3):
        futures.append(await client.forward_backward_async([make_datum()], "cross_entropy"))
        await client.optim_step_async(ADAM)
    sampler = await client.save_weights_and_get_sampling_client_async()

    outputs = await asyncio.gather(*(future.result_async() for future in futures))
    losses = [output.metrics["loss:sum"] for output in outputs]
    logprobs = await sampler.compute_logprobs_async(ModelInput.from_ints(PROMPT + REPLY))
    final_loss = -sum(logprobs[len(PROMPT) :])
    assert losses[0] > losses[1] > losses[2] > final_loss
    response = await sampler.sample_async(ModelInput.from_ints(PROMPT), 1, SamplingParams(2))
    assert len(response.sequences) == 1
    assert await client is client
    await service.close("success")


def test_tinkers_own_types_and_ours_give_the_same(client, files):
    renderer = asyncrl.get_renderer("any", asyncrl.get_tokenizer(files.name))
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bc"}]
    example, weights = renderer.build_supervised_example(messages)
    tokens = example.to_ints()
    assert files.tokenizer.decode(torch.tensor(tokens)[weights > 0]) == "bc<|im_end|>"

    losses = []
    for module in (tinker.types, types):
        inputs = {
            "target_tokens": module.TensorData(data=tokens[1:], dtype="int64"),
            "weights": module.TensorData.from_torch(weights[1:]),
        }
        model_input = module.ModelInput.from_ints(tokens[:2]).append(module.EncodedTextChunk(tokens=tokens[2:-1]))
        datum = module.Datum(model_input=model_input, loss_fn_inputs=inputs)
        output = client.forward([datum], "cross_entropy").result()
        losses.append(output.metrics["loss:sum"])
        losses.append(-np.dot(output.loss_fn_outputs[0]["logprobs"].data, datum.loss_fn_inputs["weights"].data))
    assert losses == pytest.approx([losses[0]] * 4)


@pytest.mark.parametrize(
    ("data", "loss", "named"),
    [
        ([make_datum()], "ppo", 'Datum 0.*"logprobs"'),
        ([make_datum(), make_datum(weights=[1.0])], "cross_entropy", 'Datum 1.*"weights".*shape'),
        ([make_datum(weights=[1.0, np.nan, 1.0])], "cross_entropy", '"weights".*finite'),
        ([make_datum([8, 9, 9999])], "cross_entropy", "vocabulary"),
        ([Datum(ModelInput([asyncrl.ImageChunk(b"", "png")]), {})], "cross_entropy", "only text"),
        ([make_datum(weights=[1.0] * 3, masks=[0.0] * 3)], "cross_entropy", '"masks"'),
        ([{}], "cross_entropy", "Datum 0.*ModelInput"),
        ([make_datum()], "crossentropy", '"crossentropy".*"cross_entropy"'),
    ],
)
def test_bad_data_is_refused_at_the_call(client, data, loss, named):
    with pytest.raises(UserError, match=named):
        client.forward_backward(data, loss)


def test_step_after_a_failed_backward_pass_applies_nothing(client):
    before = current_weights(client)
    client.forward_backward([make_datum()], "cross_entropy")
    client.forward_backward_custom([make_datum()], lambda data, logprobs: (logprobs[0].sum() / 0, {}))
    with pytest.raises(UserError, match="backward pass"):
        client.optim_step(ADAM).result()
    assert client.optim_step(ADAM).result().metrics == {"grad_norm": 0}
    assert current_weights(client) == before


def test_sampling_raises_the_error_of_an_engine_that_fails_to_start(files):
    with ServiceClient(rollout={"engine": "sglang", "sglang": {"command": "false"}}) as service:
        sampler = service.create_sampling_client(base_model=files.name)
        with pytest.raises(UserError, match="before it was ready"):
            sampler.sample(ModelInput.from_ints(PROMPT), 1, SamplingParams(2)).result(60)


def test_sampling_is_refused_once_the_service_is_closed(service, files):
    sampler = service.create_sampling_client(base_model=files.name)
    service.close()
    with pytest.raises(UserError, match="closed"):
        sampler.compute_logprobs(ModelInput.from_ints(PROMPT))


def test_top_k_reports_the_logprobs_that_it_sampled_from(service, files):
    sampler = service.create_sampling_client(base_model=files.name)
    response = sampler.sample(ModelInput.from_ints(PROMPT), 1, SamplingParams(max_tokens=3, top_k=1)).result()
    assert response.sequences[0].logprobs == [0, 0, 0]


def test_sequence_ratio_mask_chooses_the_tokens_of_gspos_ratio(client, files):
    inputs = {"logprobs": SAMPLER_LOGPROBS, "advantages": [-1.0] * 3, "sequence_ratio_mask": [0, 1, 1]}
    output = client.forward_backward([make_datum(**inputs)], "gspo", {"clip_low_threshold": 0}).result()
    log_ratios = reference_logprobs(reference_model(files), PROMPT, REPLY) - torch.tensor(SAMPLER_LOGPROBS)
    assert output.metrics["loss:sum"] == pytest.approx(log_ratios[1:].mean().exp().item(), rel=1e-4)
    with pytest.raises(UserError, match="sequence_ratio_mask"):
        client.forward_backward([make_datum(**inputs, mask=[1, 1, 0])], "gspo")


def test_calls_that_are_queued_are_dropped_once_ctrl_c_has_ended_the_program(client, monkeypatch):
    monkeypatch.setattr(sys, "last_value", KeyboardInterrupt(), raising=False)
    with pytest.raises(UserError, match="interrupted"):
        client.optim_step(ADAM).result()


def test_what_is_computed_from_tensor_data_is_plain():
    assert type(TensorData([1.0]) * 2) is np.ndarray
    assert type(TensorData([1.0]).sum()) is np.float64


@pytest.mark.system
async def test_runs_are_started_awaited_and_stopped_from_python(stage_project, project):
    stage_project.write(CHATS)
    sft = await asyncrl.start_run(stage_project.config_file("sft"), stage="sft")
    run = asyncrl.start_run(project.config, f"adapter={sft}", "steps=")
    await asyncio.to_thread(wait_until, run.metrics)
    run.stop()
    assert await run == project.run
    assert list(project.run.glob("checkpoints/step*"))
    with pytest.raises(UserError, match=r"exited with status 1.*cannot read"):
        await asyncrl.start_run(stage_project.config_file("dpo"), "data=missing.jsonl", stage="dpo")
