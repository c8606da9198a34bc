"""From a pack to the logprobs of its scored tokens."""

import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asyncrl.models.network import Network
from asyncrl.training.packing import Pack, pack_rows, pack_trees
from asyncrl.types import Datum

log = logging.getLogger(__name__)

CHUNK_LOGITS = 1 << 25  # 128 MB of float32


@torch.no_grad()
def choose_packing(network: Network) -> Callable[[Sequence[list[int]], int], Iterator[Pack]]:
    """Trees, if every layer is full attention and a branching example gives what it gives unpacked."""
    if network.windows is not None and not any(network.windows):
        tokens = network.trial_tokens(24).tolist()
        sequences = [tokens[:16], tokens[:4] + tokens[16:]]
        (tree,), (rows,) = pack_trees(sequences, 64), pack_rows(sequences, 64)
        try:
            packed, plain = _hidden(network, tree), _hidden(network, rows)
            if all(network.agree(packed[tree.places[i][4:]], plain[rows.places[i][4:]]) for i in (0, 1)):
                return pack_trees
        except Exception:  # a model can refuse a custom mask in any way
            log.debug("Tree packing failed its trial.", exc_info=True)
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
    logprobs_R_V = torch.log_softmax(network.head(hidden_R_H) / temperature_R[:, None], dim=-1)
    with torch.no_grad():
        entropy_R = -logprobs_R_V.exp().mul_(logprobs_R_V).nansum(-1)
    return logprobs_R_V[row_N, target_N], entropy_R[row_N]


def _hidden(network: Network, pack: Pack) -> Tensor:
    device, inputs = network.device, {}
    if pack.subtree_ends_T is not None:
        ends_T = torch.tensor(pack.subtree_ends_T, device=device)
        node_T = torch.arange(len(ends_T), device=device)
        unseen_T_T = (node_T[:, None] < node_T) | (node_T[:, None] >= ends_T)
        mask_T_T = torch.zeros(unseen_T_T.shape, dtype=network.dtype, device=device)
        inputs["attention_mask"] = mask_T_T.masked_fill_(unseen_T_T, torch.finfo(network.dtype).min)[None, None]
        inputs["position_ids"] = torch.tensor(pack.positions_T, device=device)[None]
    return network.hidden(torch.tensor(pack.tokens_B_T, device=device), **inputs).flatten(0, 1)
