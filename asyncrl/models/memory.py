"""Rough sizes in bytes, from a model's shape alone. They leave out the runtime itself, a gigabyte or two."""

from dataclasses import dataclass

from asyncrl.config.schema import Lora
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import ModelLayout


@dataclass(frozen=True)
class Sizes:
    weights: int
    adapter: int  # one version, as it is sampled
    optimizer: int  # the adapter in float32, its gradient and Adam's two moments
    cache: int  # a token's keys and values
    activations: int  # what the backward pass keeps of a token
    recomputed: int  # the same, when only each layer's input is kept


def sizes(files: ModelFiles, lora: Lora, dtype: str) -> Sizes:
    skeleton, text, width = ModelLayout(files), files.config.get_text_config(), 4 if dtype == "float32" else 2
    adapted, layers = skeleton.adapted(lora).values(), text.num_hidden_layers
    adapter = lora.rank * sum(inputs + outputs for inputs, outputs in adapted)
    heads = getattr(text, "num_attention_heads", None) or 1
    head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
    cache = 2 * layers * (getattr(text, "num_key_value_heads", None) or heads) * head_size
    # An adapted layer keeps its input, and the activation or norm after a layer keeps about its output.
    activations = width * sum(inputs + lora.rank for inputs, _ in adapted)
    activations += int(1.5 * width * sum(outputs for _, outputs in skeleton.linear.values()))
    recomputed = width * layers * text.hidden_size + 2 * activations // layers
    return Sizes(width * skeleton.parameters, width * adapter, 16 * adapter, width * cache, activations, recomputed)
