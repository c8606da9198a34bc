"""Where a reply says that something is its answer: in a box, in answer tags, after "####" or after "the answer is"."""

import re
from dataclasses import dataclass

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\b\s*")
_TAGGED = re.compile(
    r'<answer>((?:(?!<answer>).)*?)</answer>|"(?:final_)?answer": *(?:"([^"]*)"|([^\s,}]+))', re.S | re.I
)
_ANNOUNCED = re.compile(
    r"""(?<!\#)\#{4}(?!\#)
    |(?<!find\ the\ )(?<!get\ the\ )(?<!check\ the\ )
    \b(?:answer|(?:correct|best|right)\ (?:option|choice))(?:\ to\ (?:the|this)\ \w+)?[*_ ]*
    (?:\b(?:is|would\ be|should\ be)\b(?!\ not\b)[*_ ]*:?|[:=]|(?=\n))""",
    re.IGNORECASE | re.VERBOSE,
)
RETRACTION = re.compile(r"\b(?:wait|actually|on second thought)\b", re.IGNORECASE)
_SENTENCE = re.compile(r"(?:\s|[*_]+(?=\s)|\\\[\n|\$\$\n)*(.*?)(?:(?<!\\)[.!](?=[\s*]|$)|\n|$)")
_HEADING = re.compile(r"\W*(?:step|part|\d+[.)] +\**[A-Z])", re.IGNORECASE)
_SUPERSEDES = re.compile(
    r"\b(?:wait|actually|but|however|no|not|wrong|mistake|correct\w*|instead|final\w*|therefore|thus|hence|so|then)\b",
    re.IGNORECASE,
)
ALTERNATIVE = re.compile(
    r"\b(?:or|either|maybe|perhaps|possibly|alternatively|(?:could|might)(?: also)? be)\b", re.IGNORECASE
)


@dataclass(frozen=True)
class Mark:
    text: str
    start: int
    end: int


def boxes(text: str) -> list[Mark]:
    found, reached = [], 0
    for match in _BOX.finditer(text):
        if match.start() < reached:
            continue
        if not text.startswith("{", match.end()):
            if bare := re.match(r"[^\s$]+", text[match.end() : match.end() + 100]):
                found.append(Mark(bare[0], match.start(), match.end() + bare.end()))
            continue
        if (reached := _closing(text, match.end())) < 0:
            break
        if content := text[match.end() + 1 : reached].strip():
            found.append(Mark(content, match.start(), reached + 1))
    return found


def announcements(text: str) -> list[Mark]:
    """Each to the end of its sentence. In Markdown "####" also begins a heading."""
    if tagged := [Mark("".join(match.groups("")).strip(), *match.span()) for match in _TAGGED.finditer(text)]:
        return tagged
    found = []
    for match in _ANNOUNCED.finditer(text):
        sentence = _SENTENCE.match(text, match.end())
        is_heading = match[0] == "####" and _HEADING.match(text, match.end())
        if sentence and sentence[1].strip("*_: ") and not is_heading and not _ANNOUNCED.search(sentence[1]):
            found.append(Mark(sentence[1], match.start(), sentence.end(1)))
    hashed = [mark for mark in found if text.startswith("####", mark.start)]
    return hashed if hashed and hashed[-1] is found[-1] else found


def standing(marks: list[Mark], text: str) -> list[Mark]:
    """The last, and those before it that the text offers beside it and does not take back or build on."""
    first = len(marks) - 1
    while first > 0:
        between = text[marks[first - 1].end : marks[first].start]
        if _SUPERSEDES.search(between) and not ALTERNATIVE.search(between):
            break
        first -= 1
    return marks[max(first, 0) :]


def _closing(text: str, opening: int) -> int:
    depth = 0
    for brace in re.compile(r"\\.|[{}]", re.DOTALL).finditer(text, opening):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return -1
