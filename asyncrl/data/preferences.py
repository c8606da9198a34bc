"""Reads a normalized row as a ranking of replies, in any of the common formats. Other rows raise `ProblemError`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncrl.data import sheet
from asyncrl.data.chats import parse_score, prompt_and_replies, with_system_message
from asyncrl.data.messages import parse_messages
from asyncrl.data.nested_forms import from_json_object
from asyncrl.data.rows import CHAT_FIELDS, PROMPT_FIELDS, VERDICT_FIELDS, as_prompt, first_name, first_value
from asyncrl.images.messages import with_images_of
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Row

_PAIR_FIELDS = (sheet.REPLIES, ("response_a", "response_b"), ("response1", "response2"), ("response_1", "response_2"))
_VERDICTS_BY_RANKS = {
    (0, 1): ("a", "1", "model_a"),
    (1, 0): ("b", "2", "model_b"),
    (0, 0): ("tie", "=", "tie (bothbad)"),
}
_SPEAKER = re.compile(r"(?:\A\s*|(?<!\n)\n+)(Human|User|Assistant|System):[ ]?")

_RepliesAndRanks: TypeAlias = tuple[list[Any], Sequence[float]]


@dataclass(frozen=True)
class Ranking:
    """Several replies to one prompt. A lower rank is better, and equal ranks are a tie."""

    prompt: list[Message]
    replies: list[list[Message]]
    ranks: Sequence[float]

    @property
    def messages(self) -> list[Message]:
        """The prompt's messages, and then those of every reply."""
        return [*self.prompt, *(message for reply in self.replies for message in reply)]


def is_comparison(row: Row) -> bool:
    first_of_pairs = [first for first, _ in _PAIR_FIELDS]
    return (
        first_name(_with_chosen_and_rejected(row), ["chosen", "rejected", "ranking", "responses", *first_of_pairs])
        is not None
    )


def pair_in(row: Row) -> list[Any] | None:
    """Returns the row's replies A and B, which may have no verdict yet."""
    for first, second in _PAIR_FIELDS:
        if first in row or second in row:
            return [row.get(first, ""), row.get(second, "")]
    return None


def ranking(row: Row) -> Ranking:
    """Returns the row's ranking. If each reply includes the prompt, the prompt is the part that they share."""
    row = _with_chosen_and_rejected(row)
    replies, ranks = _replies_and_ranks(row)
    if len(replies) < 2:
        raise ProblemError("fewer than two replies.")

    transcripts = [_parse_transcript(reply) for reply in replies]
    if all(transcript and transcript[0]["role"] != "assistant" for transcript in transcripts):
        transcripts = [with_images_of(row, transcript) for transcript in transcripts]
        shared = _shared_prompt(transcripts)
        prompt = with_system_message(row, as_prompt(shared))
        return Ranking(prompt, [transcript[len(shared) :] for transcript in transcripts], ranks)

    has_prompt = first_name(row, [*PROMPT_FIELDS, *CHAT_FIELDS]) is not None
    if not has_prompt and all(isinstance(reply, str) for reply in replies):
        common_prefix = os.path.commonprefix(replies)  # noqa: RUF071 (they are not paths)
        shared_words = re.sub(r"(?<!\S)\S*\Z", "", common_prefix)
        if len(shared_words.split()) > 1:
            replies = [reply[len(shared_words) :] for reply in replies]
            row = row | {"prompt": shared_words.strip()}
    if "prompt" in row:
        row = row | {"prompt": _parse_transcript(row["prompt"], is_prompt=True) or row["prompt"]}
    return Ranking(*prompt_and_replies(row, replies), ranks)


def _with_chosen_and_rejected(row: Row) -> Row:
    """Reads ms-swift's rejected reply beside a whole chat, and LLaMA-Factory's "output" of [better, worse]."""
    if "chosen" in row:
        return row
    chat = row.get("messages")
    if isinstance(chat, list) and "rejected_messages" in row:
        return row | {"chosen": chat, "rejected": row["rejected_messages"]}
    if isinstance(chat, list) and "rejected_response" in row:
        return row | {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": row["rejected_response"]}
    if "rejected_response" in row:
        chosen = first_value(row, ("chosen_response", "response"), "")
        return row | {"chosen": chosen, "rejected": row["rejected_response"]}
    match row.get("output"):
        case [str(better), str(worse)] if "rejected" not in row:
            return row | {"chosen": better, "rejected": worse}
    return row


def _without_wrapper(reply: Any) -> Any:
    """Returns the messages of a reply that is given as {"messages": [...]}, also in JSON."""
    match from_json_object(reply):
        case {"messages": [{"role": str()}, *_] as messages}:
            return messages
    return reply


def _shared_prompt(transcripts: list[list[Message]]) -> list[Message]:
    """Returns the messages with which all the transcripts begin, up to the last that is not the assistant's."""
    shared = []
    for first, *others in zip(*transcripts, strict=False):
        if any(other != first for other in others):
            break
        shared.append(first)
    while shared and shared[-1]["role"] == "assistant":  # One transcript ends here, or they differ in a user's turn.
        shared.pop()
    if all(message["role"] == "system" for message in shared):
        raise ProblemError("the transcripts share no opening.")
    return shared


def _replies_and_ranks(row: Row) -> _RepliesAndRanks:
    if "chosen" in row or "rejected" in row:
        return _from_chosen_and_rejected(row)
    if pair := pair_in(row):
        return pair, _ranks_from_verdict(row)
    if isinstance(row.get("responses"), list):
        return _from_scored_responses(row)
    if isinstance(row.get("ranking"), list):
        return _from_ordered_list(row["ranking"])
    raise ProblemError(
        'no replies to compare. Give it "chosen" and "rejected", or a "ranking". Ratings need attributes.'
    )


def _from_chosen_and_rejected(row: Row) -> _RepliesAndRanks:
    tie = str(row.get("tie", 0)).strip().lower()
    if tie not in ("0", "1", "true", "false", "yes", "no"):
        raise ProblemError('"tie" is neither true nor false.')
    rejected_rank = 0.0 if parse_score(tie) else 1.0
    return [_without_wrapper(row.get(name, "")) for name in ("chosen", "rejected")], (0, rejected_rank)


def _ranks_from_verdict(row: Row) -> Sequence[float]:
    verdict = str(first_value(row, VERDICT_FIELDS, "")).strip().lower()
    for ranks, verdicts in _VERDICTS_BY_RANKS.items():
        if verdict in verdicts:
            return ranks
    problem = "an unknown verdict" if verdict else "no verdict"
    raise ProblemError(f'{problem}. Set "{sheet.VERDICT}" to A, B or tie.')


def _from_scored_responses(row: Row) -> _RepliesAndRanks:
    replies = row["responses"]
    name = first_name(row, ("ranks", "scores", "ratings"))
    if not (name and isinstance(row[name], list) and len(row[name]) == len(replies)):
        raise ProblemError('"responses" needs "scores" or "ranks", with a number for each.')
    numbers = [parse_score(value) for value in row[name]]
    if name == "ranks":
        return replies, numbers
    return replies, [-score for score in numbers]


def _from_ordered_list(entries: list[Any]) -> _RepliesAndRanks:
    """Reads replies from best to worst. An entry that is a list of texts is a tie between them."""
    if all(isinstance(entry, int) for entry in entries):
        raise ProblemError('"ranking" holds numbers. List the replies there, or give "responses" and "ranks".')
    replies = []
    ranks = []
    for rank, entry in enumerate(entries):
        is_tie = isinstance(entry, list) and all(isinstance(reply, str) for reply in entry)
        for reply in entry if is_tie else [entry]:
            replies.append(reply)
            ranks.append(rank)
    return replies, ranks


def _parse_transcript(value: Any, is_prompt: bool = False) -> list[Message]:
    """Parses messages, or text whose turns begin with "Human:" and "Assistant:". Anything else gives an empty list."""
    if isinstance(value, list):
        return parse_messages(value)
    if not (isinstance(value, str) and _SPEAKER.match(value)):
        return []
    _, *parts = _SPEAKER.split(value)
    turns = zip(parts[::2], parts[1::2], strict=True)
    messages = parse_messages([{"role": speaker, "content": text} for speaker, text in turns])
    if is_prompt and not messages[-1]["content"].strip():  # The prompt ends with a bare "Assistant:".
        return messages[:-1]
    return messages
