"""Starts the unmodified SGLang server on a CPU that has none of its compiled kernels."""

import functools
import gc
import importlib
import multiprocessing
import runpy
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

# Qwen-VL's processor imports Qwen3.5's model, which looks these operators up.
KERNEL_OPERATORS = (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
)


def declare_torchvision_operators() -> None:
    """Lets SGLang import torchvision.

    PyPI's torchvision is a CUDA build. Beside a CPU-only torch its C++ library does not load, and its import then fails
    on two undeclared operators.
    """
    if torch.version.cuda is None:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def stub_kernels() -> None:
    """Replaces sgl_kernel, a compiled extension, with a module whose every function raises.

    In CPU mode SGLang imports names from it, but the torch_native backends call none of them.
    """
    module = types.ModuleType("sgl_kernel")
    module.__getattr__ = _missing_kernel
    sys.modules["sgl_kernel"] = module
    for name in KERNEL_OPERATORS:
        torch.library.define(f"sgl_kernel::{name}", "(Tensor input) -> Tensor")


def _missing_kernel(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def fail(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"sgl_kernel.{name} is not available on this CPU")

    return fail


def ignore_pinned_memory() -> None:
    """Makes torch ignore requests for pinned memory, which needs an accelerator.

    SGLang's LoRA layers always ask for it. Pinning only speeds up copies to a GPU, so no value changes.
    """
    torch.tensor = _unpinned(torch.tensor)
    torch.zeros = _unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda self, *args, **kwargs: self


def _unpinned(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def wrapper(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return factory(*args, **kwargs)

    return wrapper


def import_once_and_fork() -> None:
    """Imports the server, and makes it fork its scheduler and detokenizer, which inherit the changes above.

    SGLang spawns them because CUDA does not survive a fork. Each would repeat the imports, which are most of a start.
    """
    gc.disable()  # An import makes little garbage, and looking for it takes a quarter of the time.
    importlib.import_module("sglang.srt.entrypoints.http_server")
    gc.freeze()
    gc.enable()
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda method, force=False: None


if __name__ == "__main__":
    declare_torchvision_operators()
    stub_kernels()
    ignore_pinned_memory()
    import_once_and_fork()
    runpy.run_module("sglang.launch_server", run_name="__main__")
