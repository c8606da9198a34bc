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

# The shares of a GPU's free memory that `Sizes.activations` may take. Fused layers keep less than that estimate.
_PLAIN_SHARE = 0.5
_FUSED_SHARE = 0.95
_GATHERED_SHARE = 0.25  # The share in which sharded layers wait for the backward pass.


def microbatch_threads(device: torch.device) -> int:
    """Returns how many microbatches are computed at the same time, each in a thread of its own.

    A learner on a CPU gets only some of the cores, and its workers get the rest. A second microbatch uses the workers'
    cores while they are idle. More threads on one microbatch would all wait for whichever had lost its core.
    """
    if device.type == "cpu" and cores() >= 2 * torch.get_num_threads():
        return 2
    return 1


def token_budget(
    setting: int | None, device: torch.device, size: Sizes, shards: int = 1, is_fused: bool = False
) -> int:
    """Returns the most tokens in a microbatch: `learner.pack_tokens`, or else what fits in the free memory."""
    if setting:
        return setting
    if device.type == "cpu":
        return _CPU_TOKENS
    free_bytes = _free_gpu_bytes(device, size, shards) - gathered_bytes(device, size, shards)
    fitting_tokens = int(free_bytes * (_FUSED_SHARE if is_fused else _PLAIN_SHARE)) // size.activations
    return max(_MIN_GPU_TOKENS, min(_MAX_GPU_TOKENS, fitting_tokens))


def recomputed_layers(tokens: int, budget: int, size: Sizes, layers: int) -> int:
    """Returns how many layers to recompute, so that a microbatch takes no more memory than `budget` tokens do."""
    if tokens <= budget:
        return 0
    spare_bytes = budget * size.activations - tokens * size.recomputed
    kept_layers = max(0, spare_bytes) * layers // (tokens * size.activations)
    return layers - kept_layers


def gathered_bytes(device: torch.device, size: Sizes, shards: int) -> int:
    """Returns how many bytes of sharded layers may stay gathered from the forward pass until the backward pass."""
    if device.type == "cpu" or shards == 1:
        return 0
    return max(0, min(size.weights, int(_GATHERED_SHARE * _free_gpu_bytes(device, size, shards))))


def is_sharded(settings: Learner, ranks: int, files: ModelFiles, lora: Lora, dtype: str, device: torch.device) -> bool:
    """Returns whether the ranks shard the model. By default they do if its weights take more than half of a GPU."""
    if ranks == 1:
        return False
    if settings.sharded is not None:
        return settings.sharded
    return device.type == "cuda" and 2 * sizes(files, lora, dtype).weights > _usable_gpu_bytes(device)


def _free_gpu_bytes(device: torch.device, size: Sizes, shards: int) -> int:
    return _usable_gpu_bytes(device) - size.weights // shards - size.optimizer


def _usable_gpu_bytes(device: torch.device) -> int:
    total = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device))
