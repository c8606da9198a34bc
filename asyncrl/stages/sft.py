"""`asyncrl sft`: learning to write the assistant's messages."""

from collections.abc import Sequence
from functools import partial

from asyncrl.config.stages import SftConfig, StageConfig
from asyncrl.data import chats
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import ProblemError
from asyncrl.stages.objectives import SFTObjective
from asyncrl.stages.plan import Plan
from asyncrl.stages.reading import Example, split
from asyncrl.training.data import weighted
from asyncrl.types import Datum, Message, Row

_WEIGHTS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def plan(config: SftConfig, files: ModelFiles) -> Plan:
    read = partial(_example, config, renderer_for(config, files), longest(config, files))
    train, held_out, skipped = split(config, files, read)
    return Plan(SFTObjective(config.optimizer), train, held_out, skipped=skipped)


def renderer_for(config: StageConfig, files: ModelFiles) -> Renderer:
    return Renderer.of(files, config.template_args, config.system_prompt)


def longest(config: StageConfig, files: ModelFiles) -> int:
    return min(config.max_length or files.context, files.context)


def with_tools(renderer: Renderer, row: Row) -> Renderer:
    tools = row.get("tools") or row.get("functions") or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ProblemError('"tools" is not a list of schemas.')
    return renderer.with_tools(
        [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    )


def replies_in(messages: Sequence[Message], first: int) -> list[int]:
    """The places of the assistant's messages, but for those with a weight of 0."""
    turns = [n for n, each in enumerate(messages) if n >= first and each["role"] == "assistant" and _counts(each)]
    if not turns:
        raise ProblemError("no assistant turn.")
    if not all(messages[turn]["content"].strip() or messages[turn].get("tool_calls") for turn in turns):
        raise ProblemError("a reply is empty.")
    return turns


def _counts(message: Message) -> bool:
    if (weight := str(message.get("weight", message.get("train", 1))).lower()) not in _WEIGHTS:
        raise ProblemError("a message's weight is neither 0 nor 1.")
    return _WEIGHTS[weight]


def _example(config: SftConfig, renderer: Renderer, limit: int, row: Row) -> Example[list[Datum]]:
    """A sequence that is cut gets no end token, so the model does not learn to stop there."""
    if str(row.get("label")).strip().lower() in ("false", "bad") and row.keys() & {"completion", "response"}:
        raise ProblemError("its label says that the reply is bad.")
    sequences, said = [], list[Message]()
    for messages, first in chats.chats(row):
        turns = replies_in(messages, first)[-1 if config.train_on == "last" else 0 :]
        sequences += with_tools(renderer, row).build_sft_sequences(messages, turns)
        said += messages
    data = [weighted(tokens[:limit], mask[:limit]) for tokens, mask in sequences if any(mask[1:limit])]
    if not data:
        raise ProblemError(f"its prompt leaves no room for a reply in {limit} tokens.")
    return Example(said, data, any(len(tokens) > limit for tokens, _ in sequences))
