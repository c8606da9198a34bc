"""Decides how much a trainer computes at once, and whether its model is sharded."""

import torch

from asyncrl.config.schema import Lora
from asyncrl.config.services import Learner
from asyncrl.models.files import ModelFiles
from asyncrl.models.memory import Sizes, sizes
from asyncrl.runtime.process import cores

_CPU_TOKENS = 1024  # A CPU reaches its full speed with far fewer tokens than a GPU.
_MIN_GPU_TOKENS = 1024
_MAX_GPU_TOKENS = 32768


def microbatch_threads(device: torch.device) -> int:
    """Returns how many microbatches are computed at the same time, each in a thread of its own.

    A learner on a CPU gets only some of the cores, and its workers get the rest. A second microbatch uses the workers'
    cores while they are idle. More threads on one microbatch would all wait for whichever had lost its core.
    """
    if device.type == "cpu" and cores() >= 2 * torch.get_num_threads():
        return 2
    return 1


def token_budget(setting: int | None, device: torch.device, size: Sizes, shards: int = 1) -> int:
    """Returns the most tokens in a microbatch: `learner.pack_tokens`, or else what fits in half the free memory."""
    if setting:
        return setting
    if device.type == "cpu":
        return _CPU_TOKENS
    free_bytes = _usable_gpu_bytes(device) - size.weights // shards - size.optimizer
    fitting_tokens = free_bytes // 2 // size.activations
    return max(_MIN_GPU_TOKENS, min(_MAX_GPU_TOKENS, fitting_tokens))


def is_sharded(settings: Learner, ranks: int, files: ModelFiles, lora: Lora, dtype: str, device: torch.device) -> bool:
    """Returns whether the ranks shard the model. By default they do if its weights take more than half of a GPU."""
    if ranks == 1:
        return False
    if settings.sharded is not None:
        return settings.sharded
    return device.type == "cuda" and 2 * sizes(files, lora, dtype).weights > _usable_gpu_bytes(device)


def _usable_gpu_bytes(device: torch.device) -> int:
    total = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device))
