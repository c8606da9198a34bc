"""Finding things in a row of the user's data."""

from collections.abc import Sequence
from typing import Any

from asyncrl.errors import ProblemError
from asyncrl.types import Message, Row

PROMPT_FIELDS = ("prompt", "messages", "question", "problem")


class MissingField(ProblemError):
    def __init__(self, row: Row, name: str, setting: str) -> None:
        super().__init__(f'no "{name}" field (found: {", ".join(row) or "none"}).')
        self.setting = setting


def find_field(row: Row, names: Sequence[str], setting: str) -> Any:
    """The first of `names` that the row has, in any letter case. `setting` is how the user names another."""
    lowered = {key.strip().lower(): value for key, value in row.items()}
    for name in names:
        if (value := row.get(name, lowered.get(name.lower()))) is not None:
            return value
    raise MissingField(row, names[0], setting)


def as_messages(value: Any) -> list[Message]:
    """Text is a user's message."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if not isinstance(value, list | tuple) or not all(map(_is_message, value)):
        raise ProblemError(f'expected text, or a list of messages with a "role" and text "content": got {value!r:.80}.')
    return list(value)


def as_prompt(value: Any) -> list[Message]:
    messages = as_messages(value)
    if not any(message["content"].strip() for message in messages):
        raise ProblemError("the prompt is empty.")
    if messages[-1]["role"] == "assistant":
        raise ProblemError("the prompt ends with the assistant's own message. Move that to another field.")
    return messages


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
