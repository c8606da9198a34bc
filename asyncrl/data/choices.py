"""Reads the choices of a multiple-choice row, and finds those that its answer names."""

import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncrl.data.printed import parse_printed
from asyncrl.data.rows import normalize_name
from asyncrl.types import Row

CHOICE_FIELDS = ("choices", "options", "answer_choices", "endings")
_LETTERS = string.ascii_uppercase
# The names of columns that each hold one choice.
_COLUMN_NAMES = ("{}", "option_{}", "option {}", "option{}", "choice_{}")
_WRITTEN_LABEL = re.compile(r"\s*\(?([A-Za-z]) ?[).:]\s*(.*)", re.DOTALL)


class Choice(NamedTuple):
    """One choice. The prompt shows it under `letter`, and the row's answer may name it by the row's own `label`."""

    letter: str
    label: str
    text: str


def choices_in(row: Row) -> list[Choice]:
    """Returns the choices in a usual field, or in columns such as A, B, C and D."""
    fields = {normalize_name(name): value for name, value in reversed(row.items())}  # The first of a name wins.
    for name in CHOICE_FIELDS:
        if choices := parse_choices(fields.get(name)):
            return choices
    for pattern in _COLUMN_NAMES:
        columns = {letter: fields.get(pattern.format(letter.lower())) for letter in _LETTERS[:10]}
        needed = "ABC" if pattern == "{}" else "AB"  # The columns "a" and "b" alone are more likely two numbers.
        are_operands = pattern == "{}" and not _is_letter(fields.get("answer"))
        if all(columns[letter] is not None for letter in needed) and not are_operands:
            return parse_choices(columns)
    return []


def parse_choices(value: Any) -> list[Choice]:
    """Reads a list of texts, a table from label to text, or ARC's lists of labels and texts. Anything else has none."""
    value = parse_printed(value) if isinstance(value, str) else value
    match value:
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            pairs = list(zip(labels, texts, strict=True))
        case dict():
            pairs = [(label, text) for label, text in value.items() if text is not None]
        case [{"label": _, "text": _}, *_] if all(isinstance(item, dict) for item in value):
            pairs = [(item.get("label"), item.get("text")) for item in value]
        case list():
            pairs = _with_labels(value)
        case _:
            return []
    if not (2 <= len(pairs) <= len(_LETTERS) and all(isinstance(text, str | int | float) for _, text in pairs)):
        return []
    if all(_is_letter(label) for label, _ in pairs):
        return [Choice(label.strip().upper(), label, str(text)) for label, text in pairs]
    return [Choice(letter, str(label), str(text)) for letter, (label, text) in zip(_LETTERS, pairs, strict=False)]


def lettered(choices: list[Choice]) -> str:
    """Returns the choices as a prompt shows them, one on each line."""
    return "\n".join(f"{choice.letter}. {choice.text}" for choice in choices)


def are_listed_in(prompt: str, choices: list[Choice]) -> bool:
    """Returns whether the prompt has each choice after a label already."""
    return all(re.search(rf"\b\w ?[).:][\s}}]*{re.escape(choice.text.strip())}", prompt) for choice in choices)


def named_choice(answer: Any, choices: list[Choice], normalize: Callable[[str], str]) -> Choice | None:
    """Returns the choice that an answer names by its label, its position from 0 or its text, in that order."""
    if isinstance(answer, float) and answer.is_integer():  # A table with an empty cell has its integers as floats.
        answer = int(answer)
    wanted = normalize(str(answer))
    by_label = next((choice for choice in choices if normalize(choice.label) == wanted), None)
    by_text = next((choice for choice in choices if normalize(choice.text) == wanted), None)
    is_position = str(answer).isdecimal() and len(str(answer)) <= 2 and int(answer) < len(choices)
    if by_label:
        return by_label
    if is_position and (isinstance(answer, int) or by_text is None):
        return choices[int(answer)]
    if written := _WRITTEN_LABEL.fullmatch(str(answer)):
        return by_text or next((choice for choice in choices if choice.letter == written[1].upper()), None)
    return by_text


def _with_labels(texts: list[Any]) -> list[tuple[Any, Any]]:
    """Pairs each text with its letter. If every text begins with its own, as in "A) 21", that is taken off."""
    written = [_WRITTEN_LABEL.fullmatch(str(text)) for text in texts]
    if all(match and match[1].upper() == letter for match, letter in zip(written, _LETTERS, strict=False)):
        return [(match[1], match[2]) for match in written if match]
    return list(zip(_LETTERS, texts, strict=False)) if len(texts) <= len(_LETTERS) else []


def _is_letter(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch("[A-Za-z]", value.strip()) is not None
