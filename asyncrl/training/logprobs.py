"""From a pack to the logprobs of its scored tokens, or to what a reward head makes of them."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from asyncrl.images.chunks import ImageChunk, images_in
from asyncrl.models.attention import Block, Chain, adopt_trees, tree_hidden
from asyncrl.models.base import BaseModel
from asyncrl.models.vision import Seen
from asyncrl.training.packing import Indices, Microbatch, Packer, pack_rows, pack_trees
from asyncrl.training.scored import scored_positions
from asyncrl.types import Datum

log = logging.getLogger(__name__)

CPU_LOGITS, GPU_LOGITS = 8_000_000, 1 << 25  # in a chunk; glibc would map more than 32 MiB anew each time
CPU_BLOCK, GPU_BLOCK = 128, 1024  # nodes that attend together
CHAIN = 256  # nodes in a row, from which on they attend with no mask


def choose_packing(network: BaseModel) -> Packer:
    def branches(*sequences: list[int]) -> Tensor:
        (tree,) = pack_trees(sequences, 64)
        return _hidden(network, tree, None)[[tree.places[index][-1] for index in (0, 1)]]

    if adopt_trees(network, branches):
        return pack_trees
    log.info("A prefix tree's mask is not valid for this architecture, so each sequence is trained on its own row.")
    return pack_rows


def score(network: BaseModel, pack: Microbatch, data: Sequence[Datum]) -> tuple[Tensor, Tensor]:
    """The logprob and the entropy at each scored token of the pack's sequences, end to end in the pack's order."""
    nodes, temperatures, targets = [], [], []
    for index, places in pack.places.items():
        scored = scored_positions(data[index])
        nodes.append(places[scored])
        temperatures.append(np.full(len(scored), data[index].temperature))
        targets.append(data[index].loss_fn_inputs["target_tokens"][scored])
    # Tokens that follow the same node at the same temperature read one row of logits.
    rows, row_N = np.unique(np.c_[np.concatenate(nodes), np.concatenate(temperatures)], axis=0, return_inverse=True)
    device = network.device
    hidden_R_H = _hidden(network, pack, _seen(network, pack, data))[
        torch.tensor(rows[:, 0], dtype=torch.long, device=device)
    ]
    temperature_R = torch.tensor(rows[:, 1], dtype=torch.float32, device=device)
    target_N = torch.tensor(np.concatenate(targets), dtype=torch.long, device=device)
    row_of_N = torch.tensor(row_N.reshape(-1), device=device)

    logprobs_N, entropy_N = torch.zeros(len(target_N), device=device), torch.zeros(len(target_N), device=device)
    slopes_N_H = torch.zeros(len(target_N), hidden_R_H.shape[1], device=device) if hidden_R_H.requires_grad else None
    size = max(1, (CPU_LOGITS if device.type == "cpu" else GPU_LOGITS) // network.vocab_size)
    for start in range(0, len(rows), size):
        chunk, here = slice(start, start + size), (row_of_N >= start) & (row_of_N < start + size)
        inputs = hidden_R_H[chunk].detach(), temperature_R[chunk], row_of_N[here] - start, target_N[here]
        logprobs_N[here], entropy_N[here], grads = _read(network, *inputs, sloped=slopes_N_H is not None)
        if slopes_N_H is not None and grads is not None:
            slopes_N_H[here] = grads
    if slopes_N_H is None:
        return logprobs_N, entropy_N
    # This adds zero, and gives each logprob its slope. So no logits are kept for the backward pass, or computed again.
    hidden_N_H = hidden_R_H.float()[row_of_N]
    return logprobs_N + ((hidden_N_H - hidden_N_H.detach()) * slopes_N_H).sum(1), entropy_N


def rate(head_A_H: Tensor, network: BaseModel, pack: Microbatch, data: Sequence[Datum]) -> tuple[Tensor, Tensor]:
    """As `score`, with a reward head's outputs for logprobs. A target is the number of an attribute."""
    scored = {index: scored_positions(data[index]) for index in pack.places}
    node_N = np.concatenate([pack.places[index][at] for index, at in scored.items()])
    attribute_N = np.concatenate([data[index].loss_fn_inputs["target_tokens"][at] for index, at in scored.items()])
    rewards_N = (
        _hidden(network, pack, _seen(network, pack, data))[node_N.tolist()].float() * head_A_H[attribute_N.tolist()]
    ).sum(1)
    return rewards_N, torch.zeros_like(rewards_N)


@torch.no_grad()
def _read(
    network: BaseModel, hidden_R_H: Tensor, temperature_R: Tensor, row_N: Tensor, target_N: Tensor, sloped: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's logprob and entropy, and the logprob's derivative by its row's hidden state."""
    with torch.set_grad_enabled(sloped):
        logits_R_V = network.head(hidden_R_H.requires_grad_(sloped))
    is_tempered = bool((temperature_R != 1).any())
    logprobs_R_V = torch.log_softmax(logits_R_V / temperature_R[:, None] if is_tempered else logits_R_V, dim=1)
    logprobs_N, chances_R_V = logprobs_R_V[row_N, target_N], torch.softmax(logprobs_R_V, dim=1)
    entropy_N = -logprobs_R_V.mul_(chances_R_V).nansum(1)[row_N]
    if not sloped:
        return logprobs_N, entropy_N, None
    # One target of each row, its anchor, is taken back through the head: the derivative by the logits is its one-hot
    # less the chances. The row's other logprobs differ from the anchor's only as their logits do.
    anchor_R = target_N.new_zeros(len(hidden_R_H)).scatter_reduce_(0, row_N, target_N, "amax")
    chances_R_V[torch.arange(len(anchor_R), device=anchor_R.device), anchor_R] -= 1
    (against_R_H,) = torch.autograd.grad(logits_R_V, hidden_R_H, chances_R_V)
    own_N_H, anchors_N_H = (network.logit_slopes(at, logits_R_V[row_N, at]) for at in (target_N, anchor_R[row_N]))
    return logprobs_N, entropy_N, (own_N_H - anchors_N_H - against_R_H[row_N]) / temperature_R[row_N, None]


def _seen(network: BaseModel, pack: Microbatch, data: Sequence[Datum]) -> Seen | None:
    if pack.tokens_B_T.min() >= 0:
        return None
    images, shifts_B_T = list[ImageChunk](), np.zeros_like(pack.tokens_B_T)
    for index, nodes in pack.places.items():
        images += images_in(tokens := data[index].model_input.to_ints())
        shifts_B_T.flat[nodes] = network.vision.shifts(tokens)[:-1]
    return Seen(list(dict.fromkeys(images)), shifts_B_T)


def _hidden(network: BaseModel, pack: Microbatch, seen: Seen | None) -> Tensor:
    device, positions_T, ends_T = network.device, pack.positions_T, pack.subtree_ends_T
    tokens_B_T = torch.tensor(pack.tokens_B_T, device=device)
    if positions_T is None or ends_T is None:
        return network.hidden(tokens_B_T, seen).flatten(0, 1)
    blocks = list(_blocks(positions_T, ends_T, min(filter(None, network.windows or ()), default=None), device))
    return tree_hidden(network, tokens_B_T[0], torch.tensor(positions_T, device=device), blocks, seen)


def _blocks(positions_T: Indices, ends_T: Indices, window: int | None, device: torch.device) -> Iterator[Block | Chain]:
    """Nodes are in depth-first order, so a stretch of them sees only itself and its first node's ancestors."""
    size, done, total = CPU_BLOCK if device.type == "cpu" else GPU_BLOCK, 0, len(ends_T)
    runs = pairwise([0, *(np.flatnonzero(np.diff(positions_T) != 1) + 1).tolist(), total])
    # A chain also pays for its ancestors, so it has to be long beside them.
    chains = [
        (a, b) for a, b in runs if b - a >= max(CHAIN, positions_T[a] / 4) and positions_T[b - 1] < (window or total)
    ]
    for first, end in [*chains, (total, total)]:
        for start in range(done, first, size):
            node_Q_1 = np.arange(start, stop := min(start + size, first))[:, None]
            node_K = np.flatnonzero(ends_T[:stop] > start)
            visible_Q_K = (node_K <= node_Q_1) & (node_Q_1 < ends_T[node_K])
            yield Block(node_K, visible_Q_K, positions_T[node_Q_1] - positions_T[node_K], device)
        if first < (done := end):
            yield Chain(end - first, torch.tensor(np.flatnonzero(ends_T[:end] > first), device=device))
