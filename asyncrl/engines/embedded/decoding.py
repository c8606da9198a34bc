"""One decode step: the next token of every running sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asyncrl.engines.generation import Generation

_BIN = 256


def draw(logits_R_V: Tensor, rows: Sequence[int], generations: Sequence[Generation]) -> list[tuple[int, float]]:
    """A token and its logprob for each generation, from its row of the logits and its own random numbers."""
    drawn: dict[int, tuple[int, float]] = {}
    for temperature in {generation.temperature for generation in generations}:
        alike = [index for index, generation in enumerate(generations) if generation.temperature == temperature]
        row_G = torch.tensor([rows[index] for index in alike], device=logits_R_V.device)
        scaled_R_V = logits_R_V if temperature in (0, 1) else logits_R_V / temperature
        chances_R_V = torch.softmax(scaled_R_V, dim=1)
        if temperature == 0:
            token_G = scaled_R_V.argmax(1)[row_G]
        else:
            token_G = invert(chances_R_V, row_G, [generations[index].random.random() for index in alike])
        pairs = zip(token_G.tolist(), chances_R_V[row_G, token_G].log().tolist(), strict=True)
        drawn |= dict(zip(alike, pairs, strict=True))
        for index in alike:
            if (generation := generations[index]).watched and not generation.tokens:
                generation.watched_logprobs = scaled_R_V[rows[index]].log_softmax(0)[generation.watched].tolist()
    return [drawn[index] for index in range(len(generations))]


def invert(chances_R_V: Tensor, row_G: Tensor, uniform_G: Sequence[float]) -> Tensor:
    """Inverting the cumulative distribution takes one random number a token, not one a vocabulary entry.

    A running sum is slow, so it is taken first over bins of the vocabulary, and then within the bin that was hit.
    """
    size = chances_R_V.shape[1]
    if size % _BIN:
        chances_R_V = torch.nn.functional.pad(chances_R_V, (0, -size % _BIN))
    bins_R_B_V = chances_R_V.unflatten(1, (-1, _BIN))
    bin_G, within_G = _find(bins_R_B_V.sum(2)[row_G], chances_R_V.new_tensor(uniform_G, dtype=torch.float64))
    return (bin_G * _BIN + _find(bins_R_B_V[row_G, bin_G], within_G)[0]).clamp(max=size - 1)


def _find(masses_G_N: Tensor, share_G: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each share of the total mass falls, and how far into it, as a share again."""
    ends_G_N = masses_G_N.cumsum(1, dtype=torch.float64)
    point_G_1 = share_G[:, None].clamp(0, 1 - 1e-15) * ends_G_N[:, -1:]
    entry_G_1 = torch.searchsorted(ends_G_N, point_G_1, right=True).clamp(max=ends_G_N.shape[1] - 1)
    within_G_1 = 1 - (ends_G_N.gather(1, entry_G_1) - point_G_1) / masses_G_N.gather(1, entry_G_1)
    return entry_G_1[:, 0], within_G_1[:, 0]
