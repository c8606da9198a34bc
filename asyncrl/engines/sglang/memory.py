"""Holds an SGLang server to a share of its GPUs, whatever other processes hold when it starts.

`--mem-fraction-static` cannot do that. SGLang reads the free memory before and after it loads its weights, and gives
its cache `after - (1 - fraction) * before`. So the cache shrinks by whatever a learner holds, or takes between the two
readings. Instead the cache is capped in tokens, and the fraction is set so high that the cap always decides.
"""

from dataclasses import dataclass
from typing import Any

from asyncrl.config.schema import EngineSettings
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of
from asyncrl.models.memory import sizes

STATES_PER_SEQUENCE = 5
"""The most recurrent states that SGLang sets aside for a running request: its own, and those of the prefix cache."""

VISION_RESERVE = 100 << 20
"""The bytes that SGLang keeps out of its cache if the model has a vision tower."""

_MIB = 1 << 20
_UNBINDING_FRACTION = 0.99  # What this holds back is less than the runtime, for which a share leaves room.
_PREFILL_TOKENS = 2048  # SGLang's default grows with the whole GPU, and so would its activations and prefill graphs.
_LARGEST_STATE_WIDTH = 512  # A recurrent layer's state has at most about this many numbers for each hidden unit.


@dataclass(frozen=True)
class ServerMemory:
    """What a server takes of each of its GPUs, in bytes."""

    runtime: int
    """Its CUDA context, activations and CUDA graphs, which come on top of its share."""
    weights: int
    """The model and the adapter slots."""
    token: int
    """The keys and values of one token."""
    state: int
    """One state of all recurrent layers, or 0 if the model has none."""
    max_sequences: int

    def least_cache(self, tokens: int) -> int:
        """Returns the smallest cache in which `flags` makes room for one sequence of this length."""
        return tokens * self.token + max(self._least_states, tokens * self.token if self.state else 0)

    def flags(self, share_bytes: float) -> list[str]:
        """Returns the flags that keep the weights and the cache within a share, or [] if it has no room for a cache."""
        cache_bytes = int(share_bytes) - self.weights
        if cache_bytes < self.least_cache(1):
            return []
        flags = ["--mem-fraction-static", str(_UNBINDING_FRACTION), "--chunked-prefill-size", str(_PREFILL_TOKENS)]
        if self.state:
            # Without this flag the states would take about half of whatever is free. The pool has one spare state.
            fitting_states = max(self._least_states, cache_bytes // 2) // self.state - 1
            states = min(fitting_states, STATES_PER_SEQUENCE * self.max_sequences)
            cache_bytes -= (states + 1) * self.state
            flags += ["--max-mamba-cache-size", str(states)]
        return [*flags, "--max-total-tokens", str(cache_bytes // self.token)]

    @property
    def _least_states(self) -> int:
        return (STATES_PER_SEQUENCE + 1) * self.state


def server_memory(config: EngineSettings, files: ModelFiles, served: ServedAdapter | None, slots: int) -> ServerMemory:
    """Estimates the memory of a server that has this many adapter slots. `served` is None if it takes no adapters."""
    ranks = config.rollout.sglang.tensor_parallel
    max_sequences = config.rollout.max_sequences
    itemsize = 4 if config.dtype == "float32" else 2
    adapter_bytes = itemsize * served.parameters if served else 0  # Each rank holds most of an adapter.
    reserve = VISION_RESERVE if hasattr(files.config, "vision_config") else 0
    return ServerMemory(
        runtime=_runtime_bytes(max_sequences, files.context, ranks) + reserve,
        weights=itemsize * layout_of(files).parameters // ranks + slots * adapter_bytes,
        token=max(1, _token_bytes(config, files, itemsize)),
        state=state_bytes(files, itemsize) // ranks,
        max_sequences=max_sequences,
    )


def state_bytes(files: ModelFiles, itemsize: int) -> int:
    """Returns the size of one sequence's state in all recurrent layers. A scan's state is in float32."""
    layout = layout_of(files)
    config = files.config.get_text_config()
    if layout.has_unknown_mixers:
        return int(config.num_hidden_layers * config.hidden_size * _LARGEST_STATE_WIDTH * 4)
    if not layout.recurrent:
        return 0
    scan_numbers, convolution_numbers = _state_numbers(config)
    return len(layout.recurrent) * (4 * scan_numbers + itemsize * convolution_numbers)


def _state_numbers(config: Any) -> tuple[int, int]:
    """Returns how many numbers a recurrent layer keeps for its scan, and for its convolution."""
    if hasattr(config, "linear_num_value_heads"):  # Gated DeltaNet
        values = config.linear_num_value_heads * config.linear_value_head_dim
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        return values * config.linear_key_head_dim, (values + 2 * keys) * (config.linear_conv_kernel_dim - 1)
    if hasattr(config, "mamba_num_heads"):  # Mamba2
        values = config.mamba_num_heads * config.mamba_head_dim
        keys = config.n_groups * config.ssm_state_size
        return values * config.ssm_state_size, (values + 2 * keys) * (config.conv_kernel - 1)
    if hasattr(config, "conv_L_cache"):  # LFM2's short convolution
        return 0, config.hidden_size * (config.conv_L_cache - 1)
    return config.hidden_size * _LARGEST_STATE_WIDTH, 0


def _token_bytes(config: EngineSettings, files: ModelFiles, itemsize: int) -> int:
    """Returns one rank's part of a token's keys and values. Ranks beyond the number of heads hold copies."""
    model = files.config.get_text_config()
    if getattr(model, "kv_lora_rank", None):  # With latent attention, every rank caches the whole latent.
        return int(itemsize * model.num_hidden_layers * (model.kv_lora_rank + model.qk_rope_head_dim))
    layers = model.per_layer_config if getattr(model, "is_heterogeneous", False) else [model]
    ranks = config.rollout.sglang.tensor_parallel
    heads: int = min(getattr(layer, "num_key_value_heads", None) or ranks for layer in layers)
    return sizes(files, config.lora, config.dtype).cache // min(ranks, heads)


def _runtime_bytes(max_sequences: int, context: int, ranks: int) -> int:
    """Follows the rule of thumb by which SGLang chooses its own default fraction, and adds what that leaves out."""
    metadata = (512 + 128 * ranks) * _MIB
    activations = 3 * _PREFILL_TOKENS * _MIB // 2
    graphs = (2 * max_sequences + 400) * _MIB  # Those for decoding, and those for prefill.
    cuda_context = 600 * _MIB
    token_table = 4 * max_sequences * context
    return metadata + activations + graphs + cuda_context + token_table
