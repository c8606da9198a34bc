"""The forms that people's rows have, read as conversations. A row that fits none raises `ProblemError`."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from asyncrl.data import sheet
from asyncrl.data.rows import PROMPT_FIELDS, as_messages, find_field, prompt_of
from asyncrl.images.messages import MARK, TAG, with_images_of
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Row

CHAT_FIELDS = ("messages", "conversations", "conversation")
REPLY_FIELDS = ("completion", "response", "reply", "output", "solution", "answer", "target")
RATING_FIELDS = ("rating", "label", "score", "reward")
VERDICT_FIELDS = (sheet.VERDICT, "winner", "preference", "label")
_LABELS = {1.0: ("true", "good", "yes", "up"), 0.0: ("false", "bad", "no", "down")}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
_ROLES |= {"function": "tool", "observation": "tool"}
_LISTS = (
    "ranking",
    "responses",
    "completions",
    "scores",
    "ranks",
    "ratings",
    "rewards",
    "history",
    "tools",
    "functions",
    "images",
)
_REWRITTEN = {*CHAT_FIELDS, *VERDICT_FIELDS, *_LISTS, "prompt", "chosen", "rejected", "instances", "image"}


def tidied(row: Row, prompt_field: str | None, reply_field: str | None = None) -> Row:
    """With names in lower case, no empty cell, and the prompt and the reply under their usual names."""
    names = {name: re.sub(r"^reply (?=[ab]$)", "reply_", name.strip().lower()) for name in row}
    tidy = {names[name]: value for name, value in row.items() if value is not None}
    if sheet.REPLIES[0] in names.values():
        tidy = {name: sheet.unguarded(value) if isinstance(value, str) else value for name, value in tidy.items()}
    tidy = {name: _structured(name, value) for name, value in tidy.items()}
    for usual, field, setting in (("prompt", prompt_field, "prompt_field"), ("completion", reply_field, "reply_field")):
        if field:
            tidy[usual] = find_field(tidy, [field], setting)
    return tidy


def prompt_in(row: Row) -> list[Message]:
    """A text prompt is followed by any `input` and `context`, and comes after any `history`."""
    if not row.keys() & {"prompt", "messages"} and (chat := next((row[n] for n in CHAT_FIELDS if n in row), None)):
        row = row | {"prompt": chat}
    row = row | {name: messages_in(row[name]) for name in ("prompt", "messages") if isinstance(row.get(name), list)}
    row = row | {name: str(row[name]) for name in PROMPT_FIELDS if isinstance(row.get(name), int | float)}
    *earlier, last = prompt_of(row if row.get("prompt") == "" else row | {"images": None})
    if not any(isinstance(row.get(name), list) for name in ("prompt", "messages")):
        for more in (row.get(name) for name in ("input", "context")):
            if isinstance(more, str) and more.strip() and more not in last["content"]:
                last = last | {"content": f"{last['content']}\n\n{more}"}
        earlier = _history(row.get("history") or [])
    return with_system(row, with_images_of(row, [*earlier, last]))


def unread_fields(row: Row, messages: Sequence[Message]) -> list[str]:
    """Those with text that is in none of the messages that the row was read as."""
    said = "\n".join(str(value) for message in messages for value in message.values())

    def is_unread(value: Any) -> bool:
        if isinstance(value, list | dict):
            return any(map(is_unread, value.values() if isinstance(value, dict) else value))
        with suppress(ProblemError):
            return number(value) is None
        return isinstance(value, str) and value.strip() not in said

    return [name for name, value in row.items() if name not in _REWRITTEN and is_unread(value)]


def chats(row: Row) -> list[tuple[list[Message], int]]:
    """Whole conversations, each with the place of the first message that may be trained on."""
    if isinstance(instances := row.get("instances"), list) and all(isinstance(each, dict) for each in instances):
        outer = {name: value for name, value in row.items() if name != "instances"}
        return [chat for each in instances or [{}] for chat in chats(outer | tidied(each, None))]
    if whole := next((row[name] for name in CHAT_FIELDS if name in row), None):
        messages = with_system(row, with_images_of(row, messages_in(whole)))
        if messages[-1]["role"] == "assistant" or not row.keys() & REPLY_FIELDS:
            return [(messages, 0)]
    if not (name := next((name for name in (*REPLY_FIELDS, "chosen") if name in row), None)):
        raise ProblemError('no reply. Give it "messages", or a "prompt" and a "completion".')
    *between, reply = going_on(prompt := prompt_in(row), row[name]) or [{"role": "assistant", "content": ""}]
    thought = {key: row[key] for key in row.keys() & {"reasoning_content", "reasoning", "thinking"}}
    return [([*prompt, *between, thought | reply], len(prompt))]


def number(value: Any) -> float:
    """A rating, or a good or bad label as 1 or 0."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    with suppress(ValueError):
        if math.isfinite(found := float(re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", text))) and abs(found) < 1e15:
            return found
    for found, words in _LABELS.items():
        if text in words:
            return found
    raise ProblemError("a rating or score is neither a number nor good or bad.")


def going_on(prompt: list[Message], reply: Any) -> list[Message]:
    if isinstance(reply, str | int | float):
        return [{"role": "assistant", "content": json.dumps(reply) if isinstance(reply, bool) else str(reply)}]
    messages = messages_in([reply] if isinstance(reply, dict) else reply)
    said, asked = (
        [(m["role"], re.sub(f"{MARK}|{TAG}", "", m["content"])) for m in each] for each in (messages, prompt)
    )
    return messages[len(prompt) :] if said[: len(prompt)] == asked else messages


def messages_in(value: Any) -> list[Message]:
    """Also in ShareGPT's names, and with content in parts."""
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise ProblemError('expected a list of messages, each with a "role" and text "content".')
    found = []
    for each in value:
        role, content = str(each.get("role") or each.get("from")).lower(), each.get("content", each.get("value"))
        if call := each.get("function_call"):  # OpenAI's earlier form
            each = each | {"tool_calls": [call], "function_call": None}
        if (role := _ROLES.get(role, role)) not in ("system", "user", "assistant", "tool"):
            raise ProblemError("a message's role is not system, user, assistant or tool.")
        if not isinstance(content, str | list | None):
            raise ProblemError("a message's content is not text.")
        more = {name: field for name, field in each.items() if name not in ("from", "value") and field is not None}
        found.append(more | {"role": role, "content": content or ""})
    return as_messages(found)


def _history(turns: Any) -> list[Message]:
    if not (isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns)):
        return messages_in(turns)
    roles = "user", "assistant"
    return messages_in(
        [{"role": role, "content": said} for turn in turns for role, said in zip(roles, turn, strict=True)]
    )


def with_system(row: Row, messages: list[Message]) -> list[Message]:
    system = row.get("system") or row.get("system_prompt")
    if isinstance(system, str) and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def _structured(name: str, value: Any) -> Any:
    """A table holds messages and lists as JSON. A reply that is JSON itself stays text."""
    if not isinstance(value, str):
        return value
    if re.match(r"\s*\[\s*\{\s*'(role|from|content)':", value) and name in (*_REWRITTEN, *REPLY_FIELDS):
        raise ProblemError(f'"{name}" is a list as Python prints it. Write it as JSON.')
    if name in _LISTS or re.match(r'\s*\[\s*\{\s*"(role|content|from|value)"', value):
        with suppress(ValueError, RecursionError):
            found = json.loads(value)
            if name in _LISTS or all(each.keys() & {"role", "from"} for each in found if isinstance(each, dict)):
                return found
    return value
