"""Builds the command line that starts SGLang for a run."""

import json
import shlex
import sys

import torch

from asyncrl.config.schema import EngineSettings
from asyncrl.config.services import Rollout
from asyncrl.engines.sglang.memory import server_memory
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.engines.sglang.targets import target_flag
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of


def adapter_slots(config: EngineSettings) -> int:
    """Returns how many adapters a worker needs on the server at once.

    These are the `max_lag + 1` versions in use, the next version, and one for an evaluation or a probe.
    """
    return config.max_lag + 3


def max_device_loras(config: EngineSettings) -> int:
    """Returns the value for --max-device-loras, in which the base model counts too."""
    return adapter_slots(config) + 1


def wants_routes(config: EngineSettings, files: ModelFiles) -> bool:
    """Returns whether completions should come with the experts that were chosen for their tokens."""
    return config.rollout.routing_replay is not False and layout_of(files).route_shape is not None


def command_line(config: EngineSettings, files: ModelFiles, served: ServedAdapter | None) -> list[str]:
    """Returns the server's command, without its address and keys. The user's own flags come last, so they win.

    `served` is None for a server that only samples from the base model.
    """
    settings = config.rollout.sglang
    command = (
        shlex.split(settings.command) if settings.command else [sys.executable, "-P", "-m", "sglang.launch_server"]
    )
    command += ["--model-path", str(files.weights_folder)]
    command += ["--dtype", config.dtype]
    command += ["--tp-size", str(settings.tensor_parallel)]
    if served:
        command += ["--enable-lora", "--max-lora-rank", str(served.rank)]
        command += ["--lora-target-modules", *target_flag(served.targets, served.spec)]
        command += ["--max-device-loras", str(max_device_loras(config))]
        command += ["--lora-strict-loading"]
        if served.needs_unfused_experts:
            command += ["--disable-shared-experts-fusion"]
        if wants_routes(config, files):
            command += ["--enable-return-routed-experts"]
    # SGLang captures CUDA graphs for every batch size up to this number, so the graphs follow it too.
    command += ["--max-running-requests", str(config.rollout.max_sequences)]
    command += _memory_flags(config, files, served)
    if files.images.arguments:
        command += ["--mm-process-config", json.dumps({"image": files.images.arguments})]
    command += ["--log-level-http", "warning"]
    return command + shlex.split(settings.args)


def _memory_flags(config: EngineSettings, files: ModelFiles, served: ServedAdapter | None) -> list[str]:
    """Returns the flags that hold the server's weights and cache to `rollout.memory_fraction` of a whole GPU."""
    fraction = config.rollout.memory_fraction
    if not fraction or _user_sets_fraction(config.rollout):
        return []
    flags = []
    if gpu_bytes := _smallest_gpu_bytes(config.rollout):
        flags = server_memory(config, files, served, max_device_loras(config)).flags(fraction * gpu_bytes)
    # The worker's torch may see no GPU, and quantised weights may fit where the estimate does not. SGLang then decides.
    return flags or ["--mem-fraction-static", str(fraction)]


def _user_sets_fraction(rollout: Rollout) -> bool:
    """Returns whether the user's own flags have --mem-fraction-static, which SGLang also takes abbreviated."""
    return any(word.startswith("--mem-f") for word in shlex.split(rollout.sglang.args))


def _smallest_gpu_bytes(rollout: Rollout) -> int | None:
    """Returns the memory of the server's smallest GPU, or None if this process does not see its GPUs."""
    gpus = rollout.gpus or range(rollout.sglang.tensor_parallel)
    if rollout.device == "cpu" or max(gpus) >= torch.cuda.device_count():
        return None
    return int(min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus))
