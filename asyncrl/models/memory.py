"""Estimates the memory that a model needs from its shape alone. It leaves out the runtime itself, a gigabyte or two."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles

# Training keeps four float32 numbers for each adapter parameter: its value, its gradient and Adam's two moments.
_OPTIMIZER_BYTES = 16
_TYPES_WITHOUT_CACHE = ("linear_attention", "conv", "moe", "mlp")


@dataclass(frozen=True)
class Sizes:
    """The sizes of a run's parts, in bytes."""

    weights: int
    adapter: int  # one policy version, as it is sampled
    optimizer: int
    cache: int  # the keys and values of one token
    activations: int  # what the backward pass keeps of one token
    recomputed: int  # the same, when only each layer's input is kept


@dataclass(frozen=True)
class AttentionShape:
    """The heads of one attention layer."""

    index: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int


def sizes(files: ModelFiles, lora: Lora, dtype: str) -> Sizes:
    """Estimates the sizes for this model and adapter, with weights of this dtype."""
    spec = AdapterSpec(files, lora)
    config = files.config.get_text_config()
    itemsize = 4 if dtype == "float32" else 2
    layers = config.num_hidden_layers

    # An adapted layer keeps its input, and the activation or norm after a layer keeps about its output.
    kept_inputs = sum(shape.inputs + lora.rank for shape in spec.layers.values())
    kept_outputs = sum(shape.outputs for shape in spec.layout.linear.values())
    for matrices in spec.layout.experts.values():
        kept_inputs += spec.layout.experts_per_token * sum(matrix.inputs for matrix in matrices.values())
        kept_outputs += spec.layout.experts_per_token * sum(matrix.outputs for matrix in matrices.values())
    activations = itemsize * kept_inputs + int(1.5 * itemsize * kept_outputs)
    cached_numbers = sum(layer.kv_heads * (layer.key_size + layer.value_size) for layer in attention_layers(config))
    return Sizes(
        weights=itemsize * spec.layout.parameters,
        adapter=itemsize * spec.parameters,
        optimizer=_OPTIMIZER_BYTES * spec.parameters,
        cache=itemsize * cached_numbers,
        activations=activations,
        recomputed=itemsize * layers * config.hidden_size + 2 * activations // layers,
    )


def attention_layers(config: Any) -> Iterator[AttentionShape]:
    """Yields the shape of each layer that has attention, given a language model's config."""
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    for index, layer_type in enumerate(layer_types):
        if layer_type not in _TYPES_WITHOUT_CACHE:
            layer = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
            heads = getattr(layer, "num_attention_heads", None) or 1
            kv_heads = getattr(layer, "num_key_value_heads", None) or heads
            head_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            key_size = getattr(layer, "qk_head_dim", None) or head_size
            value_size = getattr(layer, "v_head_dim", None) or head_size
            yield AttentionShape(index, heads, kv_heads, key_size, value_size)
