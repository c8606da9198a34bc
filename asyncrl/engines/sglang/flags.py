"""Builds the command line that starts SGLang for a run."""

import json
import shlex
import sys

from asyncrl.config.schema import EngineSettings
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
    if config.rollout.memory_fraction:
        command += ["--mem-fraction-static", str(config.rollout.memory_fraction)]
    if files.images.arguments:
        command += ["--mm-process-config", json.dumps({"image": files.images.arguments})]
    command += ["--log-level-http", "warning"]
    return command + shlex.split(settings.args)
