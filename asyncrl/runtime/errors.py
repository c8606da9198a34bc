"""The errors that a user can fix, and helpers that put errors into words."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


class UserError(Exception):
    """An error that the user can fix. It is shown without a traceback, so its message names the cause and the fix."""


class ProblemError(UserError):
    """An error in one problem, which no retry can cure. The problem is counted as failed and is not tried again."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the entry of `known` nearest to `word`, or lists them all if none is near."""
    known = sorted(known)
    if nearest := difflib.get_close_matches(word.lower(), known, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(known)}."


def counted(count: int, noun: str) -> str:
    """Returns "1 problem" or "2 problems"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_cause(error: BaseException) -> BaseException:
    """Unwraps nested exception groups, and returns the error that made a task group fail."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, at most 200 characters, or its type's name if it has none."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0][:200]


def shortened(text: str, max_length: int) -> str:
    """Returns `text`, with its middle cut out if it is longer than `max_length`."""
    if len(text) <= max_length:
        return text
    head = text[: max_length // 2]
    tail = text[-max_length // 2 :]
    return f"{head}\n[...]\n{tail}"


def as_ordinary(error: BaseException) -> Exception:
    """Returns a `RuntimeError` with the traceback of `error`.

    Use it when the user's code raises something that asyncio treats specially, such as `SystemExit`, `CancelledError`
    or `StopIteration`.
    """
    return RuntimeError(f"{error!r} was raised").with_traceback(error.__traceback__)


def describe(error: BaseException) -> str:
    """Returns a `UserError`'s message, or for any other error a traceback that starts at the user's own code."""
    error = first_cause(error)
    if isinstance(error, UserError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    user_frames = [index for index, frame in enumerate(report.stack) if not is_plumbing(Path(frame.filename))]
    if user_frames:
        del report.stack[: user_frames[0]]
    elif isinstance(error, SyntaxError):  # It names the user's file and line itself.
        report.stack.clear()
    return "".join(report.format()).rstrip()


def is_plumbing(file: Path) -> bool:
    """Returns whether a file belongs to asyncrl, or to the parts of Python through which it calls the user's code."""
    return (
        file.parent.name in ("asyncio", "futures", "importlib")
        or file.name.startswith(("<frozen", "contextlib"))
        or file.is_relative_to(_PACKAGE)
    )
