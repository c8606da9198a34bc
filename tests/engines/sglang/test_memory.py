"""Tests the flags that hold a server to its share of a GPU. Those marked `sglang` run SGLang's own sizing code."""

import json
import shutil
from pathlib import Path

import pytest

from asyncrl.cli.memory_needs import memory_needs
from asyncrl.config import load_config
from asyncrl.config.placement import place
from asyncrl.config.shares import share_memory
from asyncrl.engines.sglang.flags import command_line, max_device_loras
from asyncrl.engines.sglang.memory import VISION_RESERVE, server_memory
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.models.files import ModelFiles
from benchmarks.harness.runs import Project
from tests.engines.sglang.servers import run_in_sglangs_environment
from tests.engines.sglang.test_families import MODEL_MODULES, adapt_checkpoint
from tests.real_sizes import GPU_BYTES, pretend_gpus, save_shape

MB = 10**6
SMALL_GPU = 100 * MB  # For tiny models, of which the server gets 30%.
FAMILIES = ("qwen3", "qwen3_5", "nemotron_h", "lfm2", "deepseek_v3")
# These are the free bytes before and after the server loads its weights.
FREE = {
    "alone": (100 * MB, 99 * MB),
    "learner loads meanwhile": (100 * MB, 34 * MB),
    "learner is full": (35 * MB, 34 * MB),
}
GRAPH_CASES = {
    "run": ["rollout.max_sequences=256"],
    "user's requests": ["rollout.max_sequences=256", "rollout.sglang.args=--max-running-requests 48"],
    "user's graphs": ["rollout.max_sequences=256", "rollout.sglang.args=--cuda-graph-max-bs-decode 16"],
}


def flags_for(config, files, *gpu_bytes):
    """Returns the server's flags from the dtype on, on a machine with these GPUs."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend_gpus(monkeypatch, *gpu_bytes)
        command = command_line(config, files, ServedAdapter(files, config.lora, config.dtype))
    return command[command.index("--dtype") :]


def values_of(flag, flags):
    return [flags[index + 1] for index, word in enumerate(flags) if word == flag]


def shape(folder, name):
    files = ModelFiles(str(save_shape(folder, name)))
    files.weights_folder = folder
    return files


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    return shape(tmp_path_factory.mktemp("8B"), "8B")


def recipe(*overrides):
    return load_config("gsm8k", ["dtype=bfloat16", "rollout.memory_fraction=0.4", *overrides])


@pytest.mark.parametrize(("ranks", "cache_parts"), [(1, 1), (2, 2), (16, 8)])
def test_share_of_the_smallest_gpu_becomes_a_number_of_tokens(large_model, ranks, cache_parts):
    config = recipe(f"rollout.sglang.tensor_parallel={ranks}")
    flags = flags_for(config, large_model, *[2 * GPU_BYTES[80]] * (ranks - 1), GPU_BYTES[80])
    (tokens,) = values_of("--max-total-tokens", flags)
    adapter_slots = 6 * 2 * 87.3e6
    taken = 16.38e9 / ranks + adapter_slots + int(tokens) * 147_456 / cache_parts  # The model has 8 key-value heads.
    assert taken == pytest.approx(0.4 * GPU_BYTES[80], rel=0.001)


@pytest.mark.parametrize("args", ["--mem-fraction-static 0.7", "--mem-fraction-static=0.7", "--mem-fraction 0.7"])
def test_users_own_fraction_is_not_capped(large_model, args):
    flags = flags_for(recipe(f"rollout.sglang.args={args}"), large_model, GPU_BYTES[80])
    assert "--max-total-tokens" not in flags
    assert " ".join(flags).count("--mem-fraction") == 1


@pytest.mark.parametrize("gpus", [[], [GPU_BYTES[24]]], ids=["no GPU in sight", "weights exceed the share"])
def test_share_that_cannot_be_converted_is_passed_as_it_is(large_model, gpus):
    flags = flags_for(recipe(), large_model, *gpus)
    assert values_of("--mem-fraction-static", flags) == ["0.4"]
    assert "--max-total-tokens" not in flags


@pytest.mark.parametrize("name", ["8B", "hybrid"])
def test_least_share_that_train_gives_holds_one_whole_sequence(name, tmp_path):
    files = shape(tmp_path, name)
    config = recipe("rollout.memory_fraction=", "learner.memory_fraction=1")
    needs = memory_needs(config, files, GPU_BYTES[80], workers=1, sglang=True)
    (worker,) = share_memory(place(config, 1), GPU_BYTES[80], needs, 256).workers
    flags = flags_for(recipe(*worker.overrides("rollout")), files, GPU_BYTES[80])
    (tokens,) = values_of("--max-total-tokens", flags)
    assert int(tokens) >= needs.sequence_tokens == 1536
    states = values_of("--max-mamba-cache-size", flags)
    assert [int(count) >= 5 for count in states] == ([True] if name == "hybrid" else [])


def tiny_config(folder, files, *overrides):
    settings = ["dtype=float32", 'lora.targets=["q_proj", "k_proj", "v_proj"]', "rollout.memory_fraction=0.3"]
    if files.config.model_type == "deepseek_v3":
        settings[1] = 'lora.targets=["o_proj"]'
    return Project(folder, files.name).load(*settings, *overrides)


@pytest.fixture(scope="module")
def results(served_files, large_model, tmp_path_factory):
    """What SGLang made of each case. One program runs them all, since its imports are most of the time."""
    folder = tmp_path_factory.mktemp("pools")
    cases = {}
    for family in FAMILIES:
        files = served_files(family)
        checkpoint = shutil.copytree(files.name, folder / family)
        adapt_checkpoint(checkpoint, family)
        flags = flags_for(tiny_config(folder, files), files, SMALL_GPU)
        flags += ["--model-path", str(checkpoint), "--attention-backend", "torch_native"]
        reserve = VISION_RESERVE if hasattr(files.config, "vision_config") else 0
        for moment, free in FREE.items():
            cases[family, moment] = {"flags": flags, "free": [size + reserve for size in free]}
    for moment, free in FREE.items():
        plain_flags = [*cases["qwen3", moment]["flags"], "--mem-fraction-static", "0.3"]
        cases["plain fraction", moment] = {"flags": plain_flags, "free": free}
    for name, overrides in GRAPH_CASES.items():
        flags = flags_for(recipe("rollout.memory_fraction=0.45", *overrides), large_model, GPU_BYTES[48])
        cases[name] = {"flags": [*flags, "--model-path", large_model.name], "gpu_bytes": GPU_BYTES[48]}

    for number, case in enumerate(cases.values()):
        case["result"] = str(folder / f"{number}.json")
    listing = folder / "cases.json"
    listing.write_text(json.dumps(list(cases.values())))
    program = Path(__file__).with_name("size_pools.py")
    run_in_sglangs_environment(program, listing, MODEL_MODULES.split())
    return {name: json.loads(Path(case["result"]).read_text()) for name, case in cases.items()}


@pytest.mark.sglang
@pytest.mark.parametrize("family", FAMILIES)
def test_cache_fills_its_share_whatever_the_learner_holds(family, results, served_files, tmp_path):
    first, *others = (results[family, moment] for moment in FREE)
    assert "error" not in first, first["error"]
    assert others == [first, first]
    assert first["requests"] == 128

    files = served_files(family)
    config = tiny_config(tmp_path, files)
    served = ServedAdapter(files, config.lora, config.dtype)
    weights = server_memory(config, files, served, max_device_loras(config)).weights
    assert weights + first["bytes"] == pytest.approx(0.3 * SMALL_GPU, rel=0.01)


@pytest.mark.sglang
def test_plain_fraction_would_depend_on_the_learner(results):
    alone, meanwhile, full = (results["plain fraction", moment] for moment in FREE)
    assert "no GPU memory for the KV cache" in meanwhile["error"]
    assert full["tokens"] < alone["tokens"] / 2


@pytest.mark.sglang
@pytest.mark.parametrize(("case", "largest_batch"), [("run", 256), ("user's requests", 48), ("user's graphs", 16)])
def test_graphs_follow_the_run_unless_the_user_says_otherwise(case, largest_batch, results):
    graphs = results[case]
    assert "error" not in graphs, graphs["error"]
    assert graphs["decode"] == largest_batch
    assert graphs["prefill"] == 2048
    assert graphs["reserved_mib"] <= 2 * largest_batch + 400  # This is what the server's runtime allows for them.
