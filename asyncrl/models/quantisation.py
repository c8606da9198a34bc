"""Dequantises a checkpoint in MXFP4 or in block-wise FP8, and refuses one that is quantised in any other way.

transformers would load some quantised weights as if they were plain numbers, without their scales. So the tensors are
checked as well as the config.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers.integrations
from torch import Tensor

from asyncrl.models.weight_files import StoredTensor
from asyncrl.runtime.errors import UserError

_DEQUANTISED_METHODS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}  # The classes are slow to import.
_PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")
_FP8_SCALES = "_scale_inv"
_MXFP4_BLOCKS = "_blocks"
_MXFP4_SCALES = "_scales"
_ADVICE = "Name the model's unquantised release."


class Quantisation:
    """How one model's weights are quantised, if they are. It refuses a method that cannot be dequantised."""

    def __init__(self, model_name: str, config: Any) -> None:
        self._model_name = model_name
        self._settings = _declared_settings(config)
        self.method: str | None = self._settings.get("quant_method")
        """It is "mxfp4", "fp8", or None if the weights are plain."""
        if stays_quantised(config):
            method = self.method or "a method that it does not name"
            raise UserError(
                f'Model "{model_name}" is quantised with {method} (see its quantization_config), and only MXFP4 and '
                f"FP8 can be dequantised for training. {_ADVICE}"
            )

    @property
    def config_class(self) -> Any:
        """The class of transformers' settings for the method, or None if the weights are plain."""
        return getattr(transformers, _DEQUANTISED_METHODS[self.method]) if self.method else None

    def loading_arguments(self) -> dict[str, Any]:
        """Returns the arguments with which `from_pretrained` gives plain weights, on any hardware."""
        return {"quantization_config": self.config_class(dequantize=True)} if self.method else {}

    def cast_dequantised(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        """Gives a loaded model's experts the dtype of its other weights.

        transformers 5.19, which SGLang pins, dequantises MXFP4 to bfloat16 whatever dtype it was asked for. The cast
        loses nothing more, because bfloat16 holds MXFP4's values exactly.
        """
        if self.method == "mxfp4":
            for weight in model.parameters():
                if weight.dtype == torch.bfloat16:
                    weight.data = weight.data.to(dtype)

    def require_readable(self, tensors: Mapping[str, StoredTensor]) -> None:
        """Refuses a quantised tensor that transformers would not dequantise, or would dequantise wrongly."""
        for name, tensor in tensors.items():
            if self.method == "fp8" and tensor.dtype == "F8_E4M3" and name.endswith(".weight"):
                self._require_whole_blocks(name, tensor, tensors.get(name + _FP8_SCALES))
            elif self.method == "mxfp4" and name.endswith(_MXFP4_BLOCKS):
                if name.removesuffix(_MXFP4_BLOCKS) + _MXFP4_SCALES not in tensors:
                    raise self._refusal(f"its MXFP4 tensor {name} has no scales")
            elif tensor.dtype not in _PLAIN_DTYPES and _is_weight(name, tensor):
                raise self._refusal(f"it stores {name} as {tensor.dtype}, with no quantization_config for that")

    def plain_shapes(self, tensors: Mapping[str, StoredTensor]) -> dict[str, tuple[int, ...]]:
        """Returns the name and the shape of each tensor that an unquantised copy of the checkpoint would have."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, tensor in tensors.items():
            if self.method == "mxfp4" and name.endswith(_MXFP4_BLOCKS):
                experts, outputs, blocks, block_bytes = tensor.shape
                shapes[name.removesuffix(_MXFP4_BLOCKS)] = (experts, blocks * block_bytes * 2, outputs)
            elif not (self.method and name.endswith((_MXFP4_SCALES, _FP8_SCALES, ".activation_scale"))):
                shapes[name] = tensor.shape
        return shapes

    def read_plain(self, name: str, tensors: Mapping[str, StoredTensor], read: Callable[[str], Tensor]) -> Tensor:
        """Returns one tensor of that unquantised copy. `read` returns a stored tensor by its name."""
        if self.method == "mxfp4" and name + _MXFP4_BLOCKS in tensors:
            blocks = read(name + _MXFP4_BLOCKS)
            scales = read(name + _MXFP4_SCALES)
            weight: Tensor = transformers.integrations.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            return weight
        if self.method == "fp8" and name + _FP8_SCALES in tensors:
            scales = torch.atleast_2d(read(name + _FP8_SCALES)).float()
            rows, columns = scales.shape
            blocks = read(name).float().unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            weight = blocks * scales[:, None, :, None]
            return weight.reshape(tensors[name].shape)
        return read(name)

    def _require_whole_blocks(self, name: str, weight: StoredTensor, scales: StoredTensor | None) -> None:
        """transformers divides a matrix evenly among its scales, which is wrong if its last block is a partial one."""
        if scales is None or scales.dtype not in _PLAIN_DTYPES or len(weight.shape) != 2:
            raise self._refusal(f"its FP8 tensor {name} is no matrix with a {name}{_FP8_SCALES} of floats")
        if scales.shape in ((), (1,)):  # The whole matrix has one scale.
            return
        block = self._settings.get("weight_block_size") or (128, 128)
        grid = tuple(max(1, size / block_size) for size, block_size in zip(weight.shape, block, strict=True))
        if scales.shape != grid:
            raise self._refusal(
                f"its FP8 tensor {name} of shape {weight.shape} is not made of whole blocks of {tuple(block)}, "
                "which transformers cannot dequantise"
            )

    def _refusal(self, cause: str) -> UserError:
        return UserError(f'Model "{self._model_name}" is quantised, and cannot be trained: {cause}. {_ADVICE}')


def stays_quantised(config: Any) -> bool:
    """Returns whether the config declares a method that cannot be dequantised, such as AWQ or bitsandbytes."""
    settings = _declared_settings(config)
    return bool(settings) and settings.get("quant_method") not in _DEQUANTISED_METHODS


def _declared_settings(config: Any) -> Mapping[str, Any]:
    tables = [getattr(each, "quantization_config", None) for each in (config, config.get_text_config())]
    return tables[0] or tables[1] or {}


def _is_weight(name: str, tensor: StoredTensor) -> bool:
    """Returns whether a tensor that is not of plain floats holds weights, as opposed to a mask or an index."""
    return tensor.dtype.startswith("F") or name.endswith(("weight", "weight_packed", "_proj", _MXFP4_BLOCKS))
