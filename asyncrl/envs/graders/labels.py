"""Finding which label a reply gives."""

import re
import unicodedata
from collections.abc import Sequence

from asyncrl.envs.graders.marks import announcements, boxes, standing
from asyncrl.envs.graders.numbers import as_number

_LETTER = re.compile(r"\W*(?:(?i:option|choice) )?\(?([A-Z])(?:[).:]\W*\s(?!.*\b(?:or|[A-Z][).:])).*|\W*)", re.DOTALL)


def normal(label: str) -> str:
    """Without case, and without the quotes, emphasis and full stop around it."""
    label = unicodedata.normalize("NFKC", re.sub(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}", r"\1", label))
    label = " ".join(label.casefold().split()).lstrip(" *_`'\"“‘([$:").rstrip(" *_`'\"”’)]$.!")
    number = as_number(label) if re.fullmatch(r"-?(?:0|[1-9][\d,]*)(?:\.\d+)?", label) else None
    return str(min(number.readings)) if number and number.readings else label


def given_label(reply: str, choices: Sequence[str], letters: bool) -> str | None:
    """What it marks as its answer, or else its last line. None if it gives none, or several."""
    marks = standing(boxes(reply) or announcements(reply), reply)
    lines = [line for line in reply.splitlines() if line.strip()]
    if marks:
        labels = {_label(mark.text, choices, letters) for mark in marks}
    elif choices:
        named = [line for line in lines if normal(line) in map(normal, choices) or _named(line, choices)]
        is_a_list = len(named) > 1 and len(named[-2].split()) <= len(named[-1].split()) + 1
        labels = {_label(line, choices, letters) for line in named[-1 - is_a_list :]}
    else:
        is_a_list = len(lines) > 1 and len(lines[-2].split()) <= len(lines[-1].split()) + 1
        labels = {_label(line, choices, letters) for line in lines[-1 - is_a_list :] if not line.endswith(":")}
    return labels.pop() if len(labels) == 1 else None


def _label(text: str, choices: Sequence[str], letters: bool) -> str | None:
    if letters and (letter := _LETTER.fullmatch(text)):
        return normal(letter[1])
    if not choices or normal(text) in map(normal, choices):
        return normal(text)
    named = _named(text, choices)
    return named.pop() if len(named) == 1 else None


def _named(text: str, choices: Sequence[str]) -> set[str]:
    """The longest first, so that "not spam" does not also name "spam". One that is denied is not named."""
    either = "|".join(re.escape(choice) for choice in sorted(choices, key=len, reverse=True))
    flags = re.IGNORECASE if min(map(len, choices)) > 1 else re.NOFLAG  # "a" is a word, and "A" a choice
    matches = re.finditer(rf"(?<!\w)(?:({either})|(?:not|\w+n't) (?:an? )?(?:{either}))(?!\w)", text, flags)
    return {normal(match[1]) for match in matches if match[1]}
