"""Records a function's kernels as a CUDA graph, which the GPU then runs again without the host."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Compute: TypeAlias = Callable[[], Tensor]

_READS = {"__bool__", "__float__", "__index__", "__int__", "cpu", "item", "nonzero", "numpy", "tolist"}


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class GraphRecorder:
    """Records graphs that share their working memory, so only one of them may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def record(self, compute: Compute) -> Compute:
        """Returns a function that runs the kernels of `compute` again, on whatever their inputs then hold."""
        graph = torch.cuda.CUDAGraph()
        main_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._stream):
                output = self._capture(graph, compute)
        finally:
            main_stream.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output.clone()  # The next graph may write over it.

        return replay

    def _capture(self, graph: torch.cuda.CUDAGraph, compute: Compute) -> Tensor:
        with RefusingReads():
            compute()  # The libraries set up their workspaces here, which they cannot do while being recorded.
        torch.cuda.empty_cache()  # The allocator cannot give up its cached blocks during a recording.
        graph.capture_begin(self._memory, capture_error_mode="thread_local")  # A trainer's thread may go on.
        try:
            return compute()
        finally:
            graph.capture_end()


class RefusingReads(TorchFunctionMode):
    """Raises where this thread reads a tensor's values, which a graph cannot repeat. Dynamic RoPE does that."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in _READS:
            raise NotImplementedError("the model's code reads a tensor's values on the host")
        return function(*args, **(kwargs or {}))
