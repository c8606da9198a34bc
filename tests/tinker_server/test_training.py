"""Training through the real SDK."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tinker
import torch

import asyncrl
from asyncrl.config.schema import Lora
from asyncrl.weights.adapter import read_peft_folder
from benchmarks.harness.tinker_server import TinkerServer
from benchmarks.harness.tiny import reference_model
from tests.tinker_server.data import ADAM, PROMPT, REPLY, make_datum, train, weights_of

POLICY_DATUM = make_datum(logprobs=[-5.0, -9.0, -6.0], advantages=[1.0, -2.0, 0.5])


def squared_logprobs(data, logprobs):
    return sum(each.square().sum() for each in logprobs), {}


@pytest.fixture
def in_process(tmp_path, files):
    with asyncrl.ServiceClient(run_dir=tmp_path) as service:
        yield service.create_lora_training_client(files.name, rank=4, seed=0)


def test_losses_and_weights_equal_those_of_the_in_process_api(server, client, in_process):
    calls = [
        ([make_datum()], "cross_entropy", None),
        ([POLICY_DATUM], "importance_sampling", None),
        ([POLICY_DATUM], "ppo", {"clip_low_threshold": 0.5, "clip_high_threshold": 2}),
        ([POLICY_DATUM], "cispo", None),
        ([POLICY_DATUM], "dro", {"beta": 0.3}),
        ([POLICY_DATUM], "gspo", {"clip_low_threshold": 0}),
    ]

    def results(each):
        futures = []
        for call in calls:
            futures += [each.forward(*call), each.forward_backward(*call)]
            each.optim_step(ADAM)
        futures.append(each.forward_backward_custom([make_datum()], squared_logprobs))
        each.optim_step(ADAM).result()
        outputs = [future.result() for future in futures]
        return [(output.metrics["loss:sum"], output.loss_fn_outputs[0]["logprobs"].tolist()) for output in outputs]

    served = results(client)
    assert served == results(in_process)
    assert len({loss for loss, _ in served}) >= len(calls)
    assert weights_of(client, server) == read_peft_folder(Path(in_process.save_weights_for_sampler("x").result().path))


def test_several_targets_at_a_position_give_pefts_loss_and_gradient(server, client, files):
    train(client)
    model = reference_model(files, weights_of(client, server), Lora(rank=4))
    targets_T_K = torch.tensor([[6, 20], [7, 21], [30, 8]])
    weights_T_K = torch.tensor([[0.0, 0.0], [0.7, 0.3], [0.1, 0.9]])
    expected_T_K = model(torch.tensor([PROMPT])).logits[0].log_softmax(1).gather(1, targets_T_K)
    loss = -(expected_T_K * weights_T_K).sum()
    gradients = torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])

    inputs = {"target_tokens": targets_T_K, "weights": weights_T_K}
    data = [tinker.Datum(model_input=tinker.ModelInput.from_ints(PROMPT), loss_fn_inputs=inputs)]
    logprobs_T_K = client.forward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_torch()
    torch.testing.assert_close(logprobs_T_K, expected_T_K, atol=1e-4, rtol=0)
    assert client.forward_backward(data, "cross_entropy").result().metrics["loss:sum"] == pytest.approx(
        loss.item(), 1e-4
    )
    expected_norm = torch.cat([each.flatten() for each in gradients]).norm().item()
    assert client.optim_step(ADAM).result().metrics["grad_norm"] == pytest.approx(expected_norm, 1e-3)


def test_batch_that_the_sdk_splits_makes_one_step(service, server, client, in_process):
    data = [make_datum([8, 9, token % 200]) for token in range(1100)]
    outputs = [each.forward_backward(data, "cross_entropy").result() for each in (client, in_process)]
    norms = [each.optim_step(ADAM).result().metrics["grad_norm"] for each in (client, in_process)]
    assert len(outputs[0].loss_fn_outputs) == len(data)
    assert outputs[0].metrics["loss:sum"] == pytest.approx(outputs[1].metrics["loss:sum"], 1e-5)
    assert norms[0] == pytest.approx(norms[1], 1e-4)


def test_four_clients_at_once_get_what_each_gets_alone(server):
    def work(number):
        with server.service_client() as service:
            options = {"rank": 2 + number, "seed": number, "train_mlp": number != 1, "train_attn": number != 2}
            client = service.create_lora_training_client("tiny", **options).result()
            losses = []
            replies = []
            for step in range(4):
                losses += train(client, reply=[8 + number, 9, 10])
                sampler = client.save_weights_and_get_sampling_client().result()
                params = tinker.SamplingParams(max_tokens=20, seed=step)
                response = sampler.sample(tinker.ModelInput.from_ints(PROMPT), 3, params).result()
                replies += [sequence.tokens for sequence in response.sequences]
            return losses, replies, weights_of(client, server)

    alone = list(map(work, range(4)))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == alone
    layers = [{name.split(".")[-4] for name in weights.tensor_names()} for _, _, weights in alone]
    assert layers[:3] == [{"mlp", "self_attn"}, {"self_attn"}, {"mlp"}]


@pytest.mark.parametrize(
    ("datum", "loss", "named"),
    [
        (POLICY_DATUM, "stable_reinforce", "cispo"),
        (make_datum([8, 9, 9999]), "cross_entropy", "vocabulary"),
        (make_datum(weights=[1.0, float("nan"), 1.0]), "cross_entropy", "finite"),
        (make_datum([8] * 300), "cross_entropy", "context"),
        (make_datum([8] * 20_000), "cross_entropy", "max_request_mb"),
    ],
)
def test_refused_part_of_a_batch_drops_its_own_step_and_no_other(service, server, client, datum, loss, named):
    neighbour = service.create_lora_training_client(server.model, rank=4, seed=0).result()
    neighbour.forward_backward([make_datum()], "cross_entropy").result()
    client.forward_backward([make_datum([1, 2, 3])], "cross_entropy")
    refused = client.forward_backward([datum], loss)
    step = client.optim_step(ADAM)
    with pytest.raises(tinker.RequestFailedError, match=named):
        refused.result(60)
    with pytest.raises(tinker.RequestFailedError, match="left out"):
        step.result(60)

    neighbour.optim_step(ADAM).result()
    train(client)
    assert weights_of(client, server) == weights_of(neighbour, server)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"base_model": "Qwen/Qwen3-8B"}, "tinker.teachers"),
        ({"rank": 129}, "tinker.max_rank"),
        ({"train_mlp": False, "train_attn": False}, "output layer"),
        ({"optimizer": tinker.types.DimuonOptimizerConfig()}, "Adam"),
    ],
)
def test_client_that_the_server_cannot_offer_is_refused_with_an_alternative(service, options, named):
    with pytest.raises(tinker.TinkerError, match=named):
        service.create_lora_training_client(**{"base_model": "tiny", **options}).result()


def test_other_optimizer_is_refused_and_later_requests_still_run(client):
    with pytest.raises(tinker.RequestFailedError, match="Adam"):
        client.optim_step(tinker.types.DimuonParams(learning_rate=0.1)).result()
    first, second = train(client, 2)
    assert second < first


def test_client_is_warned_that_the_output_layer_has_no_adapter(server, caplog):
    with server.service_client() as service:
        service.create_lora_training_client("tiny").result()
    assert "train_unembed" in caplog.text


@pytest.mark.system
@pytest.mark.parametrize("sharded", ["false", "true"])
def test_two_ranks_train_two_clients_as_one_rank_does(tmp_path, files, server, sharded):
    def losses_on(server):
        with server.service_client() as service:
            first = service.create_lora_training_client(files.name, rank=4, seed=0).result()
            second = service.create_lora_training_client(files.name, rank=2, seed=1, train_attn=False).result()
            losses = []
            for client in (first, second) * 3:
                data = [make_datum(REPLY), make_datum([20, 21]), make_datum([30])]
                losses.append(client.forward_backward(data, "cross_entropy").result().metrics["loss:sum"])
                client.optim_step(ADAM)
            path = second.save_state("state").result().path
            return losses + train(service.create_training_client_from_state_with_optimizer(path).result(), 2)

    with TinkerServer(tmp_path, files.name, "learner.ranks=2", f"learner.sharded={sharded}") as two_ranks:
        assert losses_on(two_ranks) == pytest.approx(losses_on(server), rel=1e-3)
