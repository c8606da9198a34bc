"""Builds the command line that starts SGLang for a run."""

import json
import shlex
import sys
from collections.abc import Sequence

from asyncrl.config.schema import EngineSettings
from asyncrl.models.files import ModelFiles

# The layers that --lora-target-modules accepts by name.
_NAMED_TARGETS = {
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "qkv_proj",
    "gate_up_proj",
}


def adapter_slots(config: EngineSettings) -> int:
    """Returns how many adapters a worker needs on the server at once.

    These are the `max_lag + 1` versions in use, the next version, and one for an evaluation or a probe.
    """
    return config.max_lag + 3


def max_device_loras(config: EngineSettings) -> int:
    """Returns the value for --max-device-loras, in which the base model counts too."""
    return adapter_slots(config) + 1


def command_line(config: EngineSettings, files: ModelFiles, targets: Sequence[str]) -> list[str]:
    """Returns the server's command, without its address and keys. The user's own flags come last, so they win."""
    settings = config.rollout.sglang
    command = (
        shlex.split(settings.command) if settings.command else [sys.executable, "-P", "-m", "sglang.launch_server"]
    )
    command += ["--model-path", str(files.weights_folder)]
    command += ["--dtype", config.dtype]
    command += ["--tp-size", str(settings.tensor_parallel)]
    command += ["--enable-lora", "--max-lora-rank", str(config.lora.rank)]
    if set(targets) <= _NAMED_TARGETS:
        command += ["--lora-target-modules", *targets]
    else:  # "all" also reserves memory for the embeddings, but it is the only way to ask for layers of other names.
        command += ["--lora-target-modules", "all"]
    command += ["--max-device-loras", str(max_device_loras(config))]
    if config.rollout.memory_fraction:
        command += ["--mem-fraction-static", str(config.rollout.memory_fraction)]
    if files.images.arguments:
        command += ["--mm-process-config", json.dumps({"image": files.images.arguments})]
    command += ["--log-level-http", "warning"]
    return command + shlex.split(settings.args)
