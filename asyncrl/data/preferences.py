"""The forms that people's preferences have, read as rankings. A row that fits none raises `ProblemError`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from asyncrl.data import sheet
from asyncrl.data.chats import CHAT_FIELDS, VERDICT_FIELDS, going_on, messages_in, number, prompt_in, with_system
from asyncrl.data.rows import PROMPT_FIELDS, as_prompt
from asyncrl.images.messages import with_images_of
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Row

_PAIR_FIELDS = (sheet.REPLIES, ("response_a", "response_b"), ("response1", "response2"), ("response_1", "response_2"))
_VERDICTS = {(0, 1): ("a", "1", "model_a"), (1, 0): ("b", "2", "model_b"), (0, 0): ("tie", "=", "tie (bothbad)")}
_SPEAKER = re.compile(r"(?:\A\s*|\n+)(Human|User|Assistant|System):[ ]?")


@dataclass(frozen=True)
class Ranking:
    """Ways to go on from one prompt. A lower rank is better, and equal ranks are a tie."""

    prompt: list[Message]
    replies: list[list[Message]]
    ranks: Sequence[float]

    @property
    def messages(self) -> list[Message]:
        return [*self.prompt, *(message for reply in self.replies for message in reply)]


def is_comparison(row: Row) -> bool:
    return bool(row.keys() & {"chosen", "rejected", "ranking", "responses", *(a for a, _ in _PAIR_FIELDS)})


def pair_in(row: Row) -> list[Any] | None:
    """Two replies that may have no verdict yet."""
    return next(([row.get(a, ""), row.get(b, "")] for a, b in _PAIR_FIELDS if a in row or b in row), None)


def ranking(row: Row) -> Ranking:
    replies, ranks = _ranked(row)
    if len(replies) < 2:
        raise ProblemError("fewer than two replies.")
    wholes = [_transcript(reply) for reply in replies]
    if all(whole and whole[0]["role"] != "assistant" for whole in wholes):
        wholes = [with_images_of(row, whole) for whole in wholes]
        opening = [each[0] for each in takewhile(lambda each: each.count(each[0]) == len(each), zip(*wholes))]  # noqa: B905
        while opening and opening[-1]["role"] == "assistant":  # one of them ends there, or they part at a user's turn
            opening.pop()
        if not any(message["role"] != "system" for message in opening):
            raise ProblemError("the transcripts share no opening.")
        prompt = with_system(row, as_prompt(opening))
        return Ranking(prompt, [whole[len(opening) :] for whole in wholes], ranks)
    if not row.keys() & {*PROMPT_FIELDS, *CHAT_FIELDS} and all(isinstance(reply, str) for reply in replies):
        opened = re.sub(r"\S*\Z", "", os.path.commonprefix(replies))  # noqa: RUF071 (they are no paths)
        if "\n" in opened.strip() or len(opened.split()) > 1:
            replies, row = [reply[len(opened) :] for reply in replies], row | {"prompt": opened.strip()}
    prompt = prompt_in(row | {"prompt": _transcript(row["prompt"], True) or row["prompt"]} if "prompt" in row else row)
    return Ranking(prompt, [going_on(prompt, reply) for reply in replies], ranks)


def _ranked(row: Row) -> tuple[list[Any], Sequence[float]]:
    if "chosen" in row or "rejected" in row:
        if (tie := str(row.get("tie", 0)).strip().lower()) not in ("0", "1", "true", "false", "yes", "no"):
            raise ProblemError('"tie" is neither true nor false.')
        return [row.get("chosen", ""), row.get("rejected", "")], (0, 1 - number(tie))
    if pair := pair_in(row):
        verdict = str(next((row[name] for name in VERDICT_FIELDS if name in row), "")).strip().lower()
        if ranks := next((ranks for ranks, words in _VERDICTS.items() if verdict in words), None):
            return pair, ranks
        raise ProblemError(f'{"an unknown" if verdict else "no"} verdict. Set "{sheet.VERDICT}" to A, B or tie.')
    if isinstance(replies := row.get("responses"), list):
        key = next((name for name in ("ranks", "scores", "ratings") if name in row), None)
        if not (key and isinstance(row[key], list) and len(row[key]) == len(replies)):
            raise ProblemError('"responses" needs "scores" or "ranks", with a number for each.')
        return replies, [number(each) * (1 if key == "ranks" else -1) for each in row[key]]
    if isinstance(places := row.get("ranking"), list):
        if all(isinstance(each, int) for each in places):
            raise ProblemError('"ranking" holds numbers. List the replies there, or give "responses" and "ranks".')
        tiers = [
            each if isinstance(each, list) and all(isinstance(r, str) for r in each) else [each] for each in places
        ]
        return [reply for tier in tiers for reply in tier], [rank for rank, tier in enumerate(tiers) for _ in tier]
    raise ProblemError(
        'no replies to compare. Give it "chosen" and "rejected", or a "ranking". Ratings need attributes.'
    )


def _transcript(value: Any, is_prompt: bool = False) -> list[Message]:
    """Messages, or text in which each turn begins with "Human:" or "Assistant:". Empty for anything else."""
    if isinstance(value, list):
        return messages_in(value)
    if not (isinstance(value, str) and _SPEAKER.match(value)):
        return []
    _, *parts = _SPEAKER.split(value)
    messages = messages_in([{"role": who, "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)])
    return messages[:-1] if is_prompt and not messages[-1]["content"].strip() else messages
