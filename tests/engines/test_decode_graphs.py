"""Decode steps as CUDA graphs. On a CPU a stand-in repeats each recorded call, on the same tensors."""

import asyncio

import pytest
import torch

from asyncrl.config.schema import Lora
from asyncrl.engines.embedded import EmbeddedEngine, decode_graphs, graph_trial
from asyncrl.engines.embedded.cuda_graphs import GraphRecorder, RefusingReads
from asyncrl.engines.embedded.decode_graphs import DecodeGraphs
from asyncrl.models.files import ModelFiles
from asyncrl.training.determinism import Determinism
from asyncrl.types import BASE_VERSION, ModelInput, SamplingParams
from benchmarks.harness.tiny import LORA, make_trainer, reference_model, save_model
from tests.engines.contract import TOKENS, gap
from tests.engines.test_embedded import running


@pytest.fixture
def replays(device, monkeypatch):
    """Switches graphs on, and returns a list that gains an entry at each replay."""
    entries = []
    record = DecodeGraphs._record

    class CpuRecorder:
        def __init__(self, device):
            pass

        def record(self, compute):
            with RefusingReads():
                compute()
            return compute

    def record_and_count(graphs, inputs, store):
        graph = record(graphs, inputs, store)
        weights = graphs._adapter.weights  # A real graph has their addresses, whichever adapter is in use later.

        def replay():
            entries.append(tuple(each.shape for each in inputs))
            with graphs._switch.using(weights):
                return graph.replay()

        return graph._replace(replay=replay)

    monkeypatch.setattr(graph_trial, "has_graphs", lambda device: True)
    monkeypatch.setattr(decode_graphs, "GraphRecorder", GraphRecorder if device.type == "cuda" else CpuRecorder)
    monkeypatch.setattr(decode_graphs, "_MIN_KEYS", 16)
    monkeypatch.setattr(decode_graphs, "GPU_BLOCK_KEYS", 128)
    monkeypatch.setattr(DecodeGraphs, "_record", record_and_count)
    return entries


async def assert_samples_as_peft(engine, version, reference):
    prompts = [TOKENS[: 1 + 7 * (number % 5)] for number in range(11)]
    requests = []
    for number, prompt in enumerate(prompts):
        requests.append(engine.sample(ModelInput.from_ints(prompt), SamplingParams(4 + number, seed=number), version))
    for prompt, reply in zip(prompts, await asyncio.gather(*requests), strict=True):
        assert gap(reference, prompt, reply) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "sliding", "softcapped"])
async def test_graphs_follow_the_batch_the_pool_and_each_adapter(architecture, model_files, device, replays):
    files = model_files(architecture)
    wider = Lora(rank=8, alpha=8)
    async with running(files, device) as engine:
        for version, lora in enumerate([LORA, LORA, wider], start=1):
            adapter = make_trainer(files, seed=version, lora=lora).snapshot()
            await engine.load(version, adapter, lora)
            replays.clear()
            await assert_samples_as_peft(engine, version, reference_model(files, adapter, lora))
            assert len(set(replays)) > 1
        await assert_samples_as_peft(engine, BASE_VERSION, reference_model(files))
        assert engine.failed_fast_paths == 0


def test_graph_can_be_recorded_during_a_trainers_pass(files, device, replays):
    engine = Determinism(torch.device("cuda")).run(lambda: EmbeddedEngine(files, "float32", device, LORA, 8))
    assert replays
    assert engine.failed_fast_paths == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_graph_that_keeps_an_old_adapter_fails_its_trial(files, device, dtype, replays, monkeypatch, caplog):
    lora = Lora(rank=4, targets=["k_proj"])  # It changes the results by less than bfloat16's tolerance.
    assert EmbeddedEngine(files, dtype, device, lora, 8).failed_fast_paths == 0
    load = decode_graphs._FixedAdapter.load
    monkeypatch.setattr(decode_graphs._FixedAdapter, "load", lambda fixed, new: load(fixed, fixed._source or new))
    assert EmbeddedEngine(files, dtype, device, lora, 8).failed_fast_paths == 1
    assert "`decode_graphs` failed its trial" in caplog.text


async def test_graphs_come_back_after_memory_has_run_out(files, device, replays, monkeypatch):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(decode_graphs, "_PLAIN_STEPS_AFTER_NO_MEMORY", 2)
    async with running(files, device) as engine:
        replays.clear()
        with monkeypatch.context() as patch:
            patch.setattr(DecodeGraphs, "_record", out_of_memory)
            await assert_samples_as_peft(engine, BASE_VERSION, reference_model(files))
        assert not replays
        await assert_samples_as_peft(engine, BASE_VERSION, reference_model(files))
        assert replays
        assert engine.failed_fast_paths == 0


async def test_copies_of_adapters_of_ever_new_ranks_do_not_pile_up(files, device, replays, monkeypatch):
    monkeypatch.setattr(decode_graphs, "_MAX_ADAPTER_FORMS", 1)
    async with running(files, device) as engine:
        for rank in range(1, 5):
            lora = Lora(rank=rank)
            await engine.load(rank, make_trainer(files, lora=lora).snapshot(), lora)
            await engine.sample(ModelInput.from_ints(TOKENS), SamplingParams(4, seed=0), rank)
            assert 1 <= engine._cache._pool._graphs._adapter.form_count <= 2


async def test_model_that_reads_its_positions_on_the_host_samples_without_graphs(tmp_path, device, replays, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    files = ModelFiles(str(save_model(tmp_path, rope_parameters=rope)))
    async with running(files, device) as engine:
        await assert_samples_as_peft(engine, BASE_VERSION, reference_model(files))
        assert engine.failed_fast_paths == 1
    assert not replays
    assert "reads a tensor's values" in caplog.text
