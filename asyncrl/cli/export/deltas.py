"""What an adapter adds to each tensor of the base model's files.

transformers renames and rearranges tensors as it loads them. For example, it stacks the experts' matrices. To find
where each stored number ends up, its conversion is run on tensors that hold each number's position.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from asyncrl.models.adapter_spec import AdapterSpec, ExpertAdapter, tensor_names
from asyncrl.runtime.errors import UserError


@dataclass
class _Source:
    """The stored tensors from which one parameter is loaded, or several that were stored as one."""

    converter: Any
    """It is None if the parameter is a stored tensor as it is."""
    patterns: dict[str, Any] = field(default_factory=dict)
    """The converter's pattern that each stored tensor's name matches, by that name."""


class Deltas:
    """The adapter's change to each stored tensor, in float32.

    `model` is the base model, which may be on the meta device, and `shapes` describes the stored tensors.
    """

    def __init__(
        self, model: Any, spec: AdapterSpec, lora: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._model = model
        self._shapes = shapes
        self._by_parameter = _parameter_deltas(spec, lora)
        self._unused = set(self._by_parameter)
        self._sources = _find_sources(self._model, shapes)
        self.parameter_of = {name: key for key, source in self._sources.items() for name in source.patterns}
        """The parameter that each stored tensor is loaded into. One that the model ignores maps to itself."""
        self._of_source = lru_cache(maxsize=1)(self._compute)

    def of(self, stored_name: str) -> Tensor | None:
        """Returns what to add to a stored tensor, if anything. Ask for the tensors of one parameter in a row."""
        return self._of_source(self.parameter_of[stored_name]).get(stored_name)

    def require_all_used(self) -> None:
        if self._unused:
            raise UserError(
                f"Cannot merge: the model's files have no tensor for {min(self._unused)}. Export without --merge."
            )

    def _compute(self, parameter: str) -> dict[str, Tensor]:
        source = self._sources[parameter]
        if source.converter is None:
            return dict.fromkeys(source.patterns, self._take(parameter)) if parameter in self._by_parameter else {}

        sizes = [math.prod(self._shapes[name]) for name in source.patterns]
        converter = copy.deepcopy(source.converter)
        for name, positions in zip(source.patterns, torch.arange(sum(sizes)).split(sizes), strict=True):
            converter.add_tensor(parameter, name, source.patterns[name], positions.view(self._shapes[name]))
        converted = converter.convert(parameter, model=self._model, config=self._model.config)

        flat_deltas = torch.zeros(sum(sizes))
        for name in converted.keys() & self._by_parameter.keys():
            positions = converted[name][0] if isinstance(converted[name], list) else converted[name]
            flat_deltas[positions] = self._take(name)
        deltas = zip(source.patterns, flat_deltas.split(sizes), strict=True)
        return {name: delta.view(self._shapes[name]) for name, delta in deltas}

    def _take(self, parameter: str) -> Tensor:
        self._unused.discard(parameter)
        return self._by_parameter[parameter]()


def _parameter_deltas(spec: AdapterSpec, lora: Mapping[str, Tensor]) -> dict[str, Callable[[], Tensor]]:
    """Returns a function for each adapted parameter of the loaded model, which computes the change to it."""

    def of_linear(path: str) -> Tensor:
        name_a, name_b = tensor_names(path)
        delta_O_I = spec.lora.scale * lora[name_b].float() @ lora[name_a].float()
        return delta_O_I.T if spec.layout.transposed else delta_O_I

    def of_experts(adapter: ExpertAdapter) -> Tensor:
        down_E_I_R, up_E_R_O = adapter.factors(lora)
        delta_E_I_O = spec.lora.scale * down_E_I_R.float() @ up_E_R_O.float()
        return delta_E_I_O if adapter.matrix.is_transposed else delta_E_I_O.mT

    linear = {f"{path}.weight": partial(of_linear, path) for path in spec.layers}
    experts = {f"{each.module}.{each.parameter}": partial(of_experts, each) for each in spec.experts}
    return {**linear, **experts}


def _find_sources(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, _Source]:
    """Groups the stored tensors by the parameter that they are loaded into, by the rules of `from_pretrained`."""
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    parameters = model.state_dict()
    sources: dict[str, _Source] = {}
    for name in sorted(shapes, key=dot_natural_key):
        parameter, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)
        if parameter not in parameters:
            parameter = name
            pattern = None
        source = sources.setdefault(parameter, _Source(converter_of.get(pattern)))
        source.patterns[name] = pattern
    return sources
