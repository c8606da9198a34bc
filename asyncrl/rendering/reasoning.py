"""Separates a reply's reasoning from its answer."""

import re

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"


def split_reasoning(text: str, is_open: bool = False) -> tuple[str, str | None]:
    """Returns the answer, and any reasoning before it. If the reasoning is never closed, the answer is empty.

    `is_open` says that the prompt has already opened the reasoning.
    """
    if not (is_open or text.lstrip().startswith(THINK_OPEN) or THINK_CLOSE in text):
        return text, None
    reasoning, _, answer = text.partition(THINK_CLOSE)
    answer = re.sub(r"^\s*\n|^ (?! )", "", answer)  # This keeps the indentation of code.
    return answer, reasoning.strip().removeprefix(THINK_OPEN).strip()
