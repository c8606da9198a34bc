"""A reply's thinking, apart from its answer."""

import re

OPEN, CLOSE = "<think>", "</think>"


def split_reasoning(text: str, is_open: bool = False) -> tuple[str, str | None]:
    """The answer, and any thinking before it. Thinking that never closes has given no answer."""
    if not (is_open or text.lstrip().startswith(OPEN) or CLOSE in text):
        return text, None
    reasoning, _, answer = text.partition(CLOSE)
    answer = re.sub(r"^\s*\n|^ (?! )", "", answer)  # code keeps its indent
    return answer, reasoning.strip().removeprefix(OPEN).strip()
