"""Turns a stored group into the data that transcripts.js shows.

Prompts are decoded from their stored tokens, so they show what the model saw.
"""

import io
import json
import logging
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from asyncrl.algorithms.advantages import advantages
from asyncrl.config.schema import Advantage
from asyncrl.images.chunks import ImageChunk
from asyncrl.images.messages import MARK
from asyncrl.images.reading import as_url, open_image
from asyncrl.protocol.group import Episode, Group, Picture, Turn
from asyncrl.rendering.reasoning import PROMPT_END_TOKENS, split_reply
from asyncrl.rendering.tool_calls import PARSERS
from asyncrl.runtime.errors import shortened
from asyncrl.store.entry import Entry
from asyncrl.store.folder import RESUME_ADVICE, RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.types import Ints, common_prefix

log = logging.getLogger(__name__)

_MAX_TEXT_CHARACTERS = 12_000
_MAX_ROW_CHARACTERS = 2000
_MAX_CALL_CHARACTERS = 1000
_MAX_LOG_CHARACTERS = 1000
_MAX_EPISODES = 64
_MAX_IMAGES = 64
_MAX_CALLS = 20
_THUMBNAIL_SIZE = (256, 256)

Decoder = Callable[[Ints], str]


def load_decoder(folder: RunFolder) -> Decoder:
    """Returns a function that decodes stored tokens with the run's tokenizer.

    In its text, an image appears as its index between two `MARK` characters.
    """
    try:
        tokenizer = Tokenizer.from_str(folder.read_tokenizer() or "")
    except Exception:  # The tokenizers library raises no narrower type.
        log.warning("%s is missing or damaged, so no prompt is shown. %s", folder.tokenizer, RESUME_ADVICE)
        return _decode_without_tokenizer

    def decode(tokens: Ints) -> str:
        pieces = []
        for image_index, span in groupby(tokens.tolist(), key=_image_index):
            if image_index is None:
                pieces.append(tokenizer.decode(list(span), skip_special_tokens=False))
            else:
                pieces.append(f"{MARK}{image_index}{MARK}")
        return shortened("".join(pieces), _MAX_TEXT_CHARACTERS)

    return decode


def transcript(entry: Entry, step: int, ledger: Ledger, decode: Decoder) -> dict[str, Any]:
    """Returns a problem with its episodes, or with the reason why it has none."""
    row = json.dumps(json.loads(entry.problem.row), ensure_ascii=False)
    problem = {
        "id": entry.problem.id,
        "env": entry.problem.env,
        "step": step,
        "fate": entry.fate,
        "row": shortened(row, _MAX_ROW_CHARACTERS),
    }
    group = entry.group
    if group is None:
        reason = shortened(entry.reason or "", _MAX_TEXT_CHARACTERS)
        return {**problem, "reason": reason, "prompt": "", "episodes": []}

    # The advantages use the settings of the step that trained on the group, because a resumed run may have others.
    step_settings = json.loads(ledger.step_settings(entry.step or 0))
    advantage_settings = Advantage(**step_settings.get("advantage", {}))
    advantages_G = advantages(group, advantage_settings)
    return {**problem, "reason": entry.reason, **_describe_group(group, advantages_G, decode)}


def _describe_group(group: Group, advantages_G: Sequence[float], decode: Decoder) -> dict[str, Any]:
    """Returns the group's episodes, images and mean reward. A prompt that all episodes share is shown once."""
    episodes = group.episodes[:_MAX_EPISODES]
    sequences = group.unfold()
    sequences_by_episode = []
    first_prompts = []
    for episode in episodes:
        episode_sequences = [next(sequences) for _ in episode.turns]
        sequences_by_episode.append(episode_sequences)
        if episode.turns:
            first_prompts.append(_prompt_of(episode.turns[0], episode_sequences[0]))
    shared_prompt = _shared_prompt(first_prompts)

    described = []
    for episode, episode_sequences, advantage in zip(episodes, sequences_by_episode, advantages_G, strict=False):
        described.append(
            {
                "role": episode.role,
                "reward": episode.reward,
                "advantage": advantage,
                "notes": _notes(episode),
                "turns": _describe_turns(episode.turns, episode_sequences, shared_prompt, decode),
            }
        )
    rewards_G = [episode.reward for episode in group.episodes]
    return {
        "prompt": decode(shared_prompt),
        "images": [_thumbnail_url(picture) for picture in group.images[:_MAX_IMAGES]],
        "episodes": described,
        "hidden_episodes": len(group.episodes) - len(episodes),
        "reward": float(np.mean(rewards_G)),
    }


def _describe_turns(
    turns: Sequence[Turn], sequences: Sequence[Ints], shared_prompt: Ints, decode: Decoder
) -> list[dict[str, Any]]:
    """Returns each turn's reply, and the part of its prompt that has not been shown yet.

    `sequences` has each turn's whole prompt and completion. A prompt that does not extend the turn before is a fork.
    If it extends an earlier turn, `follows` has that turn's number. Otherwise the prompt is shown whole.
    """
    described: list[dict[str, Any]] = []
    history = shared_prompt
    for turn, sequence in zip(turns, sequences, strict=True):
        prompt = _prompt_of(turn, sequence)
        is_fork = common_prefix(history, prompt) < len(history)
        follows = _extended_turn(prompt, sequences[: len(described)]) if is_fork else 0
        if is_fork:
            history = sequences[follows - 1] if follows else prompt[:0]
        unseen_tokens = prompt[len(history) :]
        prompt_end = decode(prompt[-PROMPT_END_TOKENS:])
        answer, reasoning, actions = split_reply(turn.text, prompt_end)
        fields = {
            "prompt": decode(unseen_tokens),
            "is_new_prompt": is_fork and not follows,
            "follows": follows,
            "reasoning": shortened(reasoning or "", _MAX_TEXT_CHARACTERS),
            "text": shortened(answer, _MAX_TEXT_CHARACTERS),
            "calls": _tool_calls(actions),
            "truncated": turn.truncated,
        }
        described.append({name: value for name, value in fields.items() if value})  # Empty fields only cost bytes.
        history = sequence
    return described


def _extended_turn(prompt: Ints, earlier_sequences: Sequence[Ints]) -> int:
    """Returns the number, from 1, of the last turn with whose sequence the prompt begins, or 0 if there is none."""
    for number in range(len(earlier_sequences), 0, -1):
        sequence = earlier_sequences[number - 1]
        if common_prefix(sequence, prompt) == len(sequence):
            return number
    return 0


def _prompt_of(turn: Turn, sequence: Ints) -> Ints:
    """Returns the turn's sequence without its completion."""
    return sequence[: -len(turn.tokens)]


def _shared_prompt(prompts: Sequence[Ints]) -> Ints:
    """Returns the prompt if all are the same, and otherwise no tokens."""
    if prompts and all(np.array_equal(prompts[0], prompt) for prompt in prompts):
        return prompts[0]
    return np.zeros(0, np.int32)


def _tool_calls(answer: str) -> list[str]:
    """Returns the answer's valid tool calls as `name(arguments)`, read in the format that finds the most."""
    calls_by_format = []
    for parse in PARSERS:
        calls_by_format.append([call for call in parse(answer) if not call.fault])
    calls = max(calls_by_format, key=len)

    texts = []
    for call in calls[:_MAX_CALLS]:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        texts.append(shortened(f"{call.name}({arguments})", _MAX_CALL_CHARACTERS))
    return texts


def _notes(episode: Episode) -> list[str]:
    """Returns the episode's flags, logs and metrics as short texts."""
    notes = []
    if episode.excluded:
        notes.append("excluded")
    if episode.out_of_budget:
        notes.append("out of budget")
    for name, text in episode.logs.items():
        notes.append(f"{name} {shortened(text, _MAX_LOG_CHARACTERS)}")
    for name, value in episode.metrics.items():
        notes.append(f"{name} {value:.3g}")
    return notes


def _thumbnail_url(picture: Picture) -> str:
    """Returns a small JPEG of the picture as a data URL."""
    image = open_image(picture.data)
    image.thumbnail(_THUMBNAIL_SIZE)
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    return as_url(ImageChunk(jpeg.getvalue(), "jpeg"))


def _image_index(token: int) -> int | None:
    """Returns the index of the image that a stored token belongs to, or None for text. Image k is -(k + 1)."""
    return -token - 1 if token < 0 else None


def _decode_without_tokenizer(tokens: Ints) -> str:
    if len(tokens) == 0:
        return ""
    return f"[{len(tokens)} tokens: the run's folder has no tokenizer]"
