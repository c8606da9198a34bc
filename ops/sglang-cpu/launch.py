"""Start the unmodified SGLang server on a CPU that has none of its compiled kernels.

The top level also runs in SGLang's spawned workers, which re-import this file.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

# 1. SGLang imports torchvision. PyPI's torchvision is a CUDA build: beside a CPU-only torch its
#    C++ library does not load, and its import then fails on two undeclared operators.
if torch.version.cuda is None:
    for op in ("nms", "qnms"):
        torch.library.define(f"torchvision::{op}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


# 2. In CPU mode SGLang imports names from sgl_kernel, a compiled extension we lack. The
#    torch_native paths call none of them: each name resolves to a function that raises.
def _missing_kernel(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def fail(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"sgl_kernel.{name} is not available on this CPU")

    return fail


sys.modules["sgl_kernel"] = types.ModuleType("sgl_kernel")
sys.modules["sgl_kernel"].__getattr__ = _missing_kernel
# Qwen-VL's processor imports Qwen3.5's model, which looks these up.
for op in (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
):
    torch.library.define(f"sgl_kernel::{op}", "(Tensor input) -> Tensor")


# 3. SGLang's LoRA layers always ask for pinned memory, which needs an accelerator. Pinning
#    only speeds up copies to a GPU, so ignoring the request changes no value.
def _unpinned(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def wrapper(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return factory(*args, **kwargs)

    return wrapper


torch.tensor = _unpinned(torch.tensor)
torch.zeros = _unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda self, *args, **kwargs: self


if __name__ == "__main__":
    import runpy

    runpy.run_module("sglang.launch_server", run_name="__main__")
