"""Writes a merged model: the base model's own tensors and config, with the adapter added.

The model is never loaded, and is written one shard at a time. So every tensor keeps its name and layout, including
those that transformers ignores, and whatever could read the base model can read the result.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from asyncrl.cli.export.deltas import Deltas
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.models.stored_adapter import StoredAdapter
from asyncrl.models.weight_files import SHARD_INDEX, UNSHARDED_WEIGHTS, StoredTensor
from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import HEAD, Attribute, attributes_of

_SHARD_BYTES = 5 * 10**9


def write_merged(target: Path, files: ModelFiles, stored: StoredAdapter, dtype: str) -> None:
    """Writes the weights and config.json. A reward model becomes a sequence classifier."""
    config = json.loads((files.folder / "config.json").read_bytes())
    _describe_plain_weights(config, dtype)
    if attributes := attributes_of(stored.peft_config):
        config.update(_classifier_settings(files, attributes))
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    _write_shards(target, _merged_tensors(files, stored, getattr(torch, dtype)))


def _describe_plain_weights(config: dict[str, Any], dtype: str) -> None:
    """Changes what a config and those within it say of the files. It leaves every other key as the base has it."""
    config.pop("quantization_config", None)
    config.pop("auto_map", None)  # It names code that was not used in training, and is not copied.
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            config[key] = dtype
        elif isinstance(value, dict):
            _describe_plain_weights(value, dtype)


def _classifier_settings(files: ModelFiles, attributes: Sequence[Attribute]) -> dict[str, Any]:
    classifier_class = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(files.config)]
    return {
        "architectures": [classifier_class.__name__],
        "id2label": {number: attribute.name for number, attribute in enumerate(attributes)},
        "label2id": {attribute.name: number for number, attribute in enumerate(attributes)},
        "problem_type": "regression",
    }


def _merged_tensors(files: ModelFiles, stored: StoredAdapter, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor of the result. A sum is taken in float32, so that it is rounded only once."""
    lora = safetensors.torch.load(stored.adapter.data)
    base = files.stored_tensors
    shapes = files.quantisation.plain_shapes(base)
    with torch.device("meta"):
        model = files.loader.from_config(files.config)
    deltas = Deltas(model, AdapterSpec(files, stored.lora(files)), lora, shapes)
    stay_float32 = _needing_float32(base, deltas.parameter_of, model, dtype)

    with ExitStack() as stack:
        paths = {tensor.file for tensor in base.values()}
        shards = {path: stack.enter_context(safetensors.safe_open(path, "pt")) for path in paths}

        def read(name: str) -> Tensor:
            tensor: Tensor = shards[base[name].file].get_tensor(name)
            return tensor

        for name, parameter in deltas.parameter_of.items():
            if HEAD in lora and parameter == "lm_head.weight":
                continue
            tensor = files.quantisation.read_plain(name, base, read)
            delta = deltas.of(name)
            if delta is not None:
                tensor = tensor.float() + delta
            if tensor.is_floating_point() and name not in stay_float32:
                tensor = tensor.to(dtype)
            if delta is not None and not tensor.isfinite().all():
                raise UserError(f"Cannot merge: {name} would not be finite in {tensor.dtype}.")
            yield name, tensor.contiguous()
    deltas.require_all_used()
    if HEAD in lora:
        yield "score.weight", lora[HEAD].to(dtype)


def _needing_float32(
    base: Mapping[str, StoredTensor], parameter_of: Mapping[str, str], model: Any, dtype: torch.dtype
) -> set[str]:
    """Returns the names of the float32 tensors that need their precision, such as the bias with which a router chooses.

    In a base with 16-bit weights, that is all of them. In a base that is wholly in float32, such as an earlier merge,
    it is those that transformers keeps in float32 when it loads the model in `dtype`.
    """
    in_float32 = {name for name in parameter_of if name in base and base[name].dtype == "F32"}
    if any(tensor.dtype in ("BF16", "F16") for tensor in base.values()):
        return in_float32
    patterns = model._get_dtype_plan(dtype)
    return {name for name in in_float32 if any(fnmatchcase(parameter_of[name], f"*{glob}*") for glob in patterns)}


def _write_shards(target: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    """Writes the tensors under transformers' file names, and holds only one file's in memory."""
    total_bytes = 0

    def shard_number(named: tuple[str, Tensor]) -> int:
        nonlocal total_bytes
        total_bytes += named[1].nbytes
        return total_bytes // _SHARD_BYTES

    contents: list[list[str]] = []
    for _, group in groupby(tensors, shard_number):
        shard = dict(group)
        safetensors.torch.save_file(shard, target / f"{len(contents)}.partial", {"format": "pt"})
        contents.append(list(shard))
        del shard

    if len(contents) == 1:
        (target / "0.partial").rename(target / UNSHARDED_WEIGHTS)
        return
    weight_map = {}
    for number, names in enumerate(contents):
        filename = f"model-{number + 1:05d}-of-{len(contents):05d}.safetensors"
        (target / f"{number}.partial").rename(target / filename)
        weight_map.update(dict.fromkeys(names, filename))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (target / SHARD_INDEX).write_text(json.dumps(index, indent=2) + "\n")
