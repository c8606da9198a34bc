"""From a pack to the logprobs of its scored tokens."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asyncrl.models.attention import Block, adopt_trees, tree_hidden
from asyncrl.models.network import Network
from asyncrl.training.packing import Pack, pack_rows, pack_trees
from asyncrl.types import Datum

log = logging.getLogger(__name__)

CHUNK_LOGITS = 1 << 25  # 128 MB of float32
CPU_BLOCK, GPU_BLOCK = 128, 1024  # nodes that attend together


def choose_packing(network: Network) -> Callable[[Sequence[list[int]], int], Iterator[Pack]]:
    def branches(*sequences: list[int]) -> Tensor:
        (tree,) = pack_trees(sequences, 64)
        return _hidden(network, tree)[[tree.places[index][-1] for index in (0, 1)]]

    if adopt_trees(network, branches):
        return pack_trees
    log.info("A prefix tree's mask is not valid for this architecture, so each sequence is trained on its own row.")
    return pack_rows


def scored_positions(datum: Datum) -> np.ndarray:
    return np.flatnonzero(datum.loss_fn_inputs["mask"])


def score(network: Network, pack: Pack, data: Sequence[Datum]) -> tuple[Tensor, Tensor]:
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
    hidden_R_H = _hidden(network, pack)[torch.tensor(rows[:, 0], dtype=torch.long, device=device)]
    temperature_R = torch.tensor(rows[:, 1], dtype=torch.float32, device=device)
    target_N = torch.tensor(np.concatenate(targets), dtype=torch.long, device=device)
    row_of_N = torch.tensor(row_N.reshape(-1), device=device)

    logprobs_N, entropy_N = torch.zeros(len(target_N), device=device), torch.zeros(len(target_N), device=device)
    size = max(1, CHUNK_LOGITS // network.vocab_size)
    for start in range(0, len(rows), size):
        chunk, here = slice(start, start + size), (row_of_N >= start) & (row_of_N < start + size)
        inputs = network, hidden_R_H[chunk], temperature_R[chunk], row_of_N[here] - start, target_N[here]
        # Only the last chunk's logits are kept for the backward pass, which computes the others again.
        is_last = start + size >= len(rows)
        logprobs_N[here], entropy_N[here] = (
            _read(*inputs) if is_last else checkpoint(_read, *inputs, use_reentrant=False)
        )
    return logprobs_N, entropy_N


def _read(
    network: Network, hidden_R_H: Tensor, temperature_R: Tensor, row_N: Tensor, target_N: Tensor
) -> tuple[Tensor, Tensor]:
    logits_R_V = network.head(hidden_R_H)
    if (temperature_R != 1).any():
        logits_R_V = logits_R_V / temperature_R[:, None]
    logprobs_N, entropy_R = _Logprobs.apply(logits_R_V, row_N, target_N)
    return logprobs_N, entropy_R.detach()[row_N]


class _Logprobs(torch.autograd.Function):
    """log_softmax(logits)[row, target] and each row's entropy, with one more tensor of the logits' size, not five."""

    @staticmethod
    def forward(ctx: Any, logits_R_V: Tensor, row_N: Tensor, target_N: Tensor) -> tuple[Tensor, Tensor]:
        logprobs_R_V = torch.log_softmax(logits_R_V, dim=-1)
        logprobs_N, entropies = logprobs_R_V[row_N, target_N], []
        for some in logprobs_R_V.split(8) if logits_R_V.is_cpu else [logprobs_R_V]:  # few enough for a CPU's cache
            chances = torch.softmax(some, dim=-1)
            entropies.append(-some.mul_(chances).nansum(-1))
            some.copy_(chances)
        ctx.save_for_backward(logprobs_R_V, row_N, target_N)  # which now holds the probabilities
        return logprobs_N, torch.cat(entropies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        """The derivative of a logprob by its row of logits is the target's one-hot less the probabilities."""
        (chances_R_V, row_N, target_N), gradient_N = ctx.saved_tensors, gradients[0]
        total_R = gradient_N.new_zeros(len(chances_R_V)).index_put_((row_N,), gradient_N, accumulate=True)
        return (
            chances_R_V.mul_(-total_R[:, None]).index_put_((row_N, target_N), gradient_N, accumulate=True),
            None,
            None,
        )


def _hidden(network: Network, pack: Pack) -> Tensor:
    device, positions_T, ends_T = network.device, pack.positions_T, pack.subtree_ends_T
    tokens_B_T = torch.tensor(pack.tokens_B_T, device=device)
    if positions_T is None or ends_T is None:
        return network.hidden(tokens_B_T).flatten(0, 1)
    # Nodes are in depth-first order, so a stretch of them sees only itself and its first node's ancestors.
    blocks, size = [], CPU_BLOCK if device.type == "cpu" else GPU_BLOCK
    for start in range(0, len(ends_T), size):
        node_Q_1 = np.arange(start, min(start + size, len(ends_T)))[:, None]
        node_K = np.flatnonzero(ends_T[: start + size] > start)
        visible_Q_K = (node_K <= node_Q_1) & (node_Q_1 < ends_T[node_K])
        blocks.append(Block(node_K, visible_Q_K, positions_T[node_Q_1] - positions_T[node_K], device))
    return tree_hidden(network, tokens_B_T[0], torch.tensor(positions_T, device=device), blocks)
