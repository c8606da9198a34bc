"""Measures the learner's speed: its tokens a second, and its share of the GPU's peak (model FLOPs utilisation, MFU).

Only the operations that a step cannot do without are counted. A shared prefix counts once, the frozen weights get no
gradient, and neither the adapter, nor padding, nor a recomputed layer counts at all.
"""

import re
from collections.abc import Sequence

import numpy as np
import torch

from asyncrl.models.attention import first_visible
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of
from asyncrl.models.memory import attention_layers
from asyncrl.training.backend import BackwardResult
from asyncrl.training.packing import Microbatch

# The makers' figures for dense bfloat16 with float32 sums. The first name that matches counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "G?H[128]00": 989,
    "H20": 148,
    "A[18]00": 312,
    "A40": 150,
    "A10": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX A6000": 155,
    "RTX 5090$": 210,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
    "MI300X": 1307,
}


def peak_flops(device: torch.device, dtype: str) -> float | None:
    """Returns the most operations a second that the device can do, or None if that is not known."""
    if device.type != "cuda" or dtype != "bfloat16":
        return None
    name = torch.cuda.get_device_name(device)
    for pattern, tflops in _PEAK_TFLOPS.items():
        if re.search(rf"\b{pattern}\b", name):
            return tflops * 1e12
    return None


class FlopCounter:
    """Counts the floating-point operations of a forward and a backward pass."""

    def __init__(self, files: ModelFiles, has_logits: bool = True) -> None:
        layout = layout_of(files)
        config = files.config.get_text_config()
        weights = sum(shape.inputs * shape.outputs for shape in layout.linear.values())
        for matrices in layout.experts.values():
            weights += layout.experts_per_token * sum(matrix.inputs * matrix.outputs for matrix in matrices.values())
        # A weight takes a multiplication and an addition in each direction. Attention's backward pass takes twice that.
        self._per_token = 4 * weights
        self._per_scored_token = 4 * files.vocab_size * config.hidden_size if has_logits else 0
        self._per_pair = dict.fromkeys(layout.distinct_windows, 0)
        for layer in attention_layers(config):
            self._per_pair[layout.windows[layer.index]] += 6 * layer.heads * (layer.key_size + layer.value_size)

    def count(self, microbatch: Microbatch, scored_tokens: int) -> int:
        positions_T = microbatch.positions_T
        if positions_T is None:
            nodes_T = np.unique(np.concatenate(list(microbatch.nodes_by_datum.values())))
            positions_T = nodes_T % microbatch.tokens_B_T.shape[1]
        flops = self._per_token * len(positions_T) + self._per_scored_token * scored_tokens
        for window, per_pair in self._per_pair.items():
            pairs = int((positions_T - first_visible(positions_T, window) + 1).sum())
            flops += per_pair * pairs
        return flops


def speed_metrics(results: Sequence[BackwardResult]) -> dict[str, float | None]:
    """Returns a step's fields of metrics.jsonl that say how fast its passes were."""
    seconds = sum(result.seconds for result in results)
    at_peak = [result.seconds_at_peak for result in results if result.seconds_at_peak is not None]
    return {
        "learner_tokens_per_second": sum(result.computed_tokens for result in results) / seconds,
        "mfu": sum(at_peak) / seconds if at_peak else None,
        "failed_fast_paths": results[-1].failed_fast_paths,
    }
