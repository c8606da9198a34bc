"""The `Principles` setting: rules in plain words for a judge or a critic, given as a list or as a file."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from asyncrl.config.section import Text
from asyncrl.runtime.encoding import text_encoding

_BULLET = re.compile(r"(?m)^[ \t]*(?:[-*•]|\d+[.)])[ \t]+")
_UNINDENTED_PARAGRAPH = re.compile(r"\n\s*\n(?=\S)")


def _read_file(value: Any) -> Any:
    """Replaces a path with the principles in that file.

    The file is read with the config, so that the workers and the run's saved config get its content.
    """
    if not isinstance(value, str):
        return value
    try:
        data = Path(value).read_bytes()
        text = data.decode(text_encoding(data))
        is_json = text.lstrip().startswith(("[", "{"))
        principles = json.loads(text) if is_json else _split_text(text)
    except OSError as error:
        raise ValueError(f"cannot read it ({error.strerror}). Name a file, or write a list") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"it cannot be read as text ({error.reason}). Save it as UTF-8") from None
    except ValueError:
        raise ValueError("it starts like JSON, and is not valid JSON. Mend it, or write one on each line") from None
    if not (principles and isinstance(principles, list)):
        raise ValueError("it holds no principles. Write one on each line, or a JSON list of them")
    return principles


def _split_text(text: str) -> list[str]:
    """Returns the items of a bulleted or numbered list without the prose around it, or else each line."""
    text = "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("#"))
    items = [_UNINDENTED_PARAGRAPH.split(item)[0] for item in _BULLET.split(text)[1:]]
    if not items:
        items = text.split("\n")
    return [" ".join(item.split()) for item in items if item.strip()]


Principles = Annotated[list[Text], BeforeValidator(_read_file)]
