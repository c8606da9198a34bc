"""Starts the SGLang server on a CPU that has none of its compiled kernels. No installed file is changed."""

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

# The models of Qwen3.5 and Gemma 4 look these operators up when they are imported.
KERNEL_OPERATORS = (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "apply_multidimensional_rope_cpu",
    "gemma_qkv_rmsnorm_cpu",
    "gemma_rmsnorm_residual_scalar_cpu",
    "gemma_dual_rmsnorm_residual_scalar_cpu",
    "gemma4_fused_routing_cpu",
    "gemma_routing_post_topk_cpu",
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

    SGLang always asks for it for LoRA and for routes. Pinning only speeds up copies to a GPU, so no value changes.
    """
    torch.tensor = _unpinned(torch.tensor)
    torch.zeros = _unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    host_memory = importlib.import_module("sglang.srt.mem_cache.pool_host.common")
    host_memory._cuda_host_register = lambda *args, **kwargs: None


def _unpinned(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def wrapper(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return factory(*args, **kwargs)

    return wrapper


def interpret_expert_kernels() -> None:
    """Lets a mixture of experts run with LoRA, for which SGLang has only GPU kernels.

    Those are written in Triton, whose interpreter runs them on a CPU if TRITON_INTERPRET is set. The exceptions are two
    CUDA kernels that sort tokens by expert, and SGLang's own Python version of that sort replaces both.
    """
    fused_moe = importlib.import_module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe")
    kernels = importlib.import_module("sglang.kernels.ops.lora.moe.fused_moe_lora_kernel")
    lora_runners = importlib.import_module("sglang.srt.lora.lora_moe_runners")

    def sort_by_expert(experts: torch.Tensor, block_size: int, count: int, *args: Any, **kwargs: Any) -> Any:
        blocks = experts.numel() // block_size + min(count, experts.numel())
        one_segment = torch.tensor([0, len(experts)])
        one_adapter = (torch.tensor([0]), count, block_size, 1, blocks * block_size, blocks, torch.tensor([1]))
        return lora_runners._naive_moe_lora_align_block_size(experts, one_segment, *one_adapter, experts.device)

    # It would look for block sizes that were tuned for its GPU. The interpreter is fastest with a few large blocks.
    block_sizes = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    fused_moe.try_get_optimal_moe_config = lambda *args, **kwargs: (block_sizes, (None, None))
    kernels.fused_moe_lora = kernels._fused_moe_lora  # The operator that wraps it is registered only for CUDA.
    fused_moe.moe_align_block_size = sort_by_expert
    lora_runners._SPARSITY_FACTOR = 0  # It takes the Python version for batches that are small by this measure.
    # It would round a float32 model's products to float16, which would hide a small error from the tests.
    fused_moe.invoke_fused_moe_kernel = _in_own_precision(fused_moe.invoke_fused_moe_kernel)


def _in_own_precision(kernel: Callable[..., Any]) -> Callable[..., Any]:
    language = importlib.import_module("triton.language")

    def wrapper(inputs: torch.Tensor, *args: Any, compute_type: Any, **kwargs: Any) -> Any:
        own_type = language.float32 if inputs.dtype == torch.float32 else compute_type
        return kernel(inputs, *args, compute_type=own_type, **kwargs)

    return wrapper


def import_once_and_fork() -> None:
    """Imports the server, and makes it fork its scheduler and detokenizer, which inherit the changes above.

    SGLang spawns them because CUDA does not survive a fork. Each would repeat the imports, which are most of a start.
    """
    importlib.import_module("sglang.srt.entrypoints.http_server")
    gc.freeze()
    gc.enable()
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda method, force=False: None


if __name__ == "__main__":
    gc.disable()  # An import makes little garbage, and looking for it takes a quarter of the time.
    declare_torchvision_operators()
    stub_kernels()
    ignore_pinned_memory()
    import_once_and_fork()
    interpret_expert_kernels()
    runpy.run_module("sglang.launch_server", run_name="__main__")
