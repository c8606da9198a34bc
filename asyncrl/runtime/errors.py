"""Faults that the user can mend, and how they are put into words."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


class UserError(Exception):
    """Shown without a traceback, so its message names the cause and the fix."""


class ProblemError(UserError):
    """This problem can never be played. It is counted as failed and not tried again."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or all of them."""
    known = sorted(known)
    if nearest := difflib.get_close_matches(word.lower(), known, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(known)}."


def first_cause(error: BaseException) -> BaseException:
    """The error that brought a task group down."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"


def as_ordinary(error: BaseException) -> Exception:
    """In place of an exception that asyncio gives a meaning of its own."""
    return RuntimeError(f"{error!r} was raised").with_traceback(error.__traceback__)


def describe(error: BaseException) -> str:
    """A `UserError`'s message, or else a traceback that starts where the user's own code does."""
    error = first_cause(error)
    if isinstance(error, UserError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    theirs = [i for i, frame in enumerate(report.stack) if not is_plumbing(Path(frame.filename))]
    if theirs or isinstance(error, SyntaxError):
        del report.stack[: theirs[0] if theirs else None]
    return "".join(report.format()).rstrip()


def is_plumbing(file: Path) -> bool:
    in_runtime = file.parent.name in ("asyncio", "futures", "importlib") or file.name.startswith(
        ("<frozen", "contextlib")
    )
    return in_runtime or file.is_relative_to(_PACKAGE)
