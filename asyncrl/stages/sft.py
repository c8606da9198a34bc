"""`asyncrl sft`: supervised fine-tuning on the assistant's messages."""

from functools import partial

from asyncrl.config.stages import SftConfig
from asyncrl.data.chats import chats, is_labelled_bad
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.rendering.sft_sequences import build_sft_sequences
from asyncrl.runtime.errors import ProblemError
from asyncrl.stages.objectives import SFTObjective
from asyncrl.stages.plan import Plan
from asyncrl.stages.reading import Example, load_splits
from asyncrl.stages.tokenizing import PromptTooLong, max_sequence_length, renderer_for, trained_turns, with_row_tools
from asyncrl.training.data import weighted_datum
from asyncrl.types import Datum, Message, Row


def plan(config: SftConfig, files: ModelFiles) -> Plan:
    make_example = partial(_make_example, config, renderer_for(config, files), max_sequence_length(config, files))
    return load_splits(config, files, make_example).plan(SFTObjective(config.optimizer))


def _make_example(config: SftConfig, renderer: Renderer, max_length: int, row: Row) -> Example[list[Datum]]:
    """Tokenizes a row. A truncated sequence gets no end token, so the model does not learn to stop there."""
    sequences = []
    messages: list[Message] = []
    for chat in chats(row):
        turns = trained_turns(chat.messages, chat.first_trainable)
        if config.skip_bad_labels and is_labelled_bad(row, chat.messages[turns[-1]]["content"]):
            raise ProblemError("its label says that the reply is bad. If it is a class, set skip_bad_labels = false.")
        if config.train_on == "last":
            turns = turns[-1:]
        sequences += build_sft_sequences(with_row_tools(renderer, row), chat.messages, turns)
        messages += chat.messages
    data = []
    for tokens, mask in sequences:
        if any(mask[1:max_length]):
            data.append(weighted_datum(tokens[:max_length], mask[:max_length]))
    if not data:
        raise PromptTooLong(max_length)
    return Example(messages, data, is_truncated=any(len(tokens) > max_length for tokens, _ in sequences))
