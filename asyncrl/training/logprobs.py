"""Computes the logprobs of a microbatch's scored tokens, or a reward head's outputs at them.

Logits are the largest tensors of a step, so they exist only one chunk at a time. While a chunk exists, each logprob's
gradient with respect to its hidden state is computed too. The backward pass needs only those gradients, so no logits
are kept for it or computed again.

Shape suffixes: N is the scored tokens, R the rows of logits, V the vocabulary, and H the hidden size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.base import BaseModel, LogitForm
from asyncrl.models.compiler import compiled, fix_sizes
from asyncrl.models.device import upload
from asyncrl.models.fast_paths import FastPath
from asyncrl.models.routing import Routing
from asyncrl.training.hidden_states import hidden_states
from asyncrl.training.packing import Microbatch
from asyncrl.training.scored import scored_positions
from asyncrl.types import Datum, Ints

# The most logits in a chunk. A CPU's chunk stays below 32 MiB, above which glibc would map new pages each time.
CPU_LOGITS = 8_000_000
GPU_LOGITS = 1 << 27
_MIN_FUSED_ROWS = 2  # torch would compile a kernel of its own for one row.


class TokenScores(NamedTuple):
    """The results at a microbatch's scored tokens, end to end in the order of its sequences."""

    logprobs_N: Tensor
    entropy_N: Tensor
    routing: Routing
    logits_N: Tensor | None = None


class _ScoredNodes(NamedTuple):
    """For each scored token: the node that predicts it, the token itself, and how it was sampled."""

    nodes_N: np.ndarray
    targets_N: np.ndarray
    temperatures_N: np.ndarray
    set_numbers_N: np.ndarray
    """Each token's kept set, as an index into `kept_sets`."""
    kept_sets: list[Ints]
    """The distinct kept sets. The first is empty, and stands for the whole vocabulary."""


class _ChunkScores(NamedTuple):
    logprobs_N: Tensor
    entropy_N: Tensor
    grads_N_H: Tensor | None
    """Each logprob's gradient with respect to the hidden state that predicts it."""


def token_logprobs(
    model: BaseModel, microbatch: Microbatch, data: Sequence[Datum], with_logits: bool = False
) -> TokenScores:
    """Returns the logprob and the entropy at each scored token, both of the distribution that it was sampled from."""
    device = model.device
    scored = _scored_nodes(microbatch, data)
    # Tokens that follow the same node, at the same temperature and with the same kept set, share one row of logits.
    keys_N_3 = np.column_stack([scored.nodes_N, scored.temperatures_N, scored.set_numbers_N])
    keys_R_3, row_indices = np.unique(keys_N_3, axis=0, return_inverse=True)
    hidden_R_H, routing = hidden_states(model, microbatch, data, keys_R_3[:, 0])
    rows_N = row_indices.reshape(-1)

    # The chunks are planned on the host, so that nothing here waits for the device.
    needs_grad = hidden_R_H.requires_grad
    max_logits = CPU_LOGITS if device.type == "cpu" else GPU_LOGITS
    chunk_rows = max(1, max_logits // model.vocab_size)
    chunks = []
    tokens_by_chunk = []
    for start in range(0, len(hidden_R_H), chunk_rows):
        rows = slice(start, start + chunk_rows)
        tokens = np.flatnonzero((rows_N >= rows.start) & (rows_N < rows.stop))
        hidden = hidden_R_H[rows].detach().requires_grad_(needs_grad)
        is_excluded = _excluded_tokens(model, [scored.kept_sets[int(number)] for number in keys_R_3[rows, 2]])
        targets = scored.targets_N[tokens]
        chunks.append(_score_chunk(model, hidden, keys_R_3[rows, 1], is_excluded, rows_N[tokens] - start, targets))
        tokens_by_chunk.append(tokens)
    order_N = upload(np.argsort(np.concatenate(tokens_by_chunk)), device)
    logprobs_N = torch.cat([chunk.logprobs_N for chunk in chunks])[order_N]
    entropy_N = torch.cat([chunk.entropy_N for chunk in chunks])[order_N]
    logits_N = _target_logits(model, hidden_R_H, rows_N, scored.targets_N) if with_logits else None
    if not needs_grad:
        return TokenScores(logprobs_N, entropy_N, routing, logits_N)

    # Adding this zero connects each logprob to its hidden state in the autograd graph, with the gradient from above.
    grads_N_H = torch.cat([chunk.grads_N_H for chunk in chunks if chunk.grads_N_H is not None])[order_N]
    hidden_N_H = hidden_R_H.float().index_select(0, upload(rows_N, device))  # Its backward pass sums in a fixed order.
    zero_with_grad_N = ((hidden_N_H - hidden_N_H.detach()) * grads_N_H).sum(1)
    return TokenScores(logprobs_N + zero_with_grad_N, entropy_N, routing, logits_N)


def reward_head_outputs(
    head_A_H: Tensor, model: BaseModel, microbatch: Microbatch, data: Sequence[Datum]
) -> TokenScores:
    """Returns a reward head's outputs in place of logprobs, with zero entropy. A target is an attribute's index."""
    scored = _scored_nodes(microbatch, data)
    hidden_N_H, routing = hidden_states(model, microbatch, data, scored.nodes_N)
    rewards_N = (hidden_N_H.float() * head_A_H[upload(scored.targets_N, model.device, torch.long)]).sum(1)
    return TokenScores(rewards_N, torch.zeros_like(rewards_N), routing)


def _scored_nodes(microbatch: Microbatch, data: Sequence[Datum]) -> _ScoredNodes:
    nodes = []
    targets = []
    temperatures = []
    set_numbers = []
    number_by_set = {b"": 0}
    for index, path in microbatch.nodes_by_datum.items():
        datum = data[index]
        positions = scored_positions(datum)
        nodes.append(path[positions])
        targets.append(datum.loss_fn_inputs["target_tokens"][positions])
        temperatures.append(np.full(len(positions), datum.temperature))
        if datum.kept_sets is None:
            set_numbers += [0] * len(positions)
            continue
        for kept_set in datum.kept_sets.at(positions):
            set_numbers.append(number_by_set.setdefault(kept_set.tobytes(), len(number_by_set)))
    kept_sets = [np.frombuffer(as_bytes, np.int32) for as_bytes in number_by_set]
    return _ScoredNodes(
        np.concatenate(nodes), np.concatenate(targets), np.concatenate(temperatures), np.array(set_numbers), kept_sets
    )


def _excluded_tokens(model: BaseModel, kept_sets_R: Sequence[Ints]) -> Tensor | None:
    """Returns, for each row and token, whether the sampler could not draw it. Returns None if it could draw any."""
    sizes_R = np.array([len(kept_set) for kept_set in kept_sets_R])
    if not sizes_R.any():
        return None
    is_excluded_R_V = upload(sizes_R > 0, model.device)[:, None].repeat(1, model.vocab_size)
    kept_rows = upload(np.arange(len(sizes_R)).repeat(sizes_R), model.device, torch.long)
    kept_tokens = upload(np.concatenate(kept_sets_R), model.device, torch.long)
    is_excluded_R_V[kept_rows, kept_tokens] = False
    return is_excluded_R_V


def _target_logits(model: BaseModel, hidden_R_H: Tensor, rows_N: np.ndarray, targets_N: np.ndarray) -> Tensor:
    """Returns each target's own logit, without the output layer's bias, which no adapter changes."""
    hidden_N_H = hidden_R_H.float().index_select(0, upload(rows_N, model.device))
    embeddings_N_H = model.output_embeddings(upload(targets_N, model.device, torch.long))
    return model.logit_form.logits((hidden_N_H * embeddings_N_H).sum(1))


@torch.no_grad()
def _score_chunk(
    model: BaseModel,
    hidden_R_H: Tensor,
    temperatures: np.ndarray,
    is_excluded_R_V: Tensor | None,
    rows: np.ndarray,
    targets: np.ndarray,
) -> _ChunkScores:
    """Scores the tokens that one chunk of rows predicts. `rows` gives each token's row within the chunk."""
    form = model.logit_form
    needs_grad = hidden_R_H.requires_grad
    temperatures_R = upload(temperatures, model.device, torch.float32)
    rows_N = upload(rows, model.device)
    targets_N = upload(targets, model.device, torch.long)
    with torch.set_grad_enabled(needs_grad):
        outputs_R_V = model.output_layer(hidden_R_H)

    may_fuse = len(hidden_R_H) >= _MIN_FUSED_ROWS and is_excluded_R_V is None
    is_fused = FastPath.FUSED_LOGPROBS in model.fast_paths and may_fuse
    softmax = _fused_softmax if is_fused else _softmax
    divisors_R = temperatures_R if is_fused or (temperatures != 1).any() else None  # Unfused, a division costs a pass.
    logprobs_N, entropy_R, grads_R_V = softmax(
        outputs_R_V.detach(), form, divisors_R, is_excluded_R_V, rows_N, targets_N, needs_grad
    )
    if grads_R_V is None:
        return _ChunkScores(logprobs_N, entropy_R[rows_N], None)

    # Only one target of each row, its anchor, is backpropagated through the head. The gradient of its negative logprob
    # with respect to the logits is the probabilities minus its one-hot vector.
    _, first_tokens = np.unique(rows, return_index=True)
    anchors_R = upload(first_tokens, model.device)
    logits_N = form.logits(outputs_R_V[rows_N, targets_N])
    anchor_grads_R = form.backward(logprobs_N.expm1(), logits_N)[anchors_R]
    grads_R_V.scatter_(1, targets_N[anchors_R, None], anchor_grads_R[:, None].to(grads_R_V.dtype))
    (anchor_nll_grads_R_H,) = torch.autograd.grad(outputs_R_V, hidden_R_H, grads_R_V)

    # The logprob of any other target in the row differs from the anchor's only as their two logits do.
    logit_grads_N_H = form.backward(model.output_embeddings(targets_N), logits_N[:, None])
    grads_N_H = logit_grads_N_H - logit_grads_N_H[anchors_R[rows_N]] - anchor_nll_grads_R_H[rows_N]
    return _ChunkScores(logprobs_N, entropy_R[rows_N], grads_N_H / temperatures_R[rows_N, None])


def _softmax(
    outputs_R_V: Tensor,
    form: LogitForm,
    temperatures_R: Tensor | None,
    is_excluded_R_V: Tensor | None,
    rows_N: Tensor,
    targets_N: Tensor,
    needs_grad: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Does all the work whose size is that of the logits.

    Returns the targets' logprobs, each row's entropy, and the probabilities as gradients of the output layer's outputs.
    """
    fix_sizes(outputs_R_V, 1)
    logits_R_V = form.logits(outputs_R_V)
    tempered_R_V = logits_R_V if temperatures_R is None else logits_R_V / temperatures_R[:, None]
    if is_excluded_R_V is not None:
        tempered_R_V = tempered_R_V.masked_fill(is_excluded_R_V, -torch.inf)
    logprobs_R_V = torch.log_softmax(tempered_R_V, dim=1)
    logprobs_N = logprobs_R_V[rows_N, targets_N]
    # Compiled, a second softmax would read the logits again. Uncompiled, it is faster than `exp`.
    probs_R_V = logprobs_R_V.exp() if torch.compiler.is_compiling() else torch.softmax(tempered_R_V, dim=1)
    entropy_R = -logprobs_R_V.mul_(probs_R_V).nansum(1)  # In place, to save a tensor of this size.
    grads_R_V = form.backward(probs_R_V, logits_R_V).to(outputs_R_V.dtype) if needs_grad else None
    return logprobs_N, entropy_R, grads_R_V


_fused_softmax = compiled(_softmax)
