"""The command line that starts SGLang for a run."""

import json
import shlex
import sys
from collections.abc import Sequence

from asyncrl.config.schema import EngineSettings
from asyncrl.models.files import ModelFiles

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
    """The versions that lag keeps in use, the next one, and one for an evaluation or a probe."""
    return config.max_lag + 3


def command_line(config: EngineSettings, files: ModelFiles, targets: Sequence[str]) -> list[str]:
    """Without the address and the keys. The user's flags come last, so they win."""
    rollout, settings = config.rollout, config.rollout.sglang
    return [
        *(shlex.split(settings.command) if settings.command else [sys.executable, "-P", "-m", "sglang.launch_server"]),
        *(
            "--model-path",
            str(files.weights_folder),
            "--dtype",
            config.dtype,
            "--tp-size",
            str(settings.tensor_parallel),
        ),
        *("--enable-lora", "--max-lora-rank", str(config.lora.rank)),
        # "all" also reserves room for the embeddings, but is the only way to ask for layers of other names.
        *("--lora-target-modules", *(targets if set(targets) <= _NAMED_TARGETS else ["all"])),
        *("--max-device-loras", str(adapter_slots(config) + 1)),  # the base model takes a slot too
        *(("--mem-fraction-static", str(rollout.memory_fraction)) if rollout.memory_fraction else ()),
        *(("--mm-process-config", json.dumps({"image": files.images.arguments})) if files.images.arguments else ()),
        *("--log-level-http", "warning"),
        *shlex.split(settings.args),
    ]
