"""Finding which label a reply gives."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from asyncrl.envs.graders.marks import RETRACTION, announcements, boxes, standing
from asyncrl.envs.graders.numbers import as_number

# "A" and "I" are words too.
_LETTER = r"(?<!['’.])(?:[B-HJ-Z]|[AI](?! (?!(?:is|because|since|or|and|here)\b)[a-z]|['’]))"
_PAIRS = (("yes", "no"), ("true", "false"))


def normal(label: str) -> str:
    """Without case, and without the quotes, emphasis and full stop around it."""
    label = unicodedata.normalize("NFKC", re.sub(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}", r"\1", label))
    label = " ".join(label.casefold().split()).lstrip(" *_`'\"“‘([$:").rstrip(" *_`'\"”’)]$.!")
    number = as_number(label) if re.fullmatch(r"-?(?:0|[1-9][\d,]*)(?:\.\d+)?", label) else None
    return str(min(number.readings)) if number and number.readings else label


def given_label(reply: str, choices: Sequence[str], golds: Collection[str]) -> str | None:
    """What it marks as its answer, or opens with, or else its last line. None if it gives none, or several.

    The right labels only tell what kind of label to look for.
    """
    choices = choices or next((pair for pair in _PAIRS if set(golds) <= set(pair)), ())
    pattern = _pattern(choices, all(len(gold) == 1 and gold.isascii() and gold.isalpha() for gold in golds))
    marks = standing(boxes(reply) or announcements(reply), reply)
    *taken_back, rest = RETRACTION.split(reply[marks[-1].end if marks else 0 :])
    if pattern and taken_back and _named(rest, pattern):
        reply, marks = rest, []
    lines = [line for line in reply.splitlines() if line.strip() and not line.endswith(":")]
    if marks:
        texts = [mark.text for mark in marks]
    elif pattern and (opening := _opening(reply, pattern)):
        texts = [opening]
    else:
        lines = [line for line in lines if not pattern or _named(line, pattern)] or lines
        is_a_list = len(lines) > 1 and len(lines[-2].split()) <= len(lines[-1].split()) + 1
        texts = lines[-1 - is_a_list :]
    labels = {_label(text, choices, pattern) for text in texts}
    return labels.pop() if len(labels) == 1 else None


def _pattern(choices: Sequence[str], are_letters: bool) -> str | None:
    """The longest first, so that "not spam" does not also name "spam"."""
    if are_letters:
        return _LETTER
    return f"(?i:{'|'.join(map(re.escape, sorted(choices, key=len, reverse=True)))})" if choices else None


def _opening(reply: str, pattern: str) -> str | None:
    """A label and then its reason, but not the first of a list."""
    if match := re.match(rf"\W*({pattern})[*)]*(?:[.,:!]| -|\n)(.*)", reply, re.DOTALL):
        listed = re.findall(rf"(?:^|[\n,;]|\bor\b)\W*({pattern})(?:[^\w ]|$| or\b)|\b({pattern})\)", match[2])
        if {normal("".join(each)) for each in listed} <= {normal(match[1])}:
            return match[1]
    return None


def _label(text: str, choices: Sequence[str], pattern: str | None) -> str | None:
    if pattern is None or normal(text) in map(normal, choices) or len(normal(text)) == 1:
        return normal(text)
    named = _named(re.split(r"\b(?:because|since)\b", text)[0], pattern) or _named(text, pattern)
    return named.pop() if len(named) == 1 else None


def _named(text: str, pattern: str) -> set[str]:
    """One that is denied is not named."""
    denied = rf"(?:(?i:not|nothing|\w+n't) (?:an? )?\(?|non-)(?:{pattern})"
    matches = re.finditer(rf"(?<!\w)(?:({pattern})(?!\)? is (?:wrong|incorrect|not))|{denied})(?!\w)", text)
    return {normal(match[1]) for match in matches if match[1]}
