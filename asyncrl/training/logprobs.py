"""Computes the logprobs of a microbatch's scored tokens, or a reward head's outputs at them.

Logits are the largest tensors of a step, so they exist only one chunk at a time. While a chunk exists, each logprob's
gradient with respect to its hidden state is computed too. The backward pass needs only those gradients, so no logits
are kept for it or computed again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.base import BaseModel
from asyncrl.models.routing import Routing
from asyncrl.training.hidden_states import hidden_states, replayed_routing
from asyncrl.training.packing import Microbatch
from asyncrl.training.scored import scored_positions
from asyncrl.types import Datum

# The most logits in a chunk. A CPU's chunk stays below 32 MiB, above which glibc would map new pages each time.
CPU_LOGITS = 8_000_000
GPU_LOGITS = 1 << 25


class TokenScores(NamedTuple):
    """The results at a microbatch's scored tokens, end to end in the order of its sequences."""

    logprobs_N: Tensor
    entropy_N: Tensor
    routing: Routing


class _ScoredNodes(NamedTuple):
    """For each scored token: the node that predicts it, the token itself, and its sampling temperature."""

    nodes_N: np.ndarray
    targets_N: np.ndarray
    temperatures_N: np.ndarray


class _ChunkScores(NamedTuple):
    logprobs_N: Tensor
    entropy_N: Tensor
    grads_N_H: Tensor | None
    """Each logprob's gradient with respect to the hidden state that predicts it."""


def token_logprobs(model: BaseModel, microbatch: Microbatch, data: Sequence[Datum]) -> TokenScores:
    """Returns the logprob and the entropy at each scored token, both at the token's sampling temperature."""
    device = model.device
    scored = _scored_nodes(microbatch, data)
    # Tokens that follow the same node at the same temperature share one row of logits.
    keys_N_2 = np.column_stack([scored.nodes_N, scored.temperatures_N])
    keys_R_2, row_indices = np.unique(keys_N_2, axis=0, return_inverse=True)
    routing = replayed_routing(model, microbatch, data)
    hidden_R_H = hidden_states(model, microbatch, data, keys_R_2[:, 0], routing)
    temperatures_R = torch.tensor(keys_R_2[:, 1], dtype=torch.float32, device=device)
    targets_N = torch.tensor(scored.targets_N, dtype=torch.long, device=device)
    rows_N = torch.tensor(row_indices.reshape(-1), device=device)

    needs_grad = hidden_R_H.requires_grad
    logprobs_N = torch.zeros(len(targets_N), device=device)
    entropy_N = torch.zeros(len(targets_N), device=device)
    grads_N_H = torch.zeros(len(targets_N), hidden_R_H.shape[1], device=device) if needs_grad else None
    max_logits = CPU_LOGITS if device.type == "cpu" else GPU_LOGITS
    chunk_rows = max(1, max_logits // model.vocab_size)
    for start in range(0, len(hidden_R_H), chunk_rows):
        stop = start + chunk_rows
        in_chunk_N = (rows_N >= start) & (rows_N < stop)
        chunk = _score_chunk(
            model,
            hidden_R_H[start:stop].detach(),
            temperatures_R[start:stop],
            rows_N[in_chunk_N] - start,
            targets_N[in_chunk_N],
            needs_grad,
        )
        logprobs_N[in_chunk_N] = chunk.logprobs_N
        entropy_N[in_chunk_N] = chunk.entropy_N
        if grads_N_H is not None and chunk.grads_N_H is not None:
            grads_N_H[in_chunk_N] = chunk.grads_N_H
    if grads_N_H is None:
        return TokenScores(logprobs_N, entropy_N, routing)

    # Adding this zero connects each logprob to its hidden state in the autograd graph, with the gradient from above.
    hidden_N_H = hidden_R_H.float().index_select(0, rows_N)  # Its backward pass sums in a fixed order.
    zero_with_grad_N = ((hidden_N_H - hidden_N_H.detach()) * grads_N_H).sum(1)
    return TokenScores(logprobs_N + zero_with_grad_N, entropy_N, routing)


def reward_head_outputs(
    head_A_H: Tensor, model: BaseModel, microbatch: Microbatch, data: Sequence[Datum]
) -> TokenScores:
    """Returns a reward head's outputs in place of logprobs, with zero entropy. A target is an attribute's index."""
    scored = _scored_nodes(microbatch, data)
    routing = replayed_routing(model, microbatch, data)
    hidden_N_H = hidden_states(model, microbatch, data, scored.nodes_N, routing).float()
    rewards_N = (hidden_N_H * head_A_H[scored.targets_N.tolist()]).sum(1)
    return TokenScores(rewards_N, torch.zeros_like(rewards_N), routing)


def _scored_nodes(microbatch: Microbatch, data: Sequence[Datum]) -> _ScoredNodes:
    nodes = []
    targets = []
    temperatures = []
    for index, path in microbatch.nodes_by_datum.items():
        datum = data[index]
        positions = scored_positions(datum)
        nodes.append(path[positions])
        targets.append(datum.loss_fn_inputs["target_tokens"][positions])
        temperatures.append(np.full(len(positions), datum.temperature))
    return _ScoredNodes(np.concatenate(nodes), np.concatenate(targets), np.concatenate(temperatures))


@torch.no_grad()
def _score_chunk(
    model: BaseModel, hidden_R_H: Tensor, temperatures_R: Tensor, rows_N: Tensor, targets_N: Tensor, needs_grad: bool
) -> _ChunkScores:
    """Scores the tokens that one chunk of rows predicts. `rows_N` gives each token's row within the chunk."""
    with torch.set_grad_enabled(needs_grad):
        logits_R_V = model.head(hidden_R_H.requires_grad_(needs_grad))
    if (temperatures_R != 1).any():
        logprobs_R_V = torch.log_softmax(logits_R_V / temperatures_R[:, None], dim=1)
    else:
        logprobs_R_V = torch.log_softmax(logits_R_V, dim=1)
    logprobs_N = logprobs_R_V[rows_N, targets_N]
    probs_R_V = torch.softmax(logprobs_R_V, dim=1)
    entropy_N = -logprobs_R_V.mul_(probs_R_V).nansum(1)[rows_N]  # In place, to save a tensor of this size.
    if not needs_grad:
        return _ChunkScores(logprobs_N, entropy_N, None)

    # Only one target of each row, its anchor, is backpropagated through the head. The gradient of its negative logprob
    # with respect to the logits is the probabilities minus its one-hot vector.
    anchors_R = targets_N.new_zeros(len(hidden_R_H)).scatter_reduce_(0, rows_N, targets_N, "amax")
    probs_R_V[torch.arange(len(anchors_R), device=anchors_R.device), anchors_R] -= 1
    (anchor_nll_grads_R_H,) = torch.autograd.grad(logits_R_V, hidden_R_H, probs_R_V)

    # The logprob of any other target in the row differs from the anchor's only as their two logits do.
    anchors_N = anchors_R[rows_N]
    target_logit_grads_N_H = model.logit_grads(targets_N, logits_R_V[rows_N, targets_N])
    anchor_logit_grads_N_H = model.logit_grads(anchors_N, logits_R_V[rows_N, anchors_N])
    grads_N_H = target_logit_grads_N_H - anchor_logit_grads_N_H - anchor_nll_grads_R_H[rows_N]
    return _ChunkScores(logprobs_N, entropy_N, grads_N_H / temperatures_R[rows_N, None])
