"""Principles in words, given as a list or as a file."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from asyncrl.config.section import Text
from asyncrl.runtime.files import text_encoding


def _read(value: Any) -> Any:
    """A file is read when the config is, so workers and the run's record have its content."""
    if not isinstance(value, str):
        return value
    try:
        data = Path(value).read_bytes()
        text = data.decode(text_encoding(data))
        found = json.loads(text) if text.lstrip().startswith(("[", "{")) else _items(text)
    except OSError as error:
        raise ValueError(f"cannot read it ({error.strerror}). Name a file, or write a list") from None
    except ValueError:
        raise ValueError("it is neither UTF-8 text nor valid JSON") from None
    if not (found and isinstance(found, list)):
        raise ValueError("it holds no principles. Write one on each line, or a JSON list of them")
    return found


def _items(text: str) -> list[str]:
    """A line each. Where there are bullets or numbers, their items, without the text around the list."""
    bullet = re.compile(r"(?m)^[ \t]*(?:[-*•]|\d+[.)])[ \t]+")
    text = "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("#"))
    items = [re.split(r"\n\s*\n(?=\S)", item)[0] for item in bullet.split(text)[1:]] or text.split("\n")
    return [" ".join(item.split()) for item in items if item.strip()]


Principles = Annotated[list[Text], BeforeValidator(_read)]
