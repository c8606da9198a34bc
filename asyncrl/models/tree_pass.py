"""Runs a model's body over a prefix tree, for the sampler and the learner.

The tree's attention plugs into transformers' attention interface, and a family's `Mixer` replaces its recurrent layers.
The rest of the family's code runs as it is. The suffix Q is for the tokens of the pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from asyncrl.models.attention import Attention, Scoring, Window
from asyncrl.models.base import BaseModel
from asyncrl.models.compiler import never_compiled, replace_forward
from asyncrl.models.family import Mixer
from asyncrl.models.fast_paths import FastPath
from asyncrl.models.recurrence import Recurrence
from asyncrl.models.routing import Routing
from asyncrl.models.vision import ImageInputs

_IMPLEMENTATION = "asyncrl_tree"

KvStore = Callable[[tuple[int, str], Tensor], Tensor]
"""Takes a layer's new keys or values, and returns the whole table that the attention reads."""


def _new_keys_only(name: tuple[int, str], new: Tensor) -> Tensor:
    return new


@dataclass(frozen=True)
class Tree:
    """How the tokens of one forward pass are related."""

    positions_Q: Tensor
    attention: Mapping[Window | None, Attention]
    """It has an entry for each of `ModelLayout.distinct_windows`."""
    recurrence: Recurrence | None
    """It is None for a model without recurrent layers."""
    kv_store: KvStore = _new_keys_only


@dataclass(frozen=True)
class _TreePlan:
    """What transformers hands on to every attention layer and recurrent layer of a pass."""

    model: BaseModel
    tree: Tree


def tree_hidden(
    model: BaseModel, tokens_Q: Tensor, tree: Tree, images: ImageInputs | None, routing: Routing | None = None
) -> Tensor:
    """Returns the last hidden state of each token."""
    unused_mask = torch.zeros(1, 1, 1, 1, device=model.device)  # Given a 4D mask, transformers builds none.
    hidden_1_Q_H = model.hidden(
        tokens_Q[None],
        images,
        routing,
        position_ids=tree.positions_Q[None],
        attention_mask=unused_mask,
        tree_plan=_TreePlan(model, tree),
    )
    return hidden_1_Q_H.squeeze(0)


@torch.no_grad()
def enable_trees(model: BaseModel, run_branches: Callable[[list[int], list[int]], Tensor]) -> bool:
    """Switches the model to prefix trees if they pass a trial, and returns whether it did.

    `run_branches` takes two sequences with a common prefix, and returns the hidden state of each one's last token.
    """
    if not model.layout.allows_trees:
        return False
    tokens = model.trial_tokens(24).tolist()
    branches = (tokens[:16], tokens[:4] + tokens[16:])
    previous_implementation = model.body.config._attn_implementation

    def matches_own_forward_pass() -> bool:
        expected = [model.hidden(torch.tensor([branch], device=model.device))[0, -1] for branch in branches]
        _install_mixers(model)
        model.body.set_attn_implementation(_IMPLEMENTATION)
        return model.agree(run_branches(*branches), torch.stack(expected))

    with model.mixture.fixed_routes():
        if not model.fast_paths.try_out(FastPath.PREFIX_TREES, matches_own_forward_pass):
            model.body.set_attn_implementation(previous_implementation)
    return model.uses_trees


def _install_mixers(model: BaseModel) -> None:
    mixer = model.family.mixer
    for path in model.layout.recurrent:
        assert mixer is not None
        layer = model.model.get_submodule(path)
        replace_forward(layer, partial(_mix, mixer, layer, layer.forward))


def _mix(mixer: Mixer, layer: Any, own_forward: Callable[..., Tensor], hidden_states: Tensor, **options: Any) -> Tensor:
    """Runs a recurrent layer. A pass that has no plan gets the layer's own code."""
    plan: _TreePlan | None = options.get("tree_plan")
    if plan is None:
        return own_forward(hidden_states, **options)
    assert plan.tree.recurrence is not None
    return mixer.forward(layer, hidden_states[0], plan.tree.recurrence)[None]


@never_compiled
def _tree_attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface. A pass that has no plan gets ordinary attention."""
    if options.get("position_bias") is not None:
        raise NotImplementedError("its attention has a position bias")
    scoring = Scoring(options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"), options.get("s_aux"))
    plan: _TreePlan | None = options.get("tree_plan")
    if plan is None:
        assert scoring.sinks_H is None and not scoring.soft_cap, "ordinary attention has no sinks and no soft cap"
        return _sdpa(layer, query, key, value, attention_mask, **options)[0], None

    tree = plan.tree
    window = plan.model.layout.windows[layer.layer_idx]
    sliding_size = window.size if window and not window.is_chunked else None
    if (options.get("sliding_window") or None) != sliding_size:  # The trial is too short to show a wrong window.
        raise NotImplementedError("a layer and the model's config name different windows")
    query = _rescaled(plan, layer, query)

    all_keys = tree.kv_store((layer.layer_idx, "keys"), _by_token(key))
    all_values = tree.kv_store((layer.layer_idx, "values"), _by_token(value))
    return tree.attention[window](_by_token(query), all_keys, all_values, scoring)[None], None


def _by_token(states: Tensor) -> Tensor:
    """Turns transformers' axes (1, heads, tokens, size) into (tokens, heads, size). Its gradient is a view as well."""
    return states.squeeze(0).transpose(0, 1)


def _rescaled(plan: _TreePlan, layer: Any, query: Tensor) -> Tensor:
    """Corrects queries that the layer has scaled by their index in the pass, as if that were their position."""
    query_scale = plan.model.family.query_scale
    if query_scale is None:
        return query
    positions_Q = plan.tree.positions_Q
    right_Q = query_scale(layer, positions_Q)
    applied_Q = query_scale(layer, torch.arange(len(positions_Q), device=query.device))
    if right_Q is None or applied_Q is None:
        return query
    return (query * (right_Q / applied_Q)[:, None]).to(query.dtype)


_sdpa = transformers.AttentionInterface()["sdpa"]
transformers.AttentionInterface.register(_IMPLEMENTATION, _tree_attention)
transformers.AttentionMaskInterface.register(_IMPLEMENTATION, transformers.AttentionMaskInterface()["sdpa"])
