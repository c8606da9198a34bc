"""The one console, which logs and the live display share so that neither tears the other."""

import logging
import re

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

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
