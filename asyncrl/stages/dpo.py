"""`asyncrl dpo`: direct preference optimization, against the adapter that the run starts from."""

from functools import partial

import numpy as np

from asyncrl.config.stages import DpoConfig
from asyncrl.data import preferences
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.rendering.sft_sequences import build_sft_sequences
from asyncrl.stages.objectives import PreferenceObjective
from asyncrl.stages.plan import Plan
from asyncrl.stages.reading import Example, load_splits
from asyncrl.stages.tokenizing import (
    PromptTooLong,
    distinct_ranks,
    max_sequence_length,
    renderer_for,
    trained_turns,
    with_row_tools,
)
from asyncrl.training.data import weighted_datum
from asyncrl.types import Datum, Row


def plan(config: DpoConfig, files: ModelFiles) -> Plan:
    make_example = partial(_make_example, renderer_for(config, files), max_sequence_length(config, files))
    return load_splits(config, files, make_example).plan(PreferenceObjective(config.optimizer, config.loss.beta))


def _make_example(renderer: Renderer, max_length: int, row: Row) -> Example[list[Datum]]:
    """Returns one datum for each distinct reply, with the reply's rank among its inputs."""
    ranking = preferences.ranking(row)
    renderer = with_row_tools(renderer, row)
    sequences = []
    masks = []
    for reply in ranking.replies:
        messages = [*ranking.prompt, *reply]
        turns = trained_turns(messages, len(ranking.prompt))
        for tokens, mask in build_sft_sequences(renderer, messages, turns, whole=True):
            sequences.append(tokens)
            masks.append(mask)
    data = []
    for index, rank in distinct_ranks(sequences, ranking.ranks, max_length).items():
        tokens = sequences[index][:max_length]
        mask = masks[index][:max_length]
        if not any(mask[1:]):
            raise PromptTooLong(max_length)
        data.append(weighted_datum(tokens, mask).with_inputs(rank=np.full(len(tokens) - 1, rank)))
    return Example(ranking.messages, data, is_truncated=any(len(tokens) > max_length for tokens in sequences))
