"""Loads adapters with SGLang's own model classes and LoRA code, and saves what they add to each weight.

It runs in SGLang's environment, and takes the path of a JSON list of cases. For each it writes a JSON file, which has
either an "error" or the "gaps" and "effects" of SGLang's parameters. A parameter's gap is the largest difference
between two values: the base model's with the adapter applied by SGLang, and the one that SGLang loads from a checkpoint
into which peft has merged the adapter. Its effect is the largest change that the merge made.
"""

# ruff: noqa: E402 - SGLang can be imported only after the patches for a CPU.

import base64
import copy
import gc
import json
import multiprocessing
import os
import re
import runpy
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

gc.disable()
launch = runpy.run_path(str(Path(__file__).parents[3] / "ops/sglang-cpu/launch.py"))
launch["declare_torchvision_operators"]()
launch["stub_kernels"]()
launch["ignore_pinned_memory"]()

from sglang.benchmark import model_batch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_loader import get_model
from sglang.srt.models.registry import ModelRegistry  # noqa: F401 - Each case's process inherits the import.
from sglang.srt.server_args import PortArgs, prepare_server_args
from sglang.srt.utils import MultiprocessingSerializer

CPU_FLAGS = (
    "--device cpu --sampling-backend pytorch --lora-backend torch_native --disable-radix-cache --log-level error"
)
# The checkpoints lack the vision tower, and SGLang reads no output layer for Gemma 3. Both stay as they were allocated.
UNLOADED = re.compile("vision|visual|lm_head")


def start_runner(flags):
    """Returns SGLang's model runner, with its weights and its LoRA pool but with no cache or attention kernels."""
    for step in ("alloc_memory_pool", "init_attention_backends", "init_cuda_graphs"):
        setattr(model_batch.ModelRunner, step, lambda runner: None)
    model_batch.ModelRunner.max_total_num_tokens = 0
    model_batch.mambaish_config = lambda config: None
    model_batch.get_tokenizer = lambda *args, **kwargs: None
    arguments = prepare_server_args([*CPU_FLAGS.split(), *flags])
    arguments.resolve_once()
    arguments.check_server_args()
    runner, _, _ = model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, set_cpu_affinity=False)
    return runner.torch_runner


def load_adapter(manager, body):
    """Loads an adapter into the pool from the body of either upload route, and returns its id."""
    reference = LoRARef(lora_name=body["lora_name"], lora_path=body.get("lora_path", "__tensor__"), pinned=False)
    if "lora_path" in body:
        outcome = manager.load_lora_adapter(reference)
    else:
        tensors = MultiprocessingSerializer.deserialize(base64.b64decode(body["serialized_named_tensors"][0]))
        outcome = manager.load_lora_adapter_from_tensors(reference, tensors, body["config_dict"])
    assert outcome.success, outcome.error_message
    manager.fetch_new_loras({reference.lora_id})
    return reference.lora_id


def linear_delta(manager, layer, adapter):
    """Returns what a linear layer's adapter adds to its weight, by running the layer on an identity matrix."""
    inputs = layer.weight.shape[1]
    batch = SimpleNamespace(
        lora_ids=[adapter] * inputs, batch_size=inputs, forward_mode=ForwardMode.DECODE, extend_num_tokens=None
    )
    manager.prepare_lora_batch(batch)
    return (layer(torch.eye(inputs))[0] - layer.base_layer(torch.eye(inputs))[0]).T


def expert_delta(a_E_R_I, b_E_O_R):
    """Multiplies the pool's factors as SGLang's kernels do: each block of A serves an equal share of B's rows."""
    blocks = a_E_R_I.split(b_E_O_R.shape[2], dim=1)
    return torch.cat([b @ a for a, b in zip(blocks, b_E_O_R.chunk(len(blocks), dim=1), strict=True)], dim=1)


def deltas(manager, adapter):
    slot = manager.memory_pool.get_buffer_id(adapter)
    found = {}
    for layers in manager.lora_modules:
        for path, layer in layers.items():
            if isinstance(layer, FusedMoEWithLoRA):
                first = expert_delta(layer.gate_up_lora_a_weights[slot], layer.gate_up_lora_b_weights[slot])
                found[f"{path}.w13_weight"] = first
                found[f"{path}.w2_weight"] = expert_delta(
                    layer.down_lora_a_weights[slot], layer.down_lora_b_weights[slot]
                )
            else:
                found[f"{path}.weight"] = linear_delta(manager, layer, adapter)
    return found


def compare(case):
    runner = start_runner(case["flags"])
    merged_config = copy.copy(runner.model_config)
    merged_config.model_path = case["merged"]
    merged = get_model(model_config=merged_config, load_config=runner.load_config, device_config=DeviceConfig("cpu"))
    base = {name.replace(".base_layer", ""): value for name, value in runner.model.named_parameters()}
    expected = {name: value for name, value in merged.named_parameters() if not UNLOADED.search(name)}
    effects = {name: (value - base[name]).abs().max().item() for name, value in expected.items()}
    gaps = []
    for body in case["uploads"]:
        added = deltas(runner.lora_manager, load_adapter(runner.lora_manager, body))
        gaps.append(
            {name: (base[name] + added.get(name, 0) - value).abs().max().item() for name, value in expected.items()}
        )
    return {"effects": effects, "gaps": gaps}


def run_case(case):
    result = Path(case["result"])
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{result}.rendezvous"
    try:
        with torch.no_grad():
            outcome = compare(case)
    except Exception:
        outcome = {"error": traceback.format_exc()}
    result.write_text(json.dumps(outcome))


if __name__ == "__main__":
    for each in json.loads(Path(sys.argv[1]).read_text()):
        # SGLang keeps a model's settings in globals, so each case needs a process of its own.
        process = multiprocessing.get_context("fork").Process(target=run_case, args=[each])
        process.start()
        process.join()
