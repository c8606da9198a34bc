"""`asyncrl reward-model`: a linear head on the last token, trained on comparisons or on ratings."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
import transformers

from asyncrl.config.stages import RewardModelConfig
from asyncrl.data import preferences
from asyncrl.data.chats import chats, parse_score
from asyncrl.data.rows import RATING_FIELDS, first_name, normalize_row
from asyncrl.images.messages import images_of
from asyncrl.models.chats import ChatTokenizer
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.reasoning import split_reply
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.stages.objectives import PreferenceObjective, RegressionObjective
from asyncrl.stages.plan import LazyBatches, Plan
from asyncrl.stages.reading import Example, load_splits, open_data
from asyncrl.stages.tokenizing import PromptTooLong, distinct_ranks, max_sequence_length, trained_turns
from asyncrl.types import Datum, Message, ModelInput, Row
from asyncrl.weights.adapter import Attribute

_ROWS_TO_INFER_FORMAT = 1000


def plan(config: RewardModelConfig, files: ModelFiles, known: Sequence[Attribute] = ()) -> Plan:
    """Returns the plan. `known` are the attributes of a head that is trained further, which keep their scales."""
    _require_classifier(files)
    reader = ChatTokenizer(files)
    max_length = max_sequence_length(config, files)
    names = [name.lower() for name in config.attributes] or _infer_rating_fields(config)
    if not names:
        splits = load_splits(config, files, partial(_make_comparison, reader, max_length))
        return splits.plan(PreferenceObjective(config.optimizer, beta=None), [Attribute("preference")])

    splits = load_splits(config, files, partial(_make_rated_example, reader, max_length, names))
    ratings = _collect_ratings(splits.train, names)
    if [attribute.name for attribute in known] == names:
        attributes = list(known)
    else:
        attributes = [Attribute(name, float(values.mean()), float(values.std())) for name, values in ratings.items()]
    binary_names = {name for name, values in ratings.items() if set(values) == {0, 1}}
    return splits.plan(RegressionObjective(config.optimizer, attributes, binary_names), attributes)


def _require_classifier(files: ModelFiles) -> None:
    """Raises unless transformers can load the result as a sequence classifier with the same head as ours."""
    with suppress(ValueError), torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(files.config)
        head = getattr(model, "score", None)
        if isinstance(head, torch.nn.Linear) and head.bias is None:
            return
    raise UserError(f"transformers cannot serve a {files.config.model_type} model as a classifier. Name another model.")


def _infer_rating_fields(config: RewardModelConfig) -> list[str]:
    """Returns the rating field that most of the first rows have, or an empty list if most are comparisons."""
    file = open_data(str(config.data), "data")
    votes = Counter[str | None]()
    for index in file.indices[:_ROWS_TO_INFER_FORMAT]:
        with suppress(ProblemError):
            row = normalize_row(file.row(index))
            if preferences.is_comparison(row):
                votes[None] += 1
            elif name := first_name(row, RATING_FIELDS):
                votes[name] += 1
    return [name for name, _ in votes.most_common(1) if name]


def _collect_ratings(train: LazyBatches[list[Datum]], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns all training ratings of each attribute. Raises for an attribute from which nothing can be learned."""
    ratings: dict[str, list[float]] = {name: [] for name in names}
    for index in train.indices:
        for datum in train.load(index):
            attribute_index = datum.loss_fn_inputs["target_tokens"][-1]
            ratings[names[attribute_index]].append(datum.loss_fn_inputs["ratings"][-1])
    for name, values in ratings.items():
        if not values:
            raise UserError(f'data: "{name}" is in no row. See attributes.')
        if len(set(values)) == 1:
            raise UserError(f'data: "{name}" is the same in every row. See attributes.')
    return {name: np.array(values) for name, values in ratings.items()}


def _make_comparison(reader: ChatTokenizer, max_length: int, row: Row) -> Example[list[Datum]]:
    """Returns one datum for each distinct reply, with the reply's rank among its inputs."""
    ranking = preferences.ranking(row)
    sequences = [_tokenize(reader, [*ranking.prompt, *reply], len(ranking.prompt)) for reply in ranking.replies]
    data = []
    for index, rank in distinct_ranks(sequences, ranking.ranks, max_length).items():
        tokens = reader.without_trailing_padding(sequences[index][:max_length])
        data.append(_make_datum(tokens, attribute_index=0, rank=rank))
    return Example(ranking.messages, data, is_truncated=any(len(tokens) > max_length for tokens in sequences))


def _make_rated_example(reader: ChatTokenizer, max_length: int, names: Sequence[str], row: Row) -> Example[list[Datum]]:
    """Returns one datum for each rating. They have the same tokens, which packing computes only once."""
    ratings = {index: parse_score(row[name]) for index, name in enumerate(names) if name in row}
    if not ratings:
        raise ProblemError(f"no {' or '.join(map(repr, names))}.")
    messages = chats(row)[0].messages
    tokens = _tokenize(reader, messages, len(messages) - 1)
    is_truncated = len(tokens) > max_length
    if is_truncated:
        with_empty_reply = reader.tokens([*messages[:-1], {"role": "assistant", "content": ""}])
        if len(with_empty_reply) >= max_length:
            raise PromptTooLong(max_length)
    tokens = reader.without_trailing_padding(tokens[:max_length])
    data = [_make_datum(tokens, attribute_index=index, ratings=rating) for index, rating in ratings.items()]
    return Example(messages, data, is_truncated)


def _tokenize(reader: ChatTokenizer, messages: Sequence[Message], first_reply: int) -> list[int]:
    """Returns the chat's tokens up to its last reply. Reasoning is left out, because no judge is shown it."""
    if images_of(messages):
        raise ProblemError("it has an image, and a reward model reads only text.")
    messages = [_without_reasoning(message) for message in messages]
    last_reply = trained_turns(messages, first_reply)[-1]
    return reader.tokens(messages[: last_reply + 1])


def _without_reasoning(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    answer = split_reply(message["content"]).answer
    plain: Message = {"role": "assistant", "content": answer}
    if "tool_calls" in message:
        plain["tool_calls"] = message["tool_calls"]
    return plain


def _make_datum(tokens: list[int], attribute_index: int, **values: float) -> Datum:
    """Returns a datum that is scored at its last token. Its target is the index of one of the head's outputs."""
    length = len(tokens)
    inputs = {name: np.full(length, value) for name, value in values.items()}
    inputs["target_tokens"] = np.full(length, attribute_index)
    inputs["mask"] = np.arange(length) == length - 1
    return Datum(ModelInput.from_ints(tokens), inputs)
