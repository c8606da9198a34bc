"""Computes the sequences of several adapters in one forward pass, so that the base weights are read once for all."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from asyncrl.engines.embedded.caches import NewTokens, TreeCache
from asyncrl.engines.embedded.lora import LoraSwitch, LoraWeights
from asyncrl.models.base import BaseModel
from asyncrl.models.fast_paths import FastPath


def extend_together(
    cache: TreeCache, switch: LoraSwitch, tokens: Mapping[int, NewTokens], weights: Mapping[int, LoraWeights]
) -> tuple[Tensor, list[int]]:
    """Appends tokens to sequences, each under its version's weights. It returns what `Cache.extend` does."""

    def using(ranges: list[tuple[slice, int]]) -> AbstractContextManager[None]:
        return switch.using_for_tokens([(span, weights[version]) for span, version in ranges])

    return cache.extend_together(tokens, using)


def enable_mixed_adapters(model: BaseModel, switch: LoraSwitch) -> bool:
    """Returns whether adapters may share a pass. They may if every adapted layer takes one row for each token."""
    if not model.uses_trees or model.layout.experts:
        return False

    def matches_separate_passes() -> bool:
        weights = {version: switch.trial_weights(version) for version in (1, 2)}
        prompt = model.trial_tokens(8).tolist()
        tokens: dict[int, NewTokens] = {1: {"first": prompt[:5]}, 2: {"second": prompt}}
        together, _ = extend_together(TreeCache(model), switch, tokens, weights)

        def separate(weights_by_version: Mapping[int, LoraWeights]) -> Tensor:
            results = []
            for version, new_tokens in tokens.items():
                with switch.using(weights_by_version[version]):
                    hidden, _ = TreeCache(model).extend(new_tokens, version)
                results.append(hidden)
            return torch.cat(results)

        return model.agree_rather(together, separate(weights), separate({1: weights[2], 2: weights[1]}))

    return model.fast_paths.try_out(FastPath.MIXED_ADAPTERS, matches_separate_passes)
