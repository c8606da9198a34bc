"""Compares the embedded engine with llama.cpp on one core, for 64 completions of 64 tokens after one shared prompt.

    python -m benchmarks.speed.against_llama_cpp LLAMA_CPP_BIN [--before CHECKOUT]

It needs the `gguf` package. With `--before`, the engine of another checkout is measured too. The engine applies an
adapter and samples each token, which `llama-batched-bench` does not.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import safetensors.torch

from asyncrl.models.files import ModelFiles
from benchmarks.speed import workloads
from benchmarks.speed.decode_rate import COMPLETIONS, PROMPT_TOKENS, REPLY_TOKENS
from benchmarks.speed.runs import ROOT, processor

FORMATS = {16: ["F16", "BF16"], 8: ["Q8_0"]}
TUNING = [["--flash-attn", "on"], ["--flash-attn", "off"]], [["--kv-unified"], []]
REPEATS = 3
# A worker gives glibc these settings itself, but the public API leaves a script's allocator alone.
WORKER_HEAP = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 29)}


def write_gguf(files: ModelFiles, path: Path) -> None:
    """Writes a Llama's weights for timing only: with no tokenizer, and with its heads in transformers' order."""
    config = files.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in safetensors.torch.load_file(files.weights_folder / "model.safetensors").items():
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_rate(programs: Path, model: Path, options: list[str]) -> float:
    """Returns llama.cpp's decoded tokens a second, counting the prompt's time as the engine's rate does."""
    command = [programs / "llama-batched-bench", "-m", model, "-t", "1", "-tb", "1", "--output-format", "jsonl"]
    command += ["-npp", PROMPT_TOKENS, "-ntg", REPLY_TOKENS, "-npl", COMPLETIONS, "-pps", *options]
    command += ["-c", COMPLETIONS * (PROMPT_TOKENS + REPLY_TOKENS)]
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    (result,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return COMPLETIONS * REPLY_TOKENS / result["t"]


def best_llama_rate(programs: Path, weights: Path, bits: int) -> float:
    rates = []
    for name in FORMATS[bits]:
        model = weights.with_name(f"{name}.gguf")
        subprocess.run([programs / "llama-quantize", weights, model, name], capture_output=True, check=True)
        for choice in itertools.product(*TUNING):
            options = list(itertools.chain(*choice))
            rates.append(llama_rate(programs, model, options))
            print(f"  llama.cpp, {name} {' '.join(options)}: {rates[-1]:.0f} tokens/s", flush=True)
    return max(rates)


def engine_rate(checkout: Path, *arguments: str) -> float:
    command = [sys.executable, "-P", str(Path(__file__).with_name("decode_rate.py")), workloads.MODEL, *arguments]
    return float(subprocess.check_output(command, env=os.environ | WORKER_HEAP | {"PYTHONPATH": str(checkout)}))


def main(programs: Path, before: Path | None) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"One core of {processor()}.")
    engines = {"float32": (ROOT, "float32"), "bfloat16": (ROOT, "bfloat16"), "int8": (ROOT, "bfloat16", "int8")}
    if before:
        engines["before"] = (before, "float32")
    rates = dict.fromkeys(engines, 0.0)
    for _, name in itertools.product(range(REPEATS), engines):
        rates[name] = max(rates[name], engine_rate(*engines[name]))
    for name, rate in rates.items():
        change = f", {rate / rates['before']:.2f}× before" if before else ""
        print(f"asyncrl, {name}: {rate:.0f} tokens/s{change}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "weights.gguf")
        write_gguf(ModelFiles(workloads.MODEL), weights)
        for bits, name in ((16, "bfloat16"), (8, "int8")):
            print(f"At {bits} bits: {rates[name] / best_llama_rate(programs, weights, bits):.2f}× llama.cpp's best")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of llama-batched-bench and llama-quantize")
    parser.add_argument("--before", type=Path, help="a checkout of another version")
    main(**vars(parser.parse_args()))
