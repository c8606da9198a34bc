"""The one console, which logs and the live display share so that neither tears the other."""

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
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a model or a data file cannot move the cursor, change the colours or turn a line round."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_json() -> bool:
    """In the environment, so that the processes that `train` starts follow it."""
    return os.environ.get(JSON_LOGS, "").lower() in ("1", "true", "yes", "on")


def say(text: str = "", style: str | None = None, level: str = "info", **fields: Any) -> None:
    """`fields` are added to a line of JSON."""
    if is_json():
        if text.strip():
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            line = json.dumps({"time": time, "level": level, "message": text.strip(), **fields})
            print(line, file=sys.stderr if level == "error" else sys.stdout, flush=True)
    elif level == "error":
        print(printable(f"error: {text}"), file=sys.stderr)
    else:
        console.print(printable("warning: " * (level == "warning") + text), style=style)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(self.format(record), "yellow", "warning")
        else:
            say(self.format(record), "dim")


def start_logging() -> None:
    logger = logging.getLogger("asyncrl")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
