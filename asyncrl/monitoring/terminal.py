"""The one console, which logs and the live display share so that neither tears the other."""

import logging
import re
import sys
from contextlib import suppress
from typing import IO, Any, cast

from rich.console import Console


class _Output:
    """Standard output. Losing it, to a full disk or a closed pipe, ends no run."""

    def write(self, text: str) -> None:
        with suppress(OSError):
            sys.stdout.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stdout.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)


console = Console(file=cast(IO[str], _Output()), markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a model or a data file cannot move the cursor or change the colours."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str = "", style: str | None = None) -> None:
    console.print(printable(text), style=style)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"warning: {self.format(record)}", "yellow")
        else:
            say(self.format(record), "dim")


def start_logging() -> None:
    logger = logging.getLogger("asyncrl")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
