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
from tests.runs import wait_until
from tests.staging import CHATS
from tests.tiny import reference_logprobs, reference_model

PROMPT, REPLY, ADAM = [5, 6, 7], [8, 9, 10], AdamParams(learning_rate=0.02)
LORA = Lora(rank=4)


@pytest.fixture
def service(tmp_path):
    with ServiceClient(run_dir=tmp_path, dtype="float32") as service:
        yield service


@pytest.fixture
def client(service, files):
    return service.create_lora_training_client(base_model=files.name, rank=4, seed=0).result()


def datum(reply=REPLY, **inputs):
    tokens, padding = PROMPT + reply, [0.0] * (len(PROMPT) - 1)
    inputs = {name: padding + values for name, values in (inputs or {"weights": [1.0] * len(reply)}).items()}
    return Datum(ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:], **inputs})


def train(client, steps=1):
    for _ in range(steps):
        client.forward_backward([datum()], "cross_entropy")
        client.optim_step(ADAM)


def saved(client):
    return read_peft_folder(Path(client.save_weights_for_sampler("now").result().path))


def gradient(client):
    return torch.cat([p.grad.flatten() for p in client._trainer.parameters.values()])


FORMULAS = {
    "importance_sampling": lambda p, q, A: -(p - q).exp() * A,
    "ppo": lambda p, q, A: -torch.min((p - q).exp() * A, (p - q).exp().clamp(0.8, 1.2) * A),
    "cispo": lambda p, q, A: -(p - q).exp().clamp(0, 4).detach() * p * A,
    "dro": lambda p, q, A: -p * A + 0.025 * (p - q) ** 2,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_named_loss_is_the_sum_of_its_formula_and_a_custom_one_has_its_gradient(client, files, name):
    train(client)
    q, A = [-5.0, -9.0, -6.0], [1.0, -2.0, 0.0]
    p = reference_logprobs(reference_model(files, saved(client), LORA), PROMPT, REPLY)
    expected = FORMULAS[name](p, torch.tensor(q), torch.tensor(A)).sum().item()
    data = [datum(logprobs=q, advantages=A)]
    for method in (client.forward, client.forward_backward):
        output = method(data, name).result()
        assert output.metrics["loss:sum"] == pytest.approx(expected, rel=1e-4)
        assert output.loss_fn_outputs[0]["logprobs"].tolist()[2:] == pytest.approx(p.tolist(), abs=1e-4)
    once = gradient(client)

    def custom(data, logprobs):
        q, A = (data[0].loss_fn_inputs[key].to_torch()[2:] for key in ("logprobs", "advantages"))
        return FORMULAS[name](logprobs[0][2:], q, A).sum(), {"mine": 1.0}

    assert client.forward_backward_custom(data, custom).result().metrics == pytest.approx(
        {"loss:sum": expected, "mine": 1}, rel=1e-4
    )
    torch.testing.assert_close(gradient(client), 2 * once, atol=1e-4, rtol=1e-3)


def test_snapshots_keep_their_weights_while_training_goes_on_and_leave_with_their_client(service, client, files):
    samplers, paths = [service.create_sampling_client(base_model=files.name)], [None]
    for step in range(3):
        train(client)
        samplers.append(client.save_weights_and_get_sampling_client())
        paths.append(client.save_weights_for_sampler(f"step-{step}"))
    samplers.append(service.create_sampling_client(model_path=paths[1].result().path))
    prompt = ModelInput.from_ints(PROMPT)
    futures = [each.sample(prompt, 2, SamplingParams(max_tokens=4, temperature=0.7)) for each in samplers[::-1]][::-1]
    for sampler, future, path in zip(samplers, futures, [*paths, paths[1]], strict=True):
        model = reference_model(files, path and read_peft_folder(Path(path.result().path)), LORA)
        for each in future.result().sequences:
            assert each.logprobs == pytest.approx(
                reference_logprobs(model, PROMPT, each.tokens, 0.7).tolist(), abs=1e-4
            )
        first, *rest = sampler.compute_logprobs(ModelInput.from_ints(PROMPT + REPLY)).result()
        assert (first, rest) == (
            None,
            pytest.approx(reference_logprobs(model, PROMPT[:1], PROMPT[1:] + REPLY).tolist(), abs=1e-4),
        )
    (host,) = service._engines._served
    del sampler, samplers[1:]
    wait_until(lambda: gc.collect() >= 0 and len(host._engine.result()._versions) == 1, 10)


def test_seed_repeats_a_call_whose_samples_differ(client):
    sampler, params = client.save_weights_and_get_sampling_client(), SamplingParams(max_tokens=5, seed=3, stop="never")
    first, second = (sampler.sample(ModelInput.from_ints(PROMPT), 4, params).result().sequences for _ in range(2))
    assert [each.tokens for each in first] == [each.tokens for each in second]
    assert len({tuple(each.tokens) for each in first}) == 4


def test_saved_state_goes_on_bit_for_bit_only_with_its_optimizer(service, client):
    train(client, 2)
    path = client.save_state("two").result().path
    others = (
        service.create_training_client_from_state_with_optimizer(path),
        service.create_training_client_from_state(path),
    )
    assert saved(others[1]) == saved(client)
    for each in (client, *others):
        train(each)
    assert saved(others[0]) == saved(client) != saved(others[1])
    client.load_state(path)
    train(client)
    assert saved(client) == saved(others[1])
    with pytest.raises(UserError, match="is there already"):
        client.save_state("two").result()


async def test_async_forms_keep_their_order(service, files):
    client = await service.create_lora_training_client_async(files.name, rank=4)
    futures = []
    for _ in range(3):
        futures.append(await client.forward_backward_async([datum()], "cross_entropy"))
        await client.optim_step_async(ADAM)
    sampler = await client.save_weights_and_get_sampling_client_async()
    losses = [output.metrics["loss:sum"] for output in await asyncio.gather(*(each.result_async() for each in futures))]
    after = -sum((await sampler.compute_logprobs_async(ModelInput.from_ints(PROMPT + REPLY)))[3:])
    assert losses[0] > losses[1] > losses[2] > after
    assert len((await sampler.sample_async(ModelInput.from_ints(PROMPT), 1, SamplingParams(2))).sequences) == 1


def test_tinkers_own_types_and_ours_give_the_same(client, files):
    renderer = asyncrl.get_renderer("any", asyncrl.get_tokenizer(files.name))
    tokens, weights = renderer.build_supervised_example(
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bc"}]
    )
    assert files.tokenizer.decode(torch.tensor(tokens.to_ints())[weights > 0]) == "bc<|im_end|>"
    losses = []
    for home in (tinker.types, types):
        ints = tokens.to_ints()
        inputs = {
            "target_tokens": home.TensorData(data=ints[1:], dtype="int64"),
            "weights": home.TensorData.from_torch(weights[1:]),
        }
        model_input = home.ModelInput.from_ints(ints[:2]).append(home.EncodedTextChunk(tokens=ints[2:-1]))
        made = home.Datum(model_input=model_input, loss_fn_inputs=inputs)
        output = client.forward([made], "cross_entropy").result()
        losses += [
            output.metrics["loss:sum"],
            -np.dot(output.loss_fn_outputs[0]["logprobs"].data, made.loss_fn_inputs["weights"].data),
        ]
    assert losses == pytest.approx([losses[0]] * 4)


@pytest.mark.parametrize(
    ("data", "loss", "said"),
    [
        ([datum()], "ppo", 'Datum 0: loss_fn_inputs has no "logprobs"'),
        ([datum(), datum(weights=[1.0])], "cross_entropy", 'Datum 1: "weights" has the shape'),
        ([datum(weights=[1.0, np.nan, 1.0])], "cross_entropy", "not finite"),
        ([datum([8, 9, 9999])], "cross_entropy", "outside the model's vocabulary"),
        ([Datum(ModelInput([asyncrl.ImageChunk(b"", "png")]), {})], "cross_entropy", "reads only text"),
        ([datum(weights=[1.0] * 3, masks=[0.0] * 3)], "cross_entropy", 'does not read "masks"'),
        ([{}], "cross_entropy", "is no Datum"),
        ([datum()], "crossentropy", 'Did you mean "cross_entropy"'),
    ],
)
def test_bad_data_is_refused_at_the_call(client, data, loss, said):
    with pytest.raises(UserError, match=said):
        client.forward_backward(data, loss)


def test_step_after_a_failed_backward_pass_applies_nothing(client):
    before = saved(client)
    client.forward_backward([datum()], "cross_entropy")
    client.forward_backward_custom([datum()], lambda data, logprobs: (logprobs[0].sum() / 0, {}))
    with pytest.raises(UserError, match="left out"):
        client.optim_step(ADAM).result()
    assert (client.optim_step(ADAM).result().metrics, saved(client)) == ({"grad_norm": 0}, before)


def test_sampling_fails_plainly_when_the_engine_does_or_has_closed(files):
    with ServiceClient(rollout={"engine": "sglang", "sglang": {"command": "false"}}) as service:
        sampler = service.create_sampling_client(base_model=files.name)
        with pytest.raises(UserError, match="before it was ready"):
            sampler.sample(ModelInput.from_ints(PROMPT), 1, SamplingParams(2)).result(60)
    with pytest.raises(UserError, match="has been closed"):
        sampler.compute_logprobs(ModelInput.from_ints(PROMPT))
    with pytest.raises(UserError, match="top_p"):
        SamplingParams(top_p=0.9)


def test_calls_that_are_queued_are_dropped_once_ctrl_c_has_ended_the_program(client, monkeypatch):
    monkeypatch.setattr(sys, "last_value", KeyboardInterrupt(), raising=False)
    with pytest.raises(UserError, match="interrupted"):
        client.optim_step(ADAM).result()


def test_what_is_computed_from_tensor_data_is_plain():
    assert (type(TensorData([1.0]) * 2), type(TensorData([1.0]).sum())) == (np.ndarray, np.float64)


@pytest.mark.system
async def test_runs_are_started_awaited_and_stopped_from_python(staging, project):
    staging.write(CHATS)
    sft = await asyncrl.start_run(staging.config_file("sft"), stage="sft")
    run = asyncrl.start_run(project.config, f"adapter={sft}", "steps=")
    await asyncio.to_thread(wait_until, run.metrics)
    run.stop()
    assert (await run, bool(list(project.run.glob("checkpoints/step*")))) == (project.run, True)
    with pytest.raises(UserError, match=r"exited with status 1.*cannot read"):
        await asyncrl.start_run(staging.config_file("dpo"), "data=missing.jsonl", stage="dpo")
