"""Finds the GPUs that `asyncrl train` divides between the learner and its workers, and how much of each they get."""

import asyncio
import importlib.metadata
import json
import logging
import os
import sys
import tempfile
from collections.abc import Sequence

from asyncrl.config import Config
from asyncrl.config.placement import Placement, place
from asyncrl.config.shares import Footprint, MemoryNeeds, overcommitment, share_memory
from asyncrl.runtime.child import ChildProcess
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.process import ending

log = logging.getLogger(__name__)

_COUNTING_SECONDS = 600
_ROCM_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")  # They take precedence over CUDA's.
_SET_SHARES = "To do without the estimate, set learner.memory_fraction and rollout.memory_fraction."


async def divide_gpus(config: Config, source: str, overrides: Sequence[str]) -> Placement:
    """Returns each process's GPUs and its share of their memory. `config` was loaded from `source` and `overrides`."""
    gpu_count = await count_gpus(config)
    placement = place(config, gpu_count)
    if placement.lacks_shares:
        gpu_bytes, needs = await _ask_memory_needs(source, overrides)
        placement = share_memory(placement, gpu_bytes, needs, config.rollout.max_sequences)
        if warning := overcommitment(placement, gpu_bytes, needs):
            log.warning("%s", warning)
    if gpu_count:
        log.info("%s", placement)
    return placement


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
    try:
        _, last_line = await _run_python(["-c", code])
    except TimeoutError:
        raise UserError(f"torch has not counted the GPUs after {_COUNTING_SECONDS} s. Check the driver.") from None
    return int(last_line or 0)


async def _ask_memory_needs(source: str, overrides: Sequence[str]) -> tuple[int, MemoryNeeds]:
    """Returns what `measure` in memory_needs.py does. That imports torch too, so it also runs in its own process."""
    try:
        status, last_line = await _run_python(["-m", "asyncrl.cli.memory_needs", source, *overrides])
    except TimeoutError:
        raise UserError(f"Estimating the memory took over {_COUNTING_SECONDS} s. {_SET_SHARES}") from None
    if status:
        raise UserError(f"The process that estimates the memory {ending(status)}. {_SET_SHARES}")
    answer = json.loads(last_line)
    if "error" in answer:
        raise UserError(answer["error"])
    fields = answer["needs"]
    footprints = {name: Footprint(**fields[name]) for name in ("learner", "worker")}
    return answer["gpu_bytes"], MemoryNeeds(**fields | footprints)


async def _run_python(arguments: Sequence[str]) -> tuple[int, bytes]:
    """Returns a Python process's exit status and its last line of output. It raises `TimeoutError` if need be."""
    with tempfile.TemporaryFile() as output:
        with ChildProcess([sys.executable, "-P", *arguments], stdout=output, guarded=True) as process:
            async with asyncio.timeout(_COUNTING_SECONDS):
                status = await process.wait_async()
        output.seek(0)
        return status, output.read().strip().rpartition(b"\n")[2]
