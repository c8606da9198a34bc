"""Prints messages and logs, as text or as lines of JSON.

Logs and the live progress line share one console, so that neither overwrites the other.
"""

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime
from typing import Any

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

JSON_LOGS = "ASYNCRL_JSON_LOGS"
"""Turns on JSON logs. It is an environment variable so that the processes that `train` starts inherit it."""

_UNPRINTABLE = re.compile(
    r"["
    r"\x00-\x08\x0b-\x1f\x7f-\x9f"  # control characters, except for tab and newline
    r"\u202a-\u202e\u2066-\u2069"  # controls of the text's direction
    r"\ud800-\udfff"  # lone surrogates, which UTF-8 cannot encode
    r"]"
)


def printable(text: str) -> str:
    """Escapes the characters with which a model or a data file could move the cursor, set colours or reverse a line."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def uses_json_logs() -> bool:
    return os.environ.get(JSON_LOGS, "").lower() in ("1", "true", "yes", "on")


def say(text: str = "", style: str | None = None, level: str = "info", **fields: Any) -> None:
    """Prints a message: to stderr if its level is "error", and otherwise to stdout.

    `style` is a rich style, and applies only to text. `fields` appear only in JSON logs.
    """
    if uses_json_logs():
        _print_json(text.strip(), level, fields)
    elif level == "error":
        print(printable(f"error: {text}"), file=sys.stderr)
    elif level == "warning":
        console.print(printable(f"warning: {text}"), style=style)
    else:
        console.print(printable(text), style=style)


def start_logging() -> None:
    """Sends asyncrl's log records through `say`, and to no other handler."""
    logger = logging.getLogger("asyncrl")
    logger.handlers = [_ConsoleHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def _print_json(message: str, level: str, fields: dict[str, Any]) -> None:
    if not message:
        return
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    line = json.dumps({"time": time, "level": level, "message": message, **fields})
    stream = sys.stderr if level == "error" else sys.stdout
    print(line, file=stream, flush=True)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(self.format(record), style="yellow", level="warning")
        else:
            say(self.format(record), style="dim")
