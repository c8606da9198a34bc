"""Finding a reply's final answer, and comparing it with the right one.

Which number a reply is taken to give never depends on the right one, so no reply gains from naming more.
"""

import logging
import re
from functools import lru_cache
from typing import Any

from asyncrl.envs.graders.marks import ALTERNATIVE, Mark, announcements, boxes, standing
from asyncrl.envs.graders.numbers import Number, as_number, number_words_in, numbers_in, plain, trimmed

_BOLD = re.compile(r"\*\*(?!\s|step\b)([^*\n]+)\*\*", re.IGNORECASE)
_MATHS = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_LISTING = re.compile(r"[\s,;|/&*$€£\\()\[\]•-]*(?:(?:and|to)\b[\s$*\\(]*)?")
_UNIT = re.compile(r"[ *$]*(?!(?:or|and|to|maybe|perhaps|possibly)\b)([A-Za-z]+)")
_LONGEST_EXPRESSION = 1000


def gold_answer(text: str) -> str:
    """From a worked solution or a bare answer."""
    if "####" in text and "\n" not in (after := text.rpartition("####")[2].strip()):
        return after
    marks = boxes(text) or announcements(text)
    return marks[-1].text if marks else text.strip()


def is_marked(reply: str) -> bool:
    return bool(boxes(reply) or announcements(reply))


def is_correct(reply: str, gold: str, question: str = "") -> bool:
    if marks := standing(boxes(reply), reply):
        texts = list(dict.fromkeys(mark.text for mark in marks))
        if not all(_same(text, gold, question) for text in texts):
            return len(texts) > 1 and not as_number(gold) and _same(", ".join(texts), gold, question)
        return not _goes_on_to_another(reply, marks[-1], as_number(gold))
    if re.search(r"\\boxed\{[^}]*$", reply[-200:]):  # it was cut in the middle of its answer
        return False
    if expected := as_number(gold):
        given = _given_number(plain(reply), numbers_in(plain(question)))
        return given is not None and given.equals(expected)
    texts = [mark.text for mark in standing(announcements(reply), reply)] or reply.strip().splitlines()[-1:]
    return bool(texts) and all(_same(_expression(text), gold, question) for text in texts)


def _goes_on_to_another(reply: str, box: Mark, expected: Number | None) -> bool:
    if (number := as_number(box.text)) is None or expected is None:
        return False
    before, rest = plain(reply[max(0, box.start - 60) : box.start]), plain(reply[box.end :])
    later = [as_number(mark.text) for mark in announcements(rest)]
    if any(each and not each.equals(number) for each in later):
        return True
    return _is_one_of_several(f"{before} 0{rest}", Number(number.readings, len(before) + 1, len(before) + 2), False)


def _given_number(text: str, in_question: list[Number]) -> Number | None:
    """What it announces; or else, in its last line with a number: what is bold, a result, or the last that is new."""
    marks = [mark for mark in announcements(text) if numbers_in(mark.text) or number_words_in(mark.text)]
    if marks := standing(marks, text):
        picks = [_pick(text, text.rindex(mark.text, mark.start, mark.end), mark.text, None) for mark in marks]
    elif found := numbers_in(text) or number_words_in(text):
        start = text.rfind("\n", 0, found[-1].start) + 1
        picks = [_pick(text, start, text[start:].partition("\n")[0], in_question)]
    else:
        return None
    is_alone = all(pick.equals(picks[-1]) for pick in picks) and not _is_one_of_several(text, picks[-1], True)
    return picks[-1] if is_alone and not _is_in_an_expression(text, picks[-1]) else None


def _pick(text: str, start: int, part: str, in_question: list[Number] | None) -> Number:
    """Without `in_question` the part is an announcement, in which the answer comes first."""
    claim = re.sub(r"\b(?:because|since)\b(?:(?!\. |, so ).)*$", "", part)
    found = numbers_in(claim) or numbers_in(part) or number_words_in(part)
    bold = [match for match in _BOLD.finditer(part) if numbers_in(match[1])]
    if bold and not bold[-1][1].endswith(":"):
        found = [number for number in found if bold[-1].start() < number.start < bold[-1].end()] or found
    if in_question is None:  # but for a reason that follows it
        found = [number for number in found if not re.search(r"[A-Za-z]{3}|\(", part[found[0].end : number.start])]
    results = [number for number in found if part[: number.start].rstrip(" $€£*\\(").endswith("=")]
    if results and not re.search(r"[.!] |\b(?:which|round\w*)\b", part[results[-1].end : found[-1].start]):
        pick = results[-1]
    elif in_question is None:
        pick = found[0]
    else:
        outside = [n for n in found if not re.search(r"\([^()]*[A-Za-z]", part[: n.start].rpartition(")")[2])]
        pick = ([n for n in outside if not any(map(n.equals, in_question))] or outside or found)[-1]
    return Number(pick.readings, start + pick.start, start + pick.end)


def _is_one_of_several(text: str, pick: Number, in_lists: bool) -> bool:
    """Whether a neighbour is offered beside it. The same amount in another unit is no other candidate."""
    found = numbers_in(text)
    neighbours = [n for n in found if n.end <= pick.start][-1:] + [n for n in found if n.start >= pick.end][:1]
    for other in (each for each in neighbours if not each.equals(pick)):
        first, second = sorted([pick, other], key=lambda number: number.start)
        between = text[first.end : second.start]
        units = [match and match[1].lower() for number in (first, second) for match in [_UNIT.match(text, number.end)]]
        is_working = other is second and re.match(r" [x×*/+-] \d", text[other.end : other.end + 4])
        if is_working or (all(units) and units[0] != units[1]):
            continue
        if ALTERNATIVE.search(" ".join(between.split()[-4:])) and not text[second.end :].lstrip().startswith("="):
            return True
        if in_lists and _LISTING.fullmatch(_UNIT.sub("", between, count=1) if all(units) else between):
            return True
    return False


def _is_in_an_expression(text: str, pick: Number) -> bool:
    """As 2 is in "2\\sqrt{3}", "x^2" and "5 + 2"."""
    before, after = text[: pick.start][-20:], text[pick.end : pick.end + 20]
    is_operand = re.search(r"(?:[\^_√]|sqrt)[{(]?$|[\d)] ?[+×] ?$|\d [*/-] $", before)
    return bool(is_operand or re.match(r"\^|√|π| ?\\(?:sqrt|pi)| ?[+×] ?\d| [*/-] \d", after))


def _expression(sentence: str) -> str:
    spans = ["".join(groups) for groups in _MATHS.findall(sentence)] or _BOLD.findall(sentence)
    return ", ".join(spans) if spans else trimmed(sentence).rpartition(" is ")[2]


def _same(answer: str, gold: str, question: str) -> bool:
    expected, given = as_number(gold), as_number(answer.rpartition("=")[2] if answer.count("=") == 1 else answer)
    if expected and given:
        return given.equals(expected) and not ALTERNATIVE.search(answer)
    if _words(answer) == _words(gold):
        return True
    if expected and _bare(answer) in _bare(question):  # "59 + 63" is equal to the answer, and is not one
        return False
    is_text = re.fullmatch(r"[a-z ]{3,}", _words(gold)) and "\\" not in plain(gold)  # or "east" would equal "seat"
    if is_text or _bases(answer) not in (_bases(gold), []) or len(answer) > _LONGEST_EXPRESSION:
        return False
    return _equivalent(gold, answer)


def _equivalent(gold: str, answer: str) -> bool:
    from math_verify import verify

    # Its own time limits are off: the grader's process is ended instead. Its rounding is made too fine to matter.
    return bool(verify(_parse(gold), _parse(answer), float_rounding=12, timeout_seconds=None))


@lru_cache(256)
def _parse(text: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    text = re.sub(r"(?<!\\)\$", "", text).replace("π", r"\pi ")
    text = re.sub(r"(?:√|(?<!\\)sqrt)(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}", text)
    return parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=None)


def _words(text: str) -> str:
    return re.sub(r"^\(([a-z])\)$", r"\1", " ".join(trimmed(plain(text)).lower().split()))


def _bare(text: str) -> str:
    return re.sub(r"[\s${}]", "", plain(text))


def _bases(text: str) -> list[str]:
    """math-verify takes 52_8 for 52, in any base."""
    return re.findall(r"\d_\{?(\d+)", text)
