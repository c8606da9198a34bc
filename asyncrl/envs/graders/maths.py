"""Finding a reply's final answer, and comparing it with the right one.

Which number a reply is taken to give never depends on the right one, so no reply gains from naming more.
"""

import logging
import re
from functools import lru_cache
from typing import Any

from asyncrl.envs.graders.marks import ALTERNATIVE, RETRACTION, Mark, announcements, boxes, standing
from asyncrl.envs.graders.numbers import SCALES, Number, as_number, number_words_in, numbers_in, plain, trimmed

_BOLD = re.compile(r"\*\*(?!\s|step\b|\d+[.)]\*\* \w)([^*\n]+)\*\*", re.IGNORECASE)
_MATHS = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_LISTING = re.compile(r"[\s,;/&*$€£\\()\[\]•-]*(?:(?:and|to)\b[\s$*\\(]*)?")
_UNIT = re.compile(r"[ *$]*(?!(?:or|and|to|maybe|perhaps|possibly)\b)([A-Za-z]+)")
_DENIED = re.compile(r"(?:\bnot|n't|(?:^|\bis |\bbe )(?:more|less|greater|fewer) than)[ *$]*$")
_REASON = re.compile(r"\(|[,;] |\b(?:because|since|as|which|so)\b")
_TIME = re.compile(r"(\d{1,2}:\d\d)(?!\d) ?(?:([ap])\.? ?m\b\.?)?")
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
    """A question that speaks of millions may want its answer counted in them."""
    scales = "|".join(scale for scale in SCALES if scale in question.lower())
    unscaled = re.sub(rf"\b(?:{scales})\b", "", reply) if scales else reply
    return any(_is_correct(text, gold, question) for text in dict.fromkeys([reply, unscaled]))


def _is_correct(reply: str, gold: str, question: str) -> bool:
    if marks := standing(boxes(reply), reply):
        texts = list(dict.fromkeys(mark.text for mark in marks))
        if not all(_same(text, gold, question) for text in texts):
            return len(texts) > 1 and not as_number(gold) and _same(", ".join(texts), gold, question)
        return not _goes_on_to_another(reply, marks[-1], as_number(gold))
    if re.search(r"\\boxed\{[^}]*$", reply[-200:]):  # it was cut in the middle of its answer
        return False
    if expected := as_number(gold):
        given = _given_number(plain(reply), plain(question))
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


def _given_number(text: str, question: str) -> Number | None:
    """What it announces; or else, in its last line with a number: what is bold, a result, or the last that is new."""
    text = re.sub(r"(?<=\d )([a-z]{1,6}) ?\^\{?[23]\}?|^\W*[Cc]onfidence\b.*", r"\1", text, flags=re.MULTILINE)
    marks = standing([mark for mark in announcements(text) if _asserted(mark.text)], text)
    if marks and (retraction := RETRACTION.search(text, marks[-1].end)) and numbers_in(text[retraction.end() :]):
        text, marks = text[retraction.end() :], []
    if marks:
        picks = [_pick(text, text.rindex(mark.text, mark.start, mark.end), mark.text, None) for mark in marks]
    elif found := _asserted(text):
        start = text.rfind("\n", 0, found[-1].start) + 1
        picks = [_pick(text, start, text[start:].partition("\n")[0], question)]
    else:
        return None
    is_alone = all(pick.equals(picks[-1]) for pick in picks) and not _is_one_of_several(text, picks[-1], True)
    return picks[-1] if is_alone and not _is_in_an_expression(text, picks[-1]) else None


def _asserted(text: str) -> list[Number]:
    found = numbers_in(text) or number_words_in(text)
    return [number for number in found if not _DENIED.search(text[max(0, number.start - 24) : number.start])]


def _pick(text: str, start: int, part: str, question: str | None) -> Number:
    """Without a question the part is an announcement, in which the answer comes before its reason."""
    found = _asserted(re.sub(r"\b(?:because|since)\b(?:(?!\. |, so ).)*$", "", part)) or _asserted(part)
    if question is None:
        found = [number for number in found if not _REASON.search(part[found[0].end : number.start])]
    else:  # not an aside in brackets; and a question about money has its answer in money
        found = [n for n in found if not re.search(r"\([^()]*[A-Za-z]", part[: n.start].rpartition(")")[2])] or found
        if "how much" in question.lower() and "$" in question and "=" not in part:
            found = [number for number in found if part[: number.start].endswith("$")] or found
    bold = [match for match in _BOLD.finditer(part) if not match[1].endswith(":")]
    found = [number for number in found if any(each.start() < number.start < each.end() for each in bold)] or found
    results = [number for number in found if part[: number.start].rstrip(" $€£*\\(").endswith("=")]
    if results and not re.search(r"[.!] |\b(?:which|round\w*)\b", part[results[-1].end : found[-1].start]):
        pick = results[-1]
    elif question is None:
        pick = found[0]
    else:
        given = numbers_in(question)
        pick = ([number for number in found if not any(map(number.equals, given))] or found)[-1]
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
        is_aside = between.rstrip(" $").endswith("(or") and any(units[1:])
        if is_working or is_aside or (all(units) and units[0] != units[1]):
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
    if time := _TIME.fullmatch(_words(gold)):
        times = [(clock.lstrip("0"), time[2] and (half or time[2])) for clock, half in _TIME.findall(_words(answer))]
        return times == [(time[1].lstrip("0"), time[2])]
    if expected and (ALTERNATIVE.search(answer) or re.search(r"\\text\w*\s?\{[^}]*\d", answer)):
        return False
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
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    text = re.sub(r"(?<!\\)\$", "", text).replace("π", r"\pi ")
    text = re.sub(r"(?:√|(?<!\\)sqrt)(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}", text)
    text = re.sub(r"(?<=[\w})]) ?(?:\\[ ,])?\\(?:text|mbox|mathrm)\{[A-Za-z /.]+\}(?:\^\{?[23]\}?)?$", "", text.strip())
    # It would take the letter in "5t" for a unit.
    reading = LatexNormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
    targets = [LatexExtractionConfig(normalization_config=reading)]
    return parse(f"\\boxed{{{text}}}", targets, extraction_mode="first_match", parsing_timeout=None)


def _words(text: str) -> str:
    return re.sub(r"^\(([a-z])\)$", r"\1", " ".join(trimmed(plain(text)).lower().split()))


def _bare(text: str) -> str:
    return re.sub(r"[\s${}]", "", plain(text))


def _bases(text: str) -> list[str]:
    """math-verify takes 52_8 for 52, in any base."""
    return re.findall(r"\d_\{?(\d+)", text)
