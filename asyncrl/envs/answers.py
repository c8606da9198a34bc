"""Finding the final answer in a reply, and comparing it with the right one."""

import re
from fractions import Fraction

# A minus counts as a sign only where it cannot be a subtraction or a range.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_ANNOUNCED = re.compile(r"(?:####|answer is:?|answer:)[\s*]*(.+)", re.IGNORECASE)
_WRAPPING = re.compile(r"\\(?:text|mathrm|left|right|[,!;$%()\[\]])|[\s$%*]")


def last_number(text: str) -> Fraction | None:
    numbers = _NUMBER.findall(_plain(text))
    return _value(numbers[-1]) if numbers else None


def gold_answer(text: str) -> str:
    """From a worked solution or a bare answer."""
    return (text.rpartition("####")[2] if "####" in text else _last_box(text) or text).strip()


def is_correct(reply: str, gold: str) -> bool:
    """The reply's answer is its last box, or else what it last announces, or else its last number."""
    box, announced = _last_box(reply), _ANNOUNCED.findall(reply)
    expected = _value(_bare(gold))
    if expected is None:
        return _bare(box or (announced[-1] if announced else reply)) == _bare(gold)
    if box is not None:
        return _value(_bare(re.sub(r"\\text\{[A-Za-z .]*\}", "", box).rpartition("=")[2])) == expected
    if announced and (numbers := _NUMBER.findall(_plain(announced[-1].rpartition("=")[2]))):
        return _value(numbers[0]) == expected
    return last_number(reply) == expected


def _last_box(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:end]
    return None


def _plain(text: str) -> str:
    return _FRACTION.sub(r"\1/\2", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))


def _bare(text: str) -> str:
    return _WRAPPING.sub("", _plain(text)).removesuffix(".")


def _value(text: str) -> Fraction | None:
    if not _NUMBER.fullmatch(text):
        return None
    numerator, _, denominator = re.sub("[,$]", "", text).partition("/")
    try:
        return Fraction(numerator) / int(denominator or 1)
    except (ZeroDivisionError, ValueError):  # more digits than Python converts
        return None
