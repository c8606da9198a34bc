"""The part of `asyncrl check` that shows a stage's rows as the model will see them."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from asyncrl.algorithms.sequences import build_sequences
from asyncrl.cli.check_model import show_adapter
from asyncrl.cli.check_output import SHOWN_CHARACTERS, quoted, show_encodings, show_model, verdict_on_rows
from asyncrl.config.stages import StageConfig
from asyncrl.data import preferences
from asyncrl.data.rows import normalize_row
from asyncrl.images.chunks import shown
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import say
from asyncrl.protocol.group import Group
from asyncrl.runtime.errors import ProblemError, shortened
from asyncrl.stages.loop import DataPosition
from asyncrl.stages.reading import open_data
from asyncrl.stages.service import make_plan, preflight
from asyncrl.store.folder import RunFolder
from asyncrl.types import Datum, Row

_SHOWN_SEQUENCES = 2

# Top-level keys that give a config's stage away. The first that the config has decides.
_STAGE_BY_KEY = {
    "principles": "constitutional",
    "judge": "feedback",
    "sampling": "feedback",
    "rescore": "offline",
    "advantage": "offline",
    "attributes": "reward-model",
    "builder": "sft",
    "train_on": "sft",
}


def guess_stage(tree: Mapping[str, Any]) -> str:
    """Returns the likely stage of a config that names none: by its keys, or else by its first readable row."""
    for key, stage in _STAGE_BY_KEY.items():
        if key in tree:
            return stage
    data = tree.get("data")
    if not isinstance(data, str):
        return "rl"
    if RunFolder(data).ledger.exists():
        return "offline"
    file = open_data(data, "data")
    for index in file.indices:
        try:
            row = normalize_row(file.row(index))
            return _stage_for_row(row)
        except ProblemError:
            continue
    return "sft"


async def check_stage(config: StageConfig) -> None:
    """Reads all of a stage's data, and prints its size and the first sequences that would be trained on."""
    config, files, start = preflight(config)
    show_model(config.model, files)
    show_adapter(config, files)
    plan = await make_plan(config, files, start, is_trial=True)
    held_out = plan.held_out.count if plan.held_out else "none"
    steps = DataPosition().last_step(config, plan.train)
    steps_per_epoch = math.ceil(plan.train.count / plan.train.size)
    say(
        f"\n{config.stage}: {plan.train.count} training {_item_name(config)}, {held_out} held out. "
        f"{steps} steps, at {steps_per_epoch} an epoch.",
        "bold",
    )
    show_encodings(plan.encodings)
    if plan.attributes:
        say(f"  The head gives: {', '.join(attribute.name for attribute in plan.attributes)}.")
    else:
        say("  What is trained on stands between « and ».")
    if batch := plan.train.take(None, 0):
        for datum in _sequences_of(batch[0])[:_SHOWN_SEQUENCES]:
            text = _describe_sequence(datum, files, is_reward_model=bool(plan.attributes))
            say(quoted(text) + "\n")
    say(verdict_on_rows(plan.skipped))


def _stage_for_row(row: Row) -> str:
    if row.keys() & {"reward", "rewards"}:
        return "offline"
    if preferences.is_comparison(row):
        return "dpo"
    if row.keys() & {"rating", "label"}:
        return "reward-model"
    return "sft"


def _item_name(config: StageConfig) -> str:
    """Returns what the stage counts its data in."""
    if getattr(config, "builder", None):
        return "batches"
    if config.stage == "offline":
        return "groups"
    return "rows"


def _sequences_of(item: Group | list[Datum]) -> list[Datum]:
    """Returns the training sequences of one item of a batch."""
    if not isinstance(item, Group):
        return item
    advantages_G = [0.0] * len(item.episodes)
    return [sequence.datum for sequence in build_sequences(item, advantages_G)]


def _describe_sequence(datum: Datum, files: ModelFiles, is_reward_model: bool) -> str:
    """Returns the sequence as text, with what is trained on between « and », and then its rank or rating."""
    inputs = datum.loss_fn_inputs
    tokens = datum.model_input.to_ints()
    if is_reward_model:  # It scores the whole sequence, and predicts no token.
        mask = [False] * len(tokens)
    else:
        tokens = [*tokens[:1], *inputs["target_tokens"].tolist()]
        mask = [False, *map(bool, inputs["mask"])]

    text = ""
    for is_trained, span in groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1]):
        span_tokens = [token for token, _ in span]
        piece = shortened(shown(span_tokens, files.tokenizer.decode), SHOWN_CHARACTERS)
        text += f"«{piece}»" if is_trained else piece
    text = text.rstrip("\n")
    for name in ("rank", "ratings"):
        if name in inputs:
            text += f"\n({name} {inputs[name][-1]:g})"
    return text
