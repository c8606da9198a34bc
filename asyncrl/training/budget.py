"""How much a trainer computes at once, and whether its model has to be divided."""

import torch

from asyncrl.config.schema import Lora
from asyncrl.config.services import Learner
from asyncrl.models.files import ModelFiles
from asyncrl.models.memory import Sizes, sizes
from asyncrl.runtime.process import cores

_CPU_TOKENS, _MOST_TOKENS = 1024, 32768  # a CPU is at full speed with far fewer than a GPU


def lanes(device: torch.device) -> int:
    """How many packs are computed at once. Beside its workers a learner has only a share of a CPU's cores.

    A second pack uses theirs when they wait. More threads on one pack would wait for whichever had lost its core.
    """
    return 2 if device.type == "cpu" and cores() >= 2 * torch.get_num_threads() else 1


def token_budget(setting: int | None, device: torch.device, size: Sizes, shards: int = 1) -> int:
    if setting or device.type == "cpu":
        return setting or _CPU_TOKENS
    left = _memory(device) - size.weights // shards - size.optimizer
    return max(_CPU_TOKENS, min(_MOST_TOKENS, left // 2 // size.activations))


def is_sharded(settings: Learner, ranks: int, files: ModelFiles, lora: Lora, dtype: str, device: torch.device) -> bool:
    if ranks == 1 or settings.sharded is not None:
        return ranks > 1 and bool(settings.sharded)
    return device.type == "cuda" and 2 * sizes(files, lora, dtype).weights > _memory(device)


def _memory(device: torch.device) -> int:
    return int(
        torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)
    )
