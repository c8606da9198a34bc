"""One decode step: the next token of every running sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asyncrl.engines.generation import Generation


def draw(logits_R_V: Tensor, rows: Sequence[int], generations: Sequence[Generation]) -> list[tuple[int, float]]:
    """A token and its logprob for each generation, from its row of the logits and its own random numbers."""
    sharing: dict[tuple[int, float], list[int]] = {}
    for index, (row, generation) in enumerate(zip(rows, generations, strict=True)):
        sharing.setdefault((row, generation.temperature), []).append(index)
    order, tokens, logprobs = [], [], []
    for (row, temperature), indices in sharing.items():
        logprobs_V = torch.log_softmax(logits_R_V[row] / (temperature or 1.0), dim=0)
        for generation in (generations[index] for index in indices):
            if generation.watched and not generation.tokens:
                generation.watched_logprobs = logprobs_V[generation.watched].tolist()
        if temperature == 0:
            chosen = logprobs_V.argmax().expand(len(indices))
        else:
            # Inverting the cumulative distribution takes one random number a token, not one a vocabulary entry.
            cumulative_V = logprobs_V.exp().cumsum(0, dtype=torch.float64)
            uniform = cumulative_V.new_tensor([generations[index].random.random() for index in indices])
            chosen = torch.searchsorted(cumulative_V[:-1], uniform * cumulative_V[-1], right=True)
        order += indices
        tokens.append(chosen)
        logprobs.append(logprobs_V[chosen])
    drawn = dict(zip(order, zip(torch.cat(tokens).tolist(), torch.cat(logprobs).tolist(), strict=True), strict=True))
    return [drawn[index] for index in range(len(generations))]
