"""Decides whether an extracted maths answer equals the gold one: as a number, as text, as a time or symbolically."""

import logging
import re
from functools import lru_cache
from typing import Any

from asyncrl.envs.graders.answer_spans import ALTERNATIVE
from asyncrl.envs.graders.numbers import parse_number, strip_markup, to_plain_text

_MAX_EXPRESSION_LENGTH = 1000

# A time of day in lower case, such as "4:30" or "4:30 p.m.". The groups are the clock time, and "a" or "p".
_TIME = re.compile(r"(\d{1,2}:\d\d)(?!\d) ?(?:([ap])\.? ?m\b\.?)?")
# A digit inside \text{...}, where a second answer can hide.
_DIGIT_IN_TEXT_COMMAND = re.compile(r"\\text\w*\s?\{[^}]*\d")
# Three or more lower-case letters and spaces, which are a word and not a product of variables.
_WORDS = re.compile(r"[a-z ]{3,}")
# A whole text such as "(c)", which names a choice.
_BRACKETED_LETTER = re.compile(r"^\(([a-z])\)$")
# Spaces, dollar signs and braces.
_LAYOUT = re.compile(r"[\s${}]")
# The base of a number such as 52_8 or 52_{8}.
_BASE = re.compile(r"\d_\{?(\d+)")

# A dollar sign that opens or closes maths, unlike "\$".
_MATHS_DELIMITER = re.compile(r"(?<!\\)\$")
# A square root that is not in LaTeX, such as "√2" or "sqrt(x+1)". One of the two groups is its argument.
_PLAIN_ROOT = re.compile(r"(?:√|(?<!\\)sqrt)(?:\(([^()]*)\)|(\w+))")
# A unit at the end of an expression, such as " \text{ cm}^2".
_TRAILING_UNIT = re.compile(r"(?<=[\w})]) ?(?:\\[ ,])?\\(?:text|mbox|mathrm)\{[A-Za-z /.]+\}(?:\^\{?[23]\}?)?$")


def is_equivalent(answer: str, gold: str, question: str) -> bool:
    """Returns whether the answer means the same as the gold one. math-verify is the last resort."""
    gold_number = parse_number(gold)
    right_side = answer.rpartition("=")[2] if answer.count("=") == 1 else answer
    answer_number = parse_number(right_side)
    if gold_number and answer_number:
        return answer_number.equals(gold_number) and not ALTERNATIVE.search(answer)
    answer_text = _normalize_text(answer)
    gold_text = _normalize_text(gold)
    if answer_text == gold_text:
        return True
    if gold_time := _TIME.fullmatch(gold_text):
        return _is_same_time(answer_text, gold_time)
    if gold_number:
        if ALTERNATIVE.search(answer) or _DIGIT_IN_TEXT_COMMAND.search(answer):
            return False
        if _without_layout(answer) in _without_layout(question):  # "59 + 63" equals the answer, but is the question.
            return False
    if _WORDS.fullmatch(gold_text) and "\\" not in to_plain_text(gold):  # As products, "east" would equal "seat".
        return False
    answer_bases = _BASE.findall(answer)
    if answer_bases and answer_bases != _BASE.findall(gold):  # math-verify reads 52_8 as 52, whatever the base.
        return False
    return len(answer) <= _MAX_EXPRESSION_LENGTH and _is_symbolically_equal(answer, gold)


def _is_same_time(answer_text: str, gold_time: re.Match[str]) -> bool:
    """Returns whether the answer names only the gold time. "a.m." and "p.m." are compared if both have one."""
    times = _TIME.findall(answer_text)
    if len(times) != 1:
        return False
    clock, half_of_day = times[0]
    gold_clock, gold_half_of_day = gold_time.groups()
    if half_of_day and gold_half_of_day and half_of_day != gold_half_of_day:
        return False
    return bool(clock.lstrip("0") == gold_clock.lstrip("0"))


def _is_symbolically_equal(answer: str, gold: str) -> bool:
    from math_verify import verify

    # Its timeouts are off, because the grader's process is killed instead. Its rounding is made too fine to matter.
    return bool(verify(_parse_expression(gold), _parse_expression(answer), float_rounding=12, timeout_seconds=None))


@lru_cache(256)
def _parse_expression(text: str) -> Any:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    text = _MATHS_DELIMITER.sub("", text).replace("π", r"\pi ")
    text = _PLAIN_ROOT.sub(r"\\sqrt{\1\2}", text)
    text = _TRAILING_UNIT.sub("", text.strip())
    # With units=True it would take the letter in "5t" for a unit.
    normalization = LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
    )
    targets = [LatexExtractionConfig(normalization_config=normalization)]
    return parse(f"\\boxed{{{text}}}", targets, extraction_mode="first_match", parsing_timeout=None)


def _normalize_text(text: str) -> str:
    words = strip_markup(to_plain_text(text)).lower().split()
    return _BRACKETED_LETTER.sub(r"\1", " ".join(words))


def _without_layout(text: str) -> str:
    return _LAYOUT.sub("", to_plain_text(text))
