"""Chooses the device and the dtype that a model runs in, and copies the host's data to that device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from asyncrl.config.services import Placed
from asyncrl.runtime.errors import UserError


def pick_device(settings: Placed) -> torch.device:
    """Returns the CPU or the first of `settings.gpus`. It refuses a GPU that this machine lacks."""
    if settings.device == "cpu":
        return torch.device("cpu")
    if settings.device == "auto" and not settings.gpus and not torch.cuda.is_available():
        return torch.device("cpu")
    gpus = settings.gpus or [0]
    count = torch.cuda.device_count()
    if max(gpus) >= count:
        raise UserError(f'There is no GPU {max(gpus)} here: torch sees {count}. Set device = "auto", and mend gpus.')
    return torch.device("cuda", gpus[0])


def claim_device(settings: Placed) -> torch.device:
    """Picks the device, and holds this process to its share of a GPU's memory."""
    device = pick_device(settings)
    if device.type == "cuda" and settings.memory_fraction:
        torch.cuda.set_per_process_memory_fraction(settings.memory_fraction, device)
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether the device has instructions for bfloat16 products. Emulating them is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return cpu_has("avx512_bf16")


def cpu_has(instructions: str) -> bool:
    """Returns whether torch finds this extension of the instruction set, such as "avx512_vnni"."""
    return bool(torch.cpu.get_capabilities().get(instructions))


def pick_dtype(setting: str, device: torch.device, model_config: Any = None) -> str:
    """Resolves "auto". On a CPU it means bfloat16 only if `model_config` says that the model is published so."""
    if setting != "auto":
        return setting
    if device.type == "cpu" and getattr(model_config, "dtype", None) != torch.bfloat16:
        return "float32"
    return "bfloat16" if has_bfloat16(device) else "float32"


def upload(values: ArrayLike | Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the values on the device. Unlike `torch.tensor`, it does not wait for a GPU's queued kernels to end."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values, order="C"))
    on_host = values.to(dtype or values.dtype)
    if device.type == "cuda":
        with torch.cuda.device(device):  # Each thread's current GPU is the first, on which this would open a context.
            on_host = on_host.pin_memory()
    return on_host.to(device, non_blocking=True)
