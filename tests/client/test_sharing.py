"""Several clients on one copy of the model."""

import gc
import threading

import pytest
import tinker_cookbook.renderers
import tinker_cookbook.supervised.data
import torch

import asyncrl
from asyncrl import AdamParams, ModelInput, SamplingParams, ServiceClient, UserError
from asyncrl.client.shared_trainer import FairLock
from asyncrl.config.schema import Lora, Optimizer
from asyncrl.engines.embedded import EmbeddedEngine
from asyncrl.engines.embedded.kv_pool import KVPool
from asyncrl.engines.generation import Generation
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.training.data import weighted_datum
from asyncrl.training.supervised import CROSS_ENTROPY
from asyncrl.training.trainer import Trainer
from benchmarks.harness.runs import wait_until
from benchmarks.harness.tiny import CPU, LORA, make_trainer

DATA = [weighted_datum([5, 6, 7, 8, 9], [0, 0, 1, 1, 1]), weighted_datum([5, 6, 20], [0, 0, 1])]


def step(trainer):
    loss = trainer.forward_backward(DATA, CROSS_ENTROPY, 1).loss
    trainer.optim_step(Optimizer(), 0.01)
    return loss


def other_shape(files):
    """Returns a shape with another rank and scale than `LORA`, and fewer targets."""
    return Lora(rank=3, alpha=5, targets=AdapterSpec(files, LORA).targets[1:])


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gpt_oss"])
def test_added_adapter_trains_as_in_a_trainer_of_its_own(family_files, files, family):
    files = files if family == "llama" else family_files(family)
    shared = make_trainer(files)
    alone = make_trainer(files)
    shared.add_adapter(1, other_shape(files), seed=7)
    shared.select_adapter(1)
    other_alone = Trainer(files, other_shape(files), "float32", CPU, 0)
    other_alone.start_from(shared.snapshot())
    for _ in range(2):
        shared.select_adapter(0)
        shared.forward_backward(DATA, CROSS_ENTROPY, 1)  # Its gradient waits while the other adapter takes a step.
        shared.select_adapter(1)
        assert step(shared) == step(other_alone)
        assert (shared.snapshot(), shared.peft_config) == (other_alone.snapshot(), other_alone.peft_config)
        shared.select_adapter(0)
        shared.optim_step(Optimizer(), 0.01)
        step(alone)
        assert shared.snapshot() == alone.snapshot()


@pytest.mark.parametrize("family", ["llama", "gemma4", "lfm2", "qwen3_5", "qwen3_moe"])
def test_adapters_share_a_pass_and_one_that_has_diverged_harms_no_other(family_files, files, family, monkeypatch):
    files = files if family == "llama" else family_files(family)
    engine = EmbeddedEngine(files, "float32", CPU, LORA, 16)
    shapes = {1: (LORA, 0.05), 2: (LORA, float("nan")), 3: (other_shape(files), 0.05)}
    versions = {}
    for version, (lora, spread) in shapes.items():
        adapter = make_trainer(files, version, spread, lora=lora).snapshot()
        versions[version] = engine._lora.prepare(adapter, AdapterSpec(files, lora))
    prompts = {1: [list(range(5, 65))] * 7, 2: [[5]], 3: [[5, 6, 7], [5]]}

    def sample(*chosen):
        batches = {
            version: [
                Generation(ModelInput.from_ints(prompt), SamplingParams(seed=seed), version, files, 100)
                for seed, prompt in enumerate(prompts[version])
            ]
            for version in chosen
        }
        for _ in range(3):
            passes.clear()
            engine._step(batches, versions)
        return {version: [each.completion() for each in batch] for version, batch in batches.items()}

    passes = []
    forward = KVPool.forward
    monkeypatch.setattr(KVPool, "forward", lambda *arguments: passes.append(1) or forward(*arguments))
    together = sample(1, 2, 3)
    assert len(passes) == (3 if family == "qwen3_moe" else 1)
    for version in (1, 3):
        for mixed, alone in zip(together[version], sample(version)[version], strict=True):
            assert mixed.tokens == alone.tokens
            assert mixed.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_lock_is_handed_on_in_the_order_of_asking():
    lock = FairLock()
    order = []

    def take_turns(name):
        for _ in range(3):
            with lock.held():
                order.append(name)
                wait_until(lambda: len(lock._queue) == 3 or len(order) > 6)

    threads = [threading.Thread(target=take_turns, args=[name]) for name in "abc"]
    with lock.held():
        for count, thread in enumerate(threads, 2):
            thread.start()
            wait_until(lambda count=count: len(lock._queue) == count)
    for thread in threads:
        thread.join()
    assert "".join(order) == "abc" * 3


def test_clients_share_one_trainer_and_one_engine_and_a_dropped_one_is_freed(files, tmp_path):
    with ServiceClient(run_dir=tmp_path) as service:
        clients = [service.create_lora_training_client(files.name, rank=rank) for rank in (2, 64, 4)]
        for sampler in [client.save_weights_and_get_sampling_client() for client in clients]:
            sampler.compute_logprobs(ModelInput.from_ints([5, 6])).result()
        (shared,) = service._backend._trainers.values()
        assert len(service._engines._engines) == 1

        def against_the_second(data, logprobs):
            reference = clients[1].forward(data, "cross_entropy").result(30).loss_fn_outputs[0]["logprobs"].to_torch()
            return (logprobs[0] - reference)[1:].square().sum(), {}

        clients.pop()
        gc.collect()
        assert clients[0].forward_backward_custom(DATA[:1], against_the_second).result(60).metrics["loss:sum"] < 1e-6
        assert len(shared._trainer._adapters) == 2


@pytest.mark.system
def test_two_ranks_in_process_train_as_one_does(files, model_files, tmp_path):
    def losses_on(ranks):
        with ServiceClient(run_dir=tmp_path, learner={"ranks": ranks}) as service:
            clients = [service.create_lora_training_client(files.name, rank=rank, seed=0) for rank in (2, 4)]
            futures = []
            for client in clients * 3:
                futures.append(client.forward_backward(DATA, "cross_entropy"))
                client.optim_step(AdamParams(learning_rate=0.02))
            if ranks > 1:
                with pytest.raises(UserError, match=r"learner\.ranks"):
                    service.create_lora_training_client(model_files("gpt2").name)
            return [future.result().metrics["loss:sum"] for future in futures]

    expected = losses_on(1)
    assert expected[-1] < expected[0]
    for _ in range(2):  # A closed client leaves the process free for another.
        assert losses_on(2) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("max_length", [None, 30])
def test_conversation_to_datum_equals_the_cookbooks(files, max_length):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a long reply"}]
    ours = asyncrl.conversation_to_datum(chat, asyncrl.get_renderer(files.tokenizer), max_length)
    renderer = tinker_cookbook.renderers.get_renderer("qwen3_instruct", files.tokenizer)
    theirs = tinker_cookbook.supervised.data.conversation_to_datum(chat, renderer, max_length)
    assert ours.model_input.to_ints() == theirs.model_input.to_ints()
    for name, values in theirs.loss_fn_inputs.items():
        torch.testing.assert_close(ours.loss_fn_inputs[name].to_torch(), values.to_torch())
