"""`asyncrl reward-model`: a head on the last token, trained on comparisons or on ratings."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
import transformers

from asyncrl.config.stages import RewardModelConfig
from asyncrl.data import chats, preferences
from asyncrl.data.rows import RATING_FIELDS
from asyncrl.images.messages import images_of
from asyncrl.models.chats import ChatReader
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.reasoning import split_reasoning
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.stages.dpo import distinct
from asyncrl.stages.objectives import Preference, Regression
from asyncrl.stages.plan import Picked, Plan
from asyncrl.stages.reading import Example, open_data, split
from asyncrl.stages.sft import longest, replies_in
from asyncrl.types import Datum, Message, ModelInput, Row
from asyncrl.weights.adapter import Attribute

_SURVEYED = 1000


def plan(config: RewardModelConfig, files: ModelFiles, known: Sequence[Attribute] = ()) -> Plan:
    """`known` are the attributes of a head that is trained on, which keep their scales."""
    _require_classifier(files)
    reader, limit = ChatReader(files), longest(config, files)
    if not (names := [name.lower() for name in config.attributes] or _rated_field(config)):
        train, held_out, skipped = split(config, files, partial(_comparison, reader, limit))
        return Plan(Preference(config.optimizer, None), train, held_out, [Attribute("preference")], skipped)
    train, held_out, skipped = split(config, files, partial(_rated, reader, limit, names))
    ratings = _ratings(train, names)
    attributes = [Attribute(name, float(each.mean()), float(each.std())) for name, each in ratings.items()]
    attributes = list(known) if [each.name for each in known] == names else attributes
    labels = {name for name, each in ratings.items() if set(each) == {0, 1}}
    return Plan(Regression(config.optimizer, attributes, labels), train, held_out, attributes, skipped)


def _require_classifier(files: ModelFiles) -> None:
    with suppress(ValueError), torch.device("meta"):
        head = getattr(transformers.AutoModelForSequenceClassification.from_config(files.config), "score", None)
        if isinstance(head, torch.nn.Linear) and head.bias is None:
            return
    raise UserError(f"transformers cannot serve a {files.config.model_type} model as a classifier. Name another model.")


def _rated_field(config: RewardModelConfig) -> list[str]:
    """By what most of the first rows are: none, for comparisons."""
    file, seen = open_data(str(config.data), "data"), Counter[str | None]()
    for index in file.indices[:_SURVEYED]:
        with suppress(ProblemError):
            if preferences.is_comparison(row := chats.tidied(file.row(index), None)):
                seen[None] += 1
            else:
                seen.update([name for name in RATING_FIELDS if name in row][:1])
    return [name for name, _ in seen.most_common(1) if name]


def _ratings(train: Picked[list[Datum]], names: Sequence[str]) -> dict[str, np.ndarray]:
    found: dict[str, list[float]] = {name: [] for name in names}
    for inputs in (datum.loss_fn_inputs for number in train.numbers for datum in train.make(number)):
        found[names[inputs["target_tokens"][-1]]].append(inputs["ratings"][-1])
    for name in (name for name, each in found.items() if len(set(each)) < 2):
        raise UserError(f'data: "{name}" {"is the same in every" if found[name] else "is in no"} row. See attributes.')
    return {name: np.array(each) for name, each in found.items()}


def _comparison(reader: ChatReader, limit: int, row: Row) -> Example[list[Datum]]:
    ranking = preferences.ranking(row)
    sequences = [_tokens(reader, [*ranking.prompt, *reply], len(ranking.prompt)) for reply in ranking.replies]
    ranks = distinct(sequences, ranking.ranks, limit)
    data = [_datum(reader.up_to_its_score(sequences[place][:limit]), 0, rank=rank) for place, rank in ranks.items()]
    return Example(ranking.messages, data, any(len(tokens) > limit for tokens in sequences))


def _rated(reader: ChatReader, limit: int, names: Sequence[str], row: Row) -> Example[list[Datum]]:
    """A datum for each rating. They share every node of the tree."""
    if not (ratings := {number: chats.parse_score(row[name]) for number, name in enumerate(names) if name in row}):
        raise ProblemError(f"no {' or '.join(map(repr, names))}.")
    messages, _ = chats.chats(row)[0]
    tokens = _tokens(reader, messages, len(messages) - 1)
    if len(tokens) > limit and len(reader.tokens([*messages[:-1], {"role": "assistant", "content": ""}])) >= limit:
        raise ProblemError(f"its prompt leaves no room for a reply in {limit} tokens.")
    read = reader.up_to_its_score(tokens[:limit])
    return Example(messages, [_datum(read, n, ratings=each) for n, each in ratings.items()], len(tokens) > limit)


def _tokens(reader: ChatReader, messages: Sequence[Message], first: int) -> list[int]:
    """Without reasoning, which no judge is shown."""
    if images_of(messages):
        raise ProblemError("it has an image, and a reward model reads only text.")
    answers = [
        {"role": "assistant", "content": split_reasoning(each["content"])[0]}
        | {name: each[name] for name in each.keys() & {"tool_calls"}}
        if each["role"] == "assistant"
        else each
        for each in messages
    ]
    return reader.tokens(answers[: replies_in(answers, first)[-1] + 1])


def _datum(tokens: list[int], attribute: int, **values: float) -> Datum:
    inputs = {name: np.full(len(tokens), value) for name, value in (values | {"target_tokens": attribute}).items()}
    return Datum(ModelInput.from_ints(tokens), inputs | {"mask": np.arange(len(tokens)) == len(tokens) - 1})
