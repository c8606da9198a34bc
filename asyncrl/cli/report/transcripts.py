"""Stored groups, laid out to be read. They are decoded from their tokens, so they show what the model saw."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, zip_longest
from typing import Any

import numpy as np
import zstandard
from tokenizers import Tokenizer

from asyncrl.algorithms.advantages import advantages
from asyncrl.config.schema import Advantage
from asyncrl.images.chunks import ImageChunk
from asyncrl.images.messages import MARK
from asyncrl.images.reading import as_url, open_image
from asyncrl.protocol.group import Episode, Group, Picture, Turn
from asyncrl.rendering.reasoning import split_reasoning
from asyncrl.rendering.tool_calls import PARSERS
from asyncrl.runtime.errors import shortened
from asyncrl.store.entry import Entry
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Kept, Ledger
from asyncrl.types import Ints, common_prefix

_LONGEST_TEXT, _MOST_EPISODES, _MOST_IMAGES, _THUMBNAIL = 12_000, 64, 64, (256, 256)


def decoder(folder: RunFolder) -> Callable[[Ints], str]:
    """Image k stands in the text as its number between two marks."""
    try:
        tokenizer = Tokenizer.from_str(zstandard.decompress(folder.tokenizer.read_bytes()).decode())
    except Exception:  # the library raises no narrower kind
        return lambda tokens: f"[{len(tokens)} tokens: the run's folder has no tokenizer]" * bool(len(tokens))

    def decode(tokens: Ints) -> str:
        runs = groupby(tokens.tolist(), key=lambda token: min(token, 0))
        pieces = (f"{MARK}{-1 - k}{MARK}" if k else tokenizer.decode(list(run), False) for k, run in runs)
        return shortened("".join(pieces), _LONGEST_TEXT)

    return decode


def spread(kept: Sequence[Kept]) -> Iterator[int]:
    """Problems' numbers, in an order whose every beginning covers each environment, its failures, and the whole run."""
    kinds: dict[tuple[str, bool], list[int]] = {}
    for number, env, _, has_failed in sorted(kept, key=lambda each: each.step, reverse=True):
        kinds.setdefault((env, has_failed), []).append(number)
    orders = [_ever_finer(numbers) for numbers in kinds.values()]
    return (number for turn in zip_longest(*orders) for number in turn if number is not None)


def transcript(entry: Entry, step: int, ledger: Ledger, decode: Callable[[Ints], str]) -> dict[str, Any]:
    row = shortened(json.dumps(json.loads(entry.problem.row), ensure_ascii=False), 2000)
    found: dict[str, Any] = {
        "id": entry.problem.id,
        "env": entry.problem.env,
        "step": step,
        "fate": entry.fate,
        "row": row,
    }
    if (group := entry.group) is None:
        return found | {"reason": shortened(entry.reason or "", _LONGEST_TEXT), "prompt": "", "episodes": []}
    settings = Advantage(**json.loads(ledger.step_settings(entry.step or 0)).get("advantage", {}))
    prompt, episodes = _laid_out(group, advantages(group, settings), decode)
    mean = float(np.mean([episode.reward for episode in group.episodes]))
    hidden = len(group.episodes) - len(episodes)
    found |= {"images": [_thumbnail(picture) for picture in group.images[:_MOST_IMAGES]]} if group.images else {}
    return found | {"reason": entry.reason, "prompt": prompt, "episodes": episodes, "reward": mean, "hidden": hidden}


def _laid_out(group: Group, advantages_G: Sequence[float], decode: Callable[[Ints], str]) -> tuple[str, list[Any]]:
    """An opening that all the episodes have is shown once."""
    sequences = group.unfold()
    shown = [(episode, [next(sequences) for _ in episode.turns]) for episode in group.episodes[:_MOST_EPISODES]]
    openings = [wholes[0][: -len(episode.turns[0].tokens)] for episode, wholes in shown if wholes]
    is_shared = openings and all(np.array_equal(openings[0], each) for each in openings)
    shared = openings[0] if is_shared else np.zeros(0, np.int32)
    return decode(shared), [
        {
            "role": episode.role,
            "reward": episode.reward,
            "advantage": advantage,
            "notes": _notes(episode),
            "turns": list(_turns(episode, wholes, shared, decode)),
        }
        for (episode, wholes), advantage in zip(shown, advantages_G, strict=False)
    ]


def _turns(episode: Episode, wholes: Sequence[Ints], before: Ints, decode: Callable[[Ints], str]) -> Iterator[Any]:
    for turn, whole in zip(episode.turns, wholes, strict=True):
        prompt = whole[: -len(turn.tokens)]
        is_fork = common_prefix(before, prompt) < len(before)
        opens_thinking = decode(prompt[-16:]).rstrip().endswith("<think>")
        told = decode(prompt if is_fork else prompt[len(before) :])
        yield {
            key: value
            for key, value in {"told": told, "fork": is_fork, **_reply(turn, opens_thinking)}.items()
            if value
        }
        before = whole


def _reply(turn: Turn, opens_thinking: bool) -> dict[str, Any]:
    answer, reasoning = split_reasoning(turn.text, opens_thinking)
    readings = ([call for call in read(answer) if not call.fault] for read in PARSERS)
    calls = [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in max(readings, key=len)]
    return {
        "reasoning": shortened(reasoning or "", _LONGEST_TEXT),
        "text": shortened(answer, _LONGEST_TEXT),
        "calls": [shortened(call, 1000) for call in calls[:20]],
        "cut": turn.truncated,
    }


def _thumbnail(picture: Picture) -> str:
    (image := open_image(picture.data)).thumbnail(_THUMBNAIL)
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return as_url(ImageChunk(file.getvalue(), "jpeg"))


def _notes(episode: Episode) -> list[str]:
    flags = ["excluded"] * episode.excluded + ["out of budget"] * episode.out_of_budget
    logs = [f"{name} {shortened(text, 1000)}" for name, text in episode.logs.items()]
    return [*flags, *logs, *(f"{name} {value:.3g}" for name, value in episode.metrics.items())]


def _ever_finer(numbers: Sequence[int]) -> list[int]:
    """The two ends, and then by the reversed bits of the place: the middle, the quarters, the eighths."""
    places = sorted(range(len(numbers)), key=lambda place: (0 < place < len(numbers) - 1, f"{place:032b}"[::-1]))
    return [numbers[place] for place in places]
