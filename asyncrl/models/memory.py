"""Estimates the memory that a model needs from its shape alone. It leaves out the runtime itself, a gigabyte or two."""

from dataclasses import dataclass

from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles

# Training keeps four float32 numbers for each adapter parameter: its value, its gradient and Adam's two moments.
_OPTIMIZER_BYTES = 16


@dataclass(frozen=True)
class Sizes:
    """The sizes of a run's parts, in bytes."""

    weights: int
    adapter: int  # one policy version, as it is sampled
    optimizer: int
    cache: int  # the keys and values of one token
    activations: int  # what the backward pass keeps of one token
    recomputed: int  # the same, when only each layer's input is kept


def sizes(files: ModelFiles, lora: Lora, dtype: str) -> Sizes:
    """Estimates the sizes for this model and adapter, with weights of this dtype."""
    spec = AdapterSpec(files, lora)
    config = files.config.get_text_config()
    itemsize = 4 if dtype == "float32" else 2
    layers = config.num_hidden_layers
    adapter_parameters = lora.rank * sum(shape.inputs + shape.outputs for shape in spec.layers.values())

    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads

    # An adapted layer keeps its input, and the activation or norm after a layer keeps about its output.
    kept_inputs = sum(shape.inputs + lora.rank for shape in spec.layers.values())
    kept_outputs = sum(shape.outputs for shape in spec.layout.linear.values())
    activations = itemsize * kept_inputs + int(1.5 * itemsize * kept_outputs)
    return Sizes(
        weights=itemsize * spec.layout.parameters,
        adapter=itemsize * adapter_parameters,
        optimizer=_OPTIMIZER_BYTES * adapter_parameters,
        cache=itemsize * 2 * layers * kv_heads * head_size,
        activations=activations,
        recomputed=itemsize * layers * config.hidden_size + 2 * activations // layers,
    )
