"""A pretend GPU, on which code takes its branches for a device that is not the CPU.

Its tensors hold real numbers, and call their device "meta". Like CUDA's, they refuse to mix with the CPU's tensors. It
counts each place at which CUDA would make the host wait. It knows nothing of CUDA's own kernels, of
code that asks for "cuda" by name, or of NCCL.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device("meta", 0)
CPU = torch.device("cpu")

_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
# The host needs the result of these, or its size.
_READING = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.equal, aten._unique2, aten.masked_select}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass
class Usage:
    """What the device has been asked to do."""

    waits: Counter[str] = field(default_factory=Counter)
    """By the file and the function that caused them."""

    def clear(self) -> None:
        self.waits.clear()


usage = Usage()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
            )
        tensor.on_host = values
        return tensor

    def tolist(self):
        _record_wait()
        return self.on_host.tolist()

    def __repr__(self):
        return f"DeviceTensor({self.on_host!r})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


def _record_wait() -> None:
    frame = sys._getframe()
    while frame and frame.f_globals["__name__"].partition(".")[0] not in ("asyncrl", "transformers"):
        frame = frame.f_back
    usage.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}" if frame else "elsewhere"] += 1


def _is_pretend(device) -> bool:
    return device is not None and torch.device(device) == DEVICE


def _run(operator, args, kwargs):
    name = operator.name()
    if torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE):
        with _Operators():  # Inference mode hands over an operator such as `linear` before it is taken apart.
            return operator._op_dk(_COMPOSITE, *args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    reads_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    target = kwargs.get("device")
    if not reads_device and not _is_pretend(target):
        return operator(*args, **kwargs)

    if operator is aten.copy_.default:
        writes_device = isinstance(args[0], DeviceTensor)
        waits = writes_device != isinstance(args[1], DeviceTensor) and not (writes_device and any(args[2:]))
    elif operator is aten._to_copy.default:
        writes_device = target is None or _is_pretend(target)
        waits = writes_device != reads_device and not (writes_device and kwargs.get("non_blocking"))
    else:
        writes_device = target is None or _is_pretend(target)
        waits = _check_arguments(operator, args, tensors if reads_device else [])
    if waits:
        _record_wait()

    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.on_host, (args, kwargs))
    if target is not None:
        host_kwargs["device"] = CPU
    if operator is aten.histc.default:  # Unlike the CPU's, CUDA's also counts integers.
        return DeviceTensor(operator(host_args[0].float(), *host_args[1:], **host_kwargs).to(args[0].dtype))
    if operator is aten._conj.default:  # It would only set a flag, which a `DeviceTensor` does not carry.
        return DeviceTensor(torch.conj_physical(host_args[0]))
    result = operator(*host_args, **host_kwargs)
    if operator._schema.is_mutable and result is not None:
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, DeviceTensor, result) if writes_device else result


def _check_arguments(operator, args, tensors) -> bool:
    """Raises if the tensors are on two devices. Returns whether the operator makes the host wait."""
    waits = operator.overloadpacket in _READING
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor) and tensor.ndim]
    if operator in _INDEXING and isinstance(args[0], DeviceTensor):
        # Indices may be on the host, but then they are copied while the host waits. A mask has to be counted.
        indices = [index for index in args[1] if index is not None]
        waits = any(index.dtype == torch.bool or not isinstance(index, DeviceTensor) for index in indices)
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
    if on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    return waits


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Handles the functions that would drop their data on the way to "meta", before any operator sees it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_on_device = bool(args) and isinstance(args[0], DeviceTensor)
        if function in (torch.tensor, torch.as_tensor) and _is_pretend(kwargs.get("device")):
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if function is torch.Tensor.new_tensor and is_on_device:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and is_on_device:
            tensor, index, *values = args
            parts = index if isinstance(index, tuple) else (index,)
            parts = tuple(torch.tensor(part) if isinstance(part, list) else part for part in parts)
            return function(tensor, parts, *map(torch.as_tensor, values))
        if function == torch.Tensor.data.__set__ and is_on_device:
            args[0].on_host = args[1].on_host
        return function(*args, **kwargs)


def _move_adapter(layer, adapter_name, device=None):
    """peft takes "meta" for a device that has no data, and would leave a new adapter on the CPU."""
    for name in layer.adapter_layer_names:
        getattr(layer, name).to(DEVICE)


@contextmanager
def pretend_gpu() -> Iterator[torch.device]:
    """Provides the device to this thread. Nothing is compiled for it."""
    with (
        mock.patch.object(BaseTunerLayer, "_move_adapter_to_device_of_base_layer", _move_adapter),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        torch._dynamo.config.patch(disable=True),
        _Functions(),
        _Operators(),
    ):
        yield DEVICE
