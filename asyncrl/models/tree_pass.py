"""Runs a model's body over a prefix tree, for the sampler and the learner.

The tree's attention plugs into transformers' attention interface, and a family's `Mixer` replaces its recurrent layers.
The rest of the family's code runs as it is. The suffix Q is for the tokens of the pass.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from asyncrl.models.attention import Block, Chain, Window, attend
from asyncrl.models.base import BaseModel
from asyncrl.models.family import Mixer
from asyncrl.models.recurrence import Recurrence
from asyncrl.models.routing import Routing
from asyncrl.models.vision import ImageInputs
from asyncrl.runtime.errors import first_line

log = logging.getLogger(__name__)

_IMPLEMENTATION = "asyncrl_tree"

KvStore = Callable[[tuple[int, str], Tensor], Tensor]
"""Takes a layer's new keys or values, and returns the whole table that the blocks' `keys_K` index."""


def _new_keys_only(name: tuple[int, str], new: Tensor) -> Tensor:
    return new


@dataclass(frozen=True)
class Tree:
    """How the tokens of one forward pass are related."""

    positions_Q: Tensor
    blocks: Mapping[Window | None, Sequence[Block | Chain]]
    """For each of `ModelLayout.distinct_windows`, the tokens in order, cut into blocks."""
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
    return hidden_1_Q_H[0]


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
    with model.mixture.fixed_routes():
        expected = [model.hidden(torch.tensor([branch], device=model.device))[0, -1] for branch in branches]
        _install_mixers(model)
        try:
            model.body.set_attn_implementation(_IMPLEMENTATION)
            model.uses_trees = model.agree(run_branches(*branches), torch.stack(expected))
            cause = "its results differ from the model's own"
        except Exception as error:  # A model can break the interface's conventions in any way.
            cause = first_line(error)
    if not model.uses_trees:
        log.warning("Prefix trees failed their trial on this model (%s).", cause)
        model.body.set_attn_implementation(previous_implementation)
    return model.uses_trees


def _install_mixers(model: BaseModel) -> None:
    mixer = model.family.mixer
    for path in model.layout.recurrent:
        assert mixer is not None
        layer = model.model.get_submodule(path)
        layer.forward = partial(_mix, mixer, layer, layer.forward)


def _mix(mixer: Mixer, layer: Any, own_forward: Callable[..., Tensor], hidden_states: Tensor, **options: Any) -> Tensor:
    """Runs a recurrent layer. A pass that has no plan gets the layer's own code."""
    plan: _TreePlan | None = options.get("tree_plan")
    if plan is None:
        return own_forward(hidden_states, **options)
    assert plan.tree.recurrence is not None
    return mixer.forward(layer, hidden_states[0], plan.tree.recurrence)[None]


def _tree_attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface. A pass that has no plan gets ordinary attention."""
    if any(options.get(name) is not None for name in ("softcap", "position_bias")):
        raise NotImplementedError("its attention has a soft cap or a position bias")
    sinks = options.get("s_aux")
    plan: _TreePlan | None = options.get("tree_plan")
    if plan is None:
        assert sinks is None, "ordinary attention has no sinks"
        return _sdpa(layer, query, key, value, attention_mask, **options)[0], None

    tree = plan.tree
    window = plan.model.layout.windows[layer.layer_idx]
    sliding_size = window.size if window and not window.is_chunked else None
    if (options.get("sliding_window") or None) != sliding_size:  # The trial is too short to show a wrong window.
        raise NotImplementedError("a layer and the model's config name different windows")
    query = _rescaled(plan, layer, query)

    all_keys = tree.kv_store((layer.layer_idx, "keys"), key[0].transpose(0, 1))
    all_values = tree.kv_store((layer.layer_idx, "values"), value[0].transpose(0, 1))
    blocks = tree.blocks[window]
    outputs = []
    for block, queries in zip(blocks, query.split([block.size for block in blocks], dim=2), strict=True):
        keys = all_keys.index_select(0, block.keys_K).transpose(0, 1)[None]
        values = all_values.index_select(0, block.keys_K).transpose(0, 1)[None]
        output = attend(block, queries, keys, values, options.get("scaling"), sinks)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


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
