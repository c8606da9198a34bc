"""Runs the model's body over a microbatch, with its images and the experts that the sampler chose."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from asyncrl.images.chunks import ImageChunk, images_in
from asyncrl.models.base import BaseModel
from asyncrl.models.device import upload
from asyncrl.models.flex_tree import TILE
from asyncrl.models.routing import Routing
from asyncrl.models.tree_pass import enable_trees
from asyncrl.models.vision import ImageInputs
from asyncrl.models.whole_trees import hidden_of_rows, hidden_of_tree, uses_flex_attention
from asyncrl.training.packing import Microbatch, Packer, pack_rows, pack_trees, padded_tree
from asyncrl.types import UNKNOWN_EXPERT, Datum

log = logging.getLogger(__name__)


def choose_packing(model: BaseModel) -> Packer:
    """Returns `pack_trees` and switches the model to prefix trees, if a trial shows that they give its own results.

    Otherwise it returns `pack_rows`.
    """

    def last_hidden_states(first: list[int], second: list[int]) -> Tensor:
        (tree,) = pack_trees([first, second], budget=64)
        last_nodes = [tree.nodes_by_datum[0][-1], tree.nodes_by_datum[1][-1]]
        return _run_body(model, tree, None, None)[last_nodes]

    if enable_trees(model, last_hidden_states):
        return pack_trees
    log.info("This model cannot use prefix trees, so each sequence is trained on its own row.")
    return pack_rows


def hidden_states(
    model: BaseModel, microbatch: Microbatch, data: Sequence[Datum], nodes: np.ndarray
) -> tuple[Tensor, Routing]:
    """Runs the microbatch through the model's body. Returns each of the `nodes`' last hidden state, and the routing."""
    if uses_flex_attention(model, microbatch.size):
        microbatch = padded_tree(microbatch, TILE)
    routing = _replayed_routing(model, microbatch, data)
    hidden_T_H = _run_body(model, microbatch, _image_inputs(model, microbatch, data), routing)
    return hidden_T_H.index_select(0, upload(nodes, model.device, torch.long)), routing


def _replayed_routing(model: BaseModel, microbatch: Microbatch, data: Sequence[Datum]) -> Routing:
    """Returns the routing that sends each node to the experts that its datum names, if it names any."""
    routes_T_L_K = None
    for index, nodes in microbatch.nodes_by_datum.items():
        routes = data[index].routes
        if routes is not None and model.mixture.replays_routes:
            if routes_T_L_K is None:
                routes_T_L_K = np.full((microbatch.size, *routes.shape[1:]), UNKNOWN_EXPERT, routes.dtype)
            routes_T_L_K[nodes] = routes
    if routes_T_L_K is None:
        return Routing()
    return Routing(upload(routes_T_L_K, model.device))


def _image_inputs(model: BaseModel, microbatch: Microbatch, data: Sequence[Datum]) -> ImageInputs | None:
    """Returns the microbatch's images and how they shift each node's position, or None if it has only text."""
    if microbatch.tokens_B_T.min() >= 0:  # An image's tokens are negative.
        return None
    images: list[ImageChunk] = []
    shifts_B_T = np.zeros_like(microbatch.tokens_B_T)
    for index, nodes in microbatch.nodes_by_datum.items():
        tokens = data[index].model_input.to_ints()
        images += images_in(tokens)
        shifts_B_T.flat[nodes] = model.vision.shifts(tokens)[:-1]
    distinct_images = list(dict.fromkeys(images))
    return ImageInputs(distinct_images, microbatch.tokens_B_T, shifts_B_T)


def _run_body(model: BaseModel, microbatch: Microbatch, images: ImageInputs | None, routing: Routing | None) -> Tensor:
    """Returns the last hidden state of every node."""
    tokens_B_T = upload(microbatch.tokens_B_T, model.device)
    if microbatch.positions_T is None or microbatch.subtree_ends_T is None:
        return hidden_of_rows(model, tokens_B_T, images, routing)
    return hidden_of_tree(model, tokens_B_T[0], microbatch.positions_T, microbatch.subtree_ends_T, images, routing)
