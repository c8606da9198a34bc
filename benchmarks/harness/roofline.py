"""Counts the kernels, waits and bytes of code that runs on torch's "meta" device, and estimates its time on an H100.

The counts are those of the real code at real shapes. The time is only an estimate: each kernel takes as long as its
operations or its bytes need at the rates below, and the host is assumed to keep up. Within a compiled function, the
operators between two matrix products count as one kernel, which reads their inputs and writes their outputs once.
"""

import weakref
from collections import Counter

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

PEAK_FLOPS = 989e12
FLOPS_BY_KIND = {"products": 720e12, "flash": 330e12, "flex": 280e12, "masked": 130e12}
BYTES_PER_SECOND = 2.8e12
SHORTEST_KERNEL_SECONDS = 3e-6
ATTENTION_BACKWARD = 2.5  # The backward kernel's operations, relative to the forward kernel's.

_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm}
_GATHERS = {aten.index, aten.index_select, aten.embedding}
_WRITES_LITTLE = {aten.scatter_, aten.index_put_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten._unique2}


def _tensors(tree) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_meta]


def _bytes(tensors) -> int:
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class Meter(TorchDispatchMode):
    """Meters every operator on the meta device. A value that the host reads from it is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = 0
        self.waits = 0
        self.moved_bytes = 0
        self.peak_bytes = 0
        self.seconds = Counter[str]()
        self._live: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def charge(self, kind: str, inputs, outputs, flops: float = 0, moved_bytes: int | None = None) -> None:
        """Records one kernel."""
        inputs = _tensors(inputs)
        outputs = _tensors(outputs)
        moved_bytes = _bytes(inputs + outputs) if moved_bytes is None else moved_bytes
        compute_seconds = flops / FLOPS_BY_KIND[kind] if flops else 0
        self.seconds[kind] += max(compute_seconds, moved_bytes / BYTES_PER_SECOND, SHORTEST_KERNEL_SECONDS)
        self.kernels += 1
        self.moved_bytes += moved_bytes
        self._allocate(inputs, outputs)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        packet = operator.overloadpacket
        inputs = _tensors(args)
        if inputs and packet is aten._local_scalar_dense:
            self.waits += 1
            return 0
        if inputs and packet is aten._to_copy and kwargs.get("device") == torch.device("cpu"):
            self.waits += 1
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        result = operator(*args, **kwargs)
        outputs = _tensors(result) or (inputs[: len(inputs) // 2] if packet is aten._foreach_add_ else [])
        if not outputs or operator.is_view or packet is aten._unsafe_view:
            return result
        is_blocking_upload = packet is aten._to_copy and not inputs and not kwargs.get("non_blocking")
        self.waits += is_blocking_upload or packet in _WAITING
        if "empty" in operator.name():
            self._allocate([], outputs)
        elif packet in _PRODUCTS:
            left, right = inputs[-2:]
            if packet is aten.addmm:  # It first copies what it adds to.
                self.charge("elementwise", inputs[0], outputs)
            self.charge("products", inputs, outputs, flops=2 * left.numel() * right.shape[-1])
        elif "attention" in operator.name():
            self._charge_attention(operator.name(), inputs, outputs)
        elif packet in _GATHERS:
            self.charge("elementwise", inputs, outputs, moved_bytes=2 * _bytes(outputs))
        elif packet in _WRITES_LITTLE:
            self.charge("elementwise", inputs, outputs, moved_bytes=2 * _bytes(inputs[1:]))
        else:
            self.charge("elementwise", inputs, outputs)
        return result

    def _charge_attention(self, name: str, inputs, outputs) -> None:
        is_backward = "backward" in name
        queries, keys = inputs[1:3] if is_backward else inputs[:2]
        flops = 4 * queries.numel() * keys.shape[2] * (ATTENTION_BACKWARD if is_backward else 1)
        if "flash" in name:
            self.charge("flash", inputs, outputs, flops / 2)  # It skips what the causal mask hides.
        else:
            self.charge("masked", inputs, outputs, flops)

    def _allocate(self, inputs, outputs) -> None:
        existing = {tensor.untyped_storage()._cdata for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage._cdata not in existing and storage._cdata not in self._live:
                self._live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, storage._cdata)
        self.peak_bytes = max(self.peak_bytes, sum(self._live.values()))


def _current_meter() -> Meter:
    return next(mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Meter))


def cuda_attention(query, key, value, attn_mask=None, is_causal=False, scale=None, **_):
    """Calls the operator that `scaled_dot_product_attention` would choose on a GPU."""
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
    mask = attn_mask.to(query.dtype).expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, scale=scale)[0]


class FlexKernel(torch.autograd.Function):
    """Stands for FlexAttention, which computes every pair of a query and a key in the tiles that it visits."""

    @staticmethod
    def forward(ctx, queries, keys, values, pairs):
        output = torch.empty_like(queries)
        ctx.flops = 4 * pairs * queries.shape[1] * queries.shape[3]
        ctx.save_for_backward(queries, keys, values, output)
        _current_meter().charge("flex", [queries, keys, values], output, ctx.flops)
        return output

    @staticmethod
    def backward(ctx, output_grad):
        saved = ctx.saved_tensors
        grads = [torch.empty_like(tensor) for tensor in saved[:3]]
        _current_meter().charge("flex", [output_grad, saved], grads, ATTENTION_BACKWARD * ctx.flops)
        return *grads, None


class _FusedKernel(torch.nn.Module):
    def __init__(self, operators) -> None:
        super().__init__()
        self.operators = operators
        self.only_views = all(_is_view(node) for node in operators.graph.nodes if node.op == "call_function")

    def forward(self, *inputs):
        meter = _current_meter()
        with _disable_current_modes():
            outputs = self.operators(*inputs)
        if not self.only_views:
            written = {tensor.untyped_storage()._cdata: tensor for tensor in _tensors(outputs)}
            for tensor in _tensors(inputs):
                written.pop(tensor.untyped_storage()._cdata, None)
            meter.charge("elementwise", inputs, list(written.values()))
        return outputs


def _is_view(node) -> bool:
    return getattr(node.target, "is_view", True)


def _fuse(graph, example_inputs):
    """Groups a graph's elementwise operators and reductions into kernels. A view joins one only if all its users do."""

    def is_fused(submodules, node) -> bool:
        if node.op != "call_function" or getattr(node.target, "overloadpacket", None) in _PRODUCTS:
            return False
        return not _is_view(node) or all(is_fused(submodules, user) for user in node.users)

    partitioner = CapabilityBasedPartitioner(graph, create_op_support(is_fused), allows_single_node_partition=True)
    graph = partitioner.partition_and_fuse()
    for name, child in list(graph.named_children()):
        setattr(graph, name, _FusedKernel(child))
    return make_boxed_func(graph.forward)


_BACKEND = aot_autograd(
    fw_compiler=_fuse, partition_fn=min_cut_rematerialization_partition, decompositions=select_decomp_table()
)


def compile_for_meter(function):
    """Traces and partitions the function as torch.compile does, and hands the meter its fused kernels."""
    return torch.compile(function, dynamic=False, backend=_BACKEND)
