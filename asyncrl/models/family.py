"""The `ModelFamily` seam: what asyncrl must know of an architecture, beyond what transformers tells it.

To add a family, write `families/MODEL_TYPE.py` with a `FAMILY`. A model without such a file gets the defaults, which
are correct for any architecture. `models/costs.py` tells the user where they are slow.
"""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

    from asyncrl.models.recurrence import Recurrence

RouterWeights: TypeAlias = Callable[[Any, "Tensor", "Tensor"], "Tensor"]
"""Takes a router, its first output and some experts for each token. Returns the weights that it would give those."""


@dataclass(frozen=True)
class Mixer:
    """A kind of recurrent layer, written so that it can run over a prefix tree."""

    class_suffix: str
    """How the name of transformers' class for the layer ends."""
    forward: Callable[[Any, "Tensor", "Recurrence"], "Tensor"]
    """Takes transformers' layer and one hidden state for each token, and returns the layer's output for each."""
    gpu_package: str | None = None
    """The module with its GPU kernels."""
    gpu_extra: str | None = None
    """The extra of asyncrl that installs that module."""


@dataclass(frozen=True)
class Experts:
    """How a mixture of experts chooses among its experts, and how it stores them."""

    router: str
    """The router's attribute name, in the module that also holds `experts`."""
    weights: RouterWeights
    is_transposed: bool = False
    """Whether a matrix is stored as (experts, inputs, outputs), though transformers does not say so."""
    standardize: Callable[[Any], None] | None = None
    """Changes the module that holds the router and the experts, so that both follow transformers' usual interface."""


@dataclass(frozen=True)
class SGLangLora:
    """How SGLang's LoRA differs on this family from what it does on a Llama or a Mixtral."""

    is_supported: bool = True
    """Whether SGLang can apply any adapter to it."""
    lacks: tuple[str, ...] = ()
    """The entries of `lora.targets` that SGLang knows by name, but cannot adapt in this family."""
    text_class_lacks: tuple[str, ...] = ()
    """Those that it also lacks if the model was saved without its vision tower."""
    fused: Mapping[str, str] = field(default_factory=dict)
    """For each layer that SGLang fuses with others, the name of the fused layer."""
    arrange_outputs: Callable[[Any, str, "Tensor"], Mapping[str, "Tensor"]] | None = None
    """Takes the text config, a layer's short name and its B matrix, whose last two axes are the outputs and the rank.

    Returns B as SGLang needs it, under the name of each layer that SGLang loads in its place. They all get the same A.
    """


@dataclass(frozen=True)
class ModelFamily:
    """One architecture. Every field may be left out."""

    mixer: Mixer | None = None
    experts: Experts | None = None
    frozen: tuple[str, ...] = ()
    """Linear layers that get an adapter only if `lora.targets` names them. Routers need not be listed."""
    query_scale: Callable[[Any, "Tensor"], "Tensor | None"] | None = None
    """Takes an attention layer and positions. Returns the factor that the layer puts on a query at each, if any.

    It is needed only if the layer takes a token's index in its input for its position, which is wrong in a tree.
    """
    sglang: SGLangLora = SGLangLora()
    name: str = ""
    """The file's name, which `family_of` fills in. It is empty for an unknown family."""


def family_of(config: Any) -> ModelFamily:
    """Returns the family of a transformers config. That of a vision-language model is that of its language model."""
    name = config.get_text_config().model_type.removesuffix("_text")
    module = f"asyncrl.models.families.{name}"
    if not name.isidentifier() or importlib.util.find_spec(module) is None:
        return ModelFamily()
    family: ModelFamily = importlib.import_module(module).FAMILY
    return replace(family, name=name)
