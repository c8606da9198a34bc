"""Reads a normalized row as a chat, in any of the common data set formats. Other rows raise `ProblemError`."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from asyncrl.data.rows import (
    CHAT_FIELDS,
    PROMPT_FIELDS,
    REASONING_FIELDS,
    REPLY_FIELDS,
    STRUCTURED_FIELDS,
    as_messages,
    first_name,
    first_value,
    normalize_row,
    prompt_of,
)
from asyncrl.images.messages import MARK, TAG, with_images_of
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Row

tidied = normalize_row

_GOOD_LABELS = ("true", "good", "yes", "up")
_BAD_LABELS = ("false", "bad", "no", "down")
_ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
}


class Chat(NamedTuple):
    """A whole conversation, and the index of its first message that may be trained on."""

    messages: list[Message]
    first_trainable: int


def chats(row: Row) -> list[Chat]:
    """Returns the row's conversation. A row in Self-Instruct's format has one for each of its "instances"."""
    instances = row.get("instances")
    if _is_list_of_objects(instances):
        shared = {name: value for name, value in row.items() if name != "instances"}
        return [chat for instance in instances or [{}] for chat in chats(shared | normalize_row(instance))]

    if conversation := first_value(row, CHAT_FIELDS):
        messages = with_images_of(row, parse_messages(conversation))
        messages = with_system_message(row, messages)
        if messages[-1]["role"] == "assistant" or not first_name(row, REPLY_FIELDS):
            return [Chat(messages, 0)]

    reply_field = first_name(row, (*REPLY_FIELDS, "chosen"))
    if not reply_field:
        raise ProblemError('no reply. Give it "messages", or a "prompt" and a "completion".')
    prompt = prompt_in(row)
    *earlier, last = parse_reply(prompt, row[reply_field]) or [{"role": "assistant", "content": ""}]
    reasoning = {name: row[name] for name in REASONING_FIELDS if name in row}
    return [Chat([*prompt, *earlier, reasoning | last], len(prompt))]


def prompt_in(row: Row) -> list[Message]:
    """Returns the row's prompt. One that is text comes after any "history", and before any "input" and "context"."""
    row = _with_prompt_parsed(row)
    # The images are placed below, once the messages are complete. Only a prompt with no text needs them to be valid.
    *earlier, last = prompt_of(row if row.get("prompt") == "" else row | {"images": None})
    is_text = not isinstance(row.get("prompt"), list) and not isinstance(row.get("messages"), list)
    if is_text:
        for name in ("input", "context"):
            extra = row.get(name)
            if isinstance(extra, str) and extra.strip() and extra not in last["content"]:
                last = last | {"content": f"{last['content']}\n\n{extra}"}
        earlier = _parse_history(row.get("history") or [])
    return with_system_message(row, with_images_of(row, [*earlier, last]))


def _with_prompt_parsed(row: Row) -> Row:
    """Returns a copy of the row whose prompt fields hold only text or standard messages."""
    row = dict(row)
    conversation = first_value(row, CHAT_FIELDS)
    if conversation and "prompt" not in row and "messages" not in row:
        row["prompt"] = conversation
    for name in ("prompt", "messages"):
        if isinstance(row.get(name), list):
            row[name] = parse_messages(row[name])
    for name in PROMPT_FIELDS:
        if isinstance(row.get(name), int | float):
            row[name] = str(row[name])
    return row


def _parse_history(turns: Any) -> list[Message]:
    """Parses messages, or Alpaca's list of [question, answer] pairs."""
    if not (isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns)):
        return parse_messages(turns)
    messages = []
    for question, answer in turns:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return parse_messages(messages)


def with_system_message(row: Row, messages: list[Message]) -> list[Message]:
    """Puts the row's system prompt first, unless the messages begin with their own."""
    system = row.get("system") or row.get("system_prompt")
    if isinstance(system, str) and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def parse_reply(prompt: list[Message], reply: Any) -> list[Message]:
    """Returns the messages that follow the prompt. A reply that repeats the prompt's messages loses them."""
    if isinstance(reply, bool):
        return [{"role": "assistant", "content": json.dumps(reply)}]
    if isinstance(reply, str | int | float):
        return [{"role": "assistant", "content": str(reply)}]
    messages = parse_messages([reply] if isinstance(reply, dict) else reply)
    if _roles_and_texts(messages[: len(prompt)]) == _roles_and_texts(prompt):
        return messages[len(prompt) :]
    return messages


def _roles_and_texts(messages: list[Message]) -> list[tuple[str, str]]:
    """Returns each message's role and its text without image placeholders."""
    return [(message["role"], re.sub(f"{MARK}|{TAG}", "", message["content"])) for message in messages]


def parse_messages(value: Any) -> list[Message]:
    """Returns standard messages from OpenAI's or ShareGPT's format. Their content may be in parts."""
    if not _is_list_of_objects(value):
        raise ProblemError('expected a list of messages, each with a "role" and text "content".')
    return as_messages([_parse_message(message) for message in value])


def with_thinking_parts_moved(message: Message) -> Message:
    """Moves content parts of the type "thinking", as Mistral and Tinker write reasoning, to `reasoning_content`."""
    content = message.get("content")
    if not isinstance(content, list) or not _is_list_of_objects(content):
        return message
    thoughts = [part.get("thinking") or "" for part in content if part.get("type") == "thinking"]
    if not thoughts:
        return message
    reasoning = ""
    for thought in thoughts:
        if isinstance(thought, list) and _is_list_of_objects(thought):  # Mistral's API nests text parts here.
            thought = "".join(str(part.get("text", "")) for part in thought)
        reasoning += str(thought)
    others = [part for part in content if part.get("type") != "thinking"]
    return message | {"content": others or "", "reasoning_content": reasoning}


def _parse_message(message: dict[str, Any]) -> Message:
    message = with_thinking_parts_moved(message)
    speaker = str(message.get("role") or message.get("from")).lower()
    role = _ROLE_ALIASES.get(speaker, speaker)
    if role not in _ROLES:
        raise ProblemError("a message's role is not system, user, assistant or tool.")
    content = message.get("content", message.get("value"))
    if not isinstance(content, str | list | None):
        raise ProblemError("a message's content is not text.")
    if call := message.get("function_call"):  # OpenAI's older format
        message = message | {"tool_calls": [call], "function_call": None}
    kept = {name: value for name, value in message.items() if name not in ("from", "value") and value is not None}
    return kept | {"role": role, "content": content or ""}


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def parse_score(value: Any) -> float:
    """Returns a rating as a number. A good label is 1, and a bad one 0."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    with_decimal_point = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", text)
    with suppress(ValueError):
        score = float(with_decimal_point)
        if math.isfinite(score) and abs(score) < 1e15:
            return score
    if text in _GOOD_LABELS:
        return 1.0
    if text in _BAD_LABELS:
        return 0.0
    raise ProblemError("a rating or score is neither a number nor good or bad.")


def unread_fields(row: Row, messages: Sequence[Message]) -> list[str]:
    """Returns the names of the fields whose text is in none of the messages that the row was read as."""
    read_text = "\n".join(str(value) for message in messages for value in message.values())
    return [name for name, value in row.items() if name not in STRUCTURED_FIELDS and _has_unread_text(value, read_text)]


def _has_unread_text(value: Any, read_text: str) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(_has_unread_text(item, read_text) for item in value)
    try:
        parse_score(value)
    except ProblemError:
        return isinstance(value, str) and value.strip() not in read_text
    return False  # Numbers and labels are not meant for the model.
