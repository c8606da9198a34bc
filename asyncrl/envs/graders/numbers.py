"""Numbers as people and models write them, read exactly."""

import re
from dataclasses import dataclass
from fractions import Fraction

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![\w)])-[$€£¥₹]?)?  # only where it cannot be a subtraction or a range
    (?:(?<![\d.])(?P<whole>\d+)[ ](?=\d+/\d))?
    (?P<digits>{_DIGITS})
    (?:/(?P<below>{_DIGITS})|(?:[eE]|[ ]?[*x×][ ]?10\^)\{{?(?P<power>[-+]?\d{{1,3}})(?!\d)\}}?)?
    (?P<scale>[ ]?%|k\b|[ ]percent\b|[ ](?:{"|".join(SCALES)})\b)?""",
    re.VERBOSE | re.ASCII,
)
_LATEX = [
    (r"\{,\}|,\\! ?|(?<=\d)(?:\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"[\u2212\u2013]|\b[Nn]egative (?=\d)", "-"),
    (r"(?<=\d) (?=0\d\d(?!\d))", ","),
    (r"(?<=\d) and a half\b| ?½|\b[Oo]ne[ -]half\b", " 1/2"),
    (r" ?¼", " 1/4"),
    (r" ?¾", " 3/4"),
    (r"(?<=\d) dollars? and (\d\d) cents", r".\1 dollars"),
    ("²", "^2"),
    ("³", "^3"),
    (r"\\([$%])", r"\1"),
    (r"\^\s?\{?\\circ\}?|°", " degrees"),
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox)\s?\{([^{}]*)\}", r" \1 "),
    (r"\\[dt]?frac\s?(?:\{(-?[\d.,]+)\}|(\d))\s?(?:\{([\d.,]+)\}|(\d))", r" \1\2/\3\4"),
    (r"\\times|\\cdot", "*"),
    (r"\\left|\\right|\\displaystyle|\\!", ""),
    (r"\\[,;: ]|\\q?quad|~", " "),
    (r"[ \t]+", " "),
    (r"(?<![\w)] )(?<![\w)])- (?=\d)(?<!\n- )(?<!^- )", "-"),  # a sign, and not a subtraction or a bullet
]
_WORDS = re.split(
    " ",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty",
)


@dataclass(frozen=True)
class Number:
    """`readings` has two for a percentage: 25 and 0.25."""

    readings: frozenset[Fraction]
    start: int
    end: int

    def equals(self, other: "Number") -> bool:
        return not self.readings.isdisjoint(other.readings)


def plain(text: str) -> str:
    """Without the LaTeX that only dresses numbers."""
    text = re.sub(r"-\s?(\\[dt]?frac\s?\{)(?=\d)", r"\1-", text) if text.lstrip(" $").startswith("-") else text
    for pattern, replacement in _LATEX:
        text = re.sub(pattern, replacement, text)
    return text


def trimmed(text: str) -> str:
    return text.rstrip(" \n$*.").lstrip(" \n$*")


def numbers_in(text: str) -> list[Number]:
    """Of plain text."""
    return [Number(_readings(match), *match.span()) for match in _NUMBER.finditer(text)]


def number_words_in(text: str) -> list[Number]:
    matches = re.finditer(rf"(?<![\w-])({'|'.join(_WORDS)})(?![\w-]| hundred| thousand)", text.lower())
    return [Number(frozenset([Fraction(_WORDS.index(match[1]))]), *match.span()) for match in matches]


def last_number(text: str) -> Fraction | None:
    """As it is written, whatever its scale."""
    matches = list(_NUMBER.finditer(plain(text)))
    return _value(matches[-1]) if matches else None


def as_number(text: str) -> Number | None:
    """If the text is one number, with at most a name before it and a currency or a unit."""
    has_unit = re.search(r"\\(?:text|mathrm|mbox)", text)
    text = re.sub(r"^[A-Za-z]\w* ?= ?", "", trimmed(plain(text)))
    if len(found := numbers_in(text)) == 0 or text[: found[0].start].strip(" $€£¥₹+"):
        return None
    unit = text[found[0].end :].strip(" $*.€£")
    is_unit = re.fullmatch(r"[A-Za-z][A-Za-z /.]*(?:\^\{?[23]\}?)?", unit) and (
        has_unit or (text[found[0].end] == " " and len(unit) > 1 and unit not in ("pi", "xy"))
    )
    return found[0] if not unit or is_unit else None


def _readings(match: re.Match[str]) -> frozenset[Fraction]:
    if (value := _value(match)) is None:
        return frozenset()
    if (scale := (match["scale"] or "").strip()) in ("%", "percent"):
        return frozenset([value, value / 100])
    return frozenset([value * (SCALES | {"k": 1000}).get(scale, 1)])


def _value(match: re.Match[str]) -> Fraction | None:
    try:
        value = Fraction(match["digits"].replace(",", "")) / Fraction((match["below"] or "1").replace(",", ""))
        value = (value + int(match["whole"] or 0)) * Fraction(10) ** int(match["power"] or 0)
    except (ZeroDivisionError, ValueError):  # more digits than Python converts
        return None
    return -value if match["minus"] else value
