"""`asyncrl check`, for a stage: its rows as the model will see them."""

import math
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from asyncrl.algorithms.sequences import traces
from asyncrl.config.loading import read_tree
from asyncrl.config.stages import StageConfig
from asyncrl.data import chats, preferences
from asyncrl.images.chunks import shown
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import say
from asyncrl.protocol.group import Group
from asyncrl.runtime.errors import ProblemError, shortened
from asyncrl.stages.loop import Place
from asyncrl.stages.reading import open_data
from asyncrl.stages.service import make_plan, preflight
from asyncrl.store.folder import RunFolder
from asyncrl.types import Datum

_KEYS = {"principles": "constitutional", "judge": "feedback", "sampling": "feedback", "rescore": "offline"}
_KEYS |= {"advantage": "offline", "attributes": "reward-model", "builder": "sft", "train_on": "sft"}


def likely_stage(source: str, overrides: Sequence[str]) -> str:
    """Of a config that does not say: by its keys, or else by its first readable row."""
    tree = read_tree(source, overrides)
    if stage := next((stage for key, stage in _KEYS.items() if key in tree), None):
        return stage
    if not isinstance(data := tree.get("data"), str):
        return "rl"
    if RunFolder(data).ledger.exists():
        return "offline"
    for index in (file := open_data(data, "data")).indices:
        with suppress(ProblemError):
            if (row := chats.tidied(file.row(index), None)).keys() & {"reward", "rewards"}:
                return "offline"
            return (
                "dpo"
                if preferences.is_comparison(row)
                else "reward-model"
                if row.keys() & {"rating", "label"}
                else "sft"
            )
    return "sft"


async def check_stage(config: StageConfig) -> None:
    config, files, start = preflight(config)
    say(f"Model {config.model}: {files.config.model_type}, with a context of {files.context} tokens.")
    plan = await make_plan(config, files, start, is_trial=True)
    unit = "batches" if getattr(config, "builder", None) else "groups" if config.stage == "offline" else "rows"
    held_out = f"{plan.held_out.count} held out" if plan.held_out else "none held out"
    steps, each = Place().last_step(config, plan.train), math.ceil(plan.train.count / plan.train.size)
    say(f"\n{config.stage}: {plan.train.count} training {unit}, {held_out}. {steps} steps, at {each} an epoch.", "bold")
    if plan.attributes:
        say(f"  The head gives: {', '.join(attribute.name for attribute in plan.attributes)}.")
    else:
        say("  What is trained on stands between « and ».")
    for first in plan.train.take(None, 0)[:1]:
        data = [t.datum for t in traces(first, [0.0] * len(first.episodes))] if isinstance(first, Group) else first
        for datum in data[:2]:
            say(textwrap.indent(_shown(datum, files, bool(plan.attributes)), "    | ", lambda _: True) + "\n")
    say(f"The config is valid, but {plan.skipped} rows would be skipped." if plan.skipped else "The config is valid.")


def _shown(datum: Datum, files: ModelFiles, is_rated: bool) -> str:
    inputs, tokens = datum.loss_fn_inputs, datum.model_input.to_ints()
    notes = "".join(f"\n({name} {inputs[name][-1]:g})" for name in ("rank", "ratings") if name in inputs)
    marked = [(token, False) for token in (tokens if is_rated else tokens[:1])]
    marked += [] if is_rated else zip(inputs["target_tokens"].tolist(), map(bool, inputs["mask"]), strict=True)
    text = ""
    for is_trained, run in groupby(marked, key=lambda each: each[1]):
        piece = shortened(shown([token for token, _ in run], files.tokenizer.decode), 1000)
        text += f"«{piece}»" if is_trained else piece
    return text.rstrip("\n") + notes
