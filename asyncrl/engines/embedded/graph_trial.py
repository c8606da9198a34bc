"""Tries out decode graphs on the real model, before they are trusted with sampling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asyncrl.engines.embedded.caches import NewTokens, TreeCache
from asyncrl.engines.embedded.cuda_graphs import has_graphs
from asyncrl.engines.embedded.decode_graphs import DecodeGraphs
from asyncrl.engines.embedded.lora import LoraSwitch
from asyncrl.models.base import BaseModel
from asyncrl.models.fast_paths import FastPath

_PROMPT_LENGTHS = (30, 21, 9)
_VERSIONS = (1, 1, 1, 2, 2)  # The first step is the prefill, and the second records the graph.


@torch.inference_mode()
def enable_decode_graphs(model: BaseModel, switch: LoraSwitch) -> bool:
    """Returns whether graphs may be used. They must follow new tokens, longer sequences and a new adapter."""
    if not has_graphs(model.device) or not model.uses_trees or model.layout.experts or model.layout.recurrent:
        return False
    tokens = iter(model.trial_tokens(sum(_PROMPT_LENGTHS) + len(_PROMPT_LENGTHS) * len(_VERSIONS)).tolist())
    lengths_by_step = [_PROMPT_LENGTHS, *[(1,) * len(_PROMPT_LENGTHS)] * (len(_VERSIONS) - 1)]
    steps: list[NewTokens] = []
    for lengths in lengths_by_step:
        steps.append({sequence: [next(tokens) for _ in range(length)] for sequence, length in enumerate(lengths)})
    weights = {version: switch.trial_weights(version) for version in set(_VERSIONS)}

    def last_hidden(cache: TreeCache, versions: Sequence[int] = _VERSIONS) -> Tensor:
        for version, new_tokens in zip(versions, steps, strict=True):
            with switch.using(weights[version]):
                hidden, _ = cache.extend(new_tokens, version)
        return hidden

    def matches_plain_steps() -> bool:
        ours = last_hidden(TreeCache(model, DecodeGraphs(model, switch)))
        with_first_adapter = last_hidden(TreeCache(model), _VERSIONS[:1] * len(_VERSIONS))
        return model.agree_rather(ours, last_hidden(TreeCache(model)), with_first_adapter)

    model.fast_paths.try_out(FastPath.DECODE_GRAPHS, matches_plain_steps)
    return FastPath.DECODE_GRAPHS in model.fast_paths
