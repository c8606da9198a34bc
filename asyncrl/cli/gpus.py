"""Counts the GPUs that `asyncrl train` divides between the learner and its workers."""

import asyncio
import importlib.metadata
import os
import sys

from asyncrl.config import Config
from asyncrl.runtime.errors import UserError

_COUNTING_SECONDS = 600
_ROCM_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")  # They take precedence over CUDA's.


async def count_gpus(config: Config) -> int:
    """Returns the number of GPUs that torch sees, or 0 if the config has no use for any.

    Importing torch takes seconds, so it is asked only when the answer is both needed and unknown.
    """
    if not may_use_gpus(config) or _are_gpus_hidden() or _is_torch_cpu_only():
        return 0
    return await _ask_torch()


def may_use_gpus(config: Config) -> bool:
    """Returns whether the placement of the learner and the workers can depend on the number of GPUs."""
    learner = config.learner
    rollout = config.rollout
    if learner.gpus or rollout.gpus:  # These are checked against the count, whatever the device.
        return True
    workers_need_none = rollout.device == "cpu" or rollout.attaches or rollout.workers == 0
    return not (learner.device == "cpu" and workers_need_none)


def _are_gpus_hidden() -> bool:
    if any(name in os.environ for name in _ROCM_VARIABLES):
        return False
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _is_torch_cpu_only() -> bool:
    try:
        return importlib.metadata.version("torch").endswith("+cpu")
    except importlib.metadata.PackageNotFoundError:  # It may still be importable, from a source tree.
        return False


async def _ask_torch() -> int:
    """Counts in a process of its own, so that the launcher does not hold torch in memory for the whole run."""
    code = "import gc; gc.disable(); import torch; print(torch.cuda.device_count())"
    process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-c", code, stdout=asyncio.subprocess.PIPE)
    try:
        async with asyncio.timeout(_COUNTING_SECONDS):
            output, _ = await process.communicate()
    except TimeoutError:
        process.kill()
        raise UserError(f"torch has not counted the GPUs after {_COUNTING_SECONDS} s. Check the driver.") from None
    return int(output or 0)
