"""Finding things in a row of the user's data."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from asyncrl.images.messages import flattened, with_images_of
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Row

PROMPT_FIELDS = ("prompt", "messages", "question", "problem", "instruction", "query", "input", "text", "sentence")
ANSWER_FIELDS = ("answer", "final_answer", "ground_truth", "target", "label", "solution", "output")


class Fields(dict[str, Any]):
    """A row for the user's code. A table's column names are kept in lower case, and found as its header has them."""

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[name.lower()]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (isinstance(name, str) and super().__contains__(name.lower()))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is that method)


class MissingField(ProblemError):
    def __init__(self, row: Row, name: str, setting: str) -> None:
        is_empty = name.lower() in map(str.lower, row)
        super().__init__(
            f'"{name}" is empty.' if is_empty else f'no "{name}" field (found: {", ".join(row) or "none"}).'
        )
        self.setting = setting


def find_field(row: Row, names: Sequence[str], setting: str) -> Any:
    """The first of `names` that the row has, in any letter case. `setting` is how the user names another."""
    outer, dot, inner = names[0].partition(".")
    if dot and isinstance(row.get(outer), dict):
        return find_field(row[outer], [inner], setting)
    lowered = {key.strip().lower(): value for key, value in row.items()}
    name = next((name for name in names if name.lower() in lowered), names[0])
    if (value := row.get(name, lowered.get(name.lower()))) is None:  # another field would be a guess
        raise MissingField(row, name, setting)
    return value


def whole_number(row: Row, name: str) -> int:
    """Also as a spreadsheet writes one: 6.0."""
    value = next((value for key, value in row.items() if key.strip().lower() == name), None)
    with suppress(TypeError, ValueError, ArithmeticError):
        if (number := Decimal(str(value))).adjusted() < 100 and number == int(number):
            return int(number)
    raise ProblemError(f'"{name}" is {value!r:.40}. Give a whole number.')


def prompt_of(row: Row) -> list[Message]:
    given = [name for name in PROMPT_FIELDS[:4] if row.get(name) is not None]  # a table has them all in every row
    prompt = find_field(row, given or PROMPT_FIELDS, "prompt_field")
    if prompt is row.get("instruction") and isinstance(prompt, str) and row.get("input"):
        prompt = f"{prompt}\n\n{row['input']}"
    return as_prompt(with_images_of(row, messages) if (messages := as_messages(prompt)) else [])


def as_messages(value: Any) -> list[Message]:
    """Text is a user's message. Content in parts becomes text, with its images beside it."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if isinstance(value, list | tuple):
        value = [flattened(each) if isinstance(each, dict) and "role" in each else each for each in value]
    if not isinstance(value, list) or not all(map(_is_message, value)):
        raise ProblemError(f'expected text, or a list of messages with a "role" and text "content": got {value!r:.80}.')
    return [message | {"content": message.get("content") or ""} for message in value]


def as_prompt(value: Any) -> list[Message]:
    messages = as_messages(value)
    if not any(message["content"].strip() for message in messages):
        raise ProblemError("the prompt is empty.")
    if messages[-1]["role"] == "assistant":
        raise ProblemError("the prompt ends with the assistant's own message. Move that to another field.")
    return messages


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    return isinstance(value.get("content"), str) or (value.get("content") is None and bool(value.get("tool_calls")))
