"""`asyncrl dpo`."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from asyncrl.config.stages import DpoConfig
from asyncrl.data import preferences
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import ProblemError
from asyncrl.stages.objectives import Preference
from asyncrl.stages.plan import Plan
from asyncrl.stages.reading import Example, split
from asyncrl.stages.sft import longest, renderer_for, replies_in, with_tools
from asyncrl.training.data import weighted
from asyncrl.types import Datum, Row


def plan(config: DpoConfig, files: ModelFiles) -> Plan:
    train, held_out, skipped = split(
        config, files, partial(_example, renderer_for(config, files), longest(config, files))
    )
    return Plan(Preference(config.optimizer, config.loss.beta), train, held_out, skipped=skipped)


def distinct(sequences: Sequence[list[int]], ranks: Sequence[float], limit: int) -> dict[int, int]:
    """The places of those that differ once they are cut, each with its rank as a small whole number."""
    first: dict[tuple[int, ...], int] = {}
    for place in sorted(range(len(sequences)), key=ranks.__getitem__):
        first.setdefault(tuple(sequences[place][:limit]), place)
    if len(first) < 2:
        is_cut = any(each != sequences[0] for each in sequences)
        raise ProblemError(f"the replies are {f'equal once cut to {limit} tokens' if is_cut else 'identical'}.")
    return {place: sorted(ranks).index(ranks[place]) for place in first.values()}


def _example(renderer: Renderer, limit: int, row: Row) -> Example[list[Datum]]:
    ranking, renderer, sequences = preferences.ranking(row), with_tools(renderer, row), []
    for reply in ranking.replies:
        messages = [*ranking.prompt, *reply]
        sequences += renderer.build_sft_sequences(messages, replies_in(messages, len(ranking.prompt)), whole=True)
    data = []
    for place, rank in distinct([tokens for tokens, _ in sequences], ranking.ranks, limit).items():
        tokens, mask = (each[:limit] for each in sequences[place])
        if not any(mask[1:]):
            raise ProblemError(f"its prompt leaves no room for a reply in {limit} tokens.")
        data.append(weighted(tokens, mask).with_inputs(rank=np.full(len(tokens) - 1, rank)))
    return Example(ranking.messages, data, any(len(tokens) > limit for tokens, _ in sequences))
