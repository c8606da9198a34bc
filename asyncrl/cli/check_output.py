"""The lines that `asyncrl check` prints alike for every kind of config."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import say

SHOWN_CHARACTERS = 1000


def show_model(name: str, files: ModelFiles) -> None:
    say(f"Model {name}: {files.config.model_type}, with a context of {files.context} tokens.")


def show_encodings(encodings: Mapping[Path, str]) -> None:
    """Prints each data file's encoding. One that is not Unicode is a guess, which only the user can confirm."""
    for path, encoding in encodings.items():
        say(f"  {path} is read as {encoding}.")


def show_warning(text: str) -> None:
    say(f"  warning: {text}", "yellow")


def quoted(text: str) -> str:
    """Returns the text with a bar before each line, even an empty one."""
    return textwrap.indent(text, "    | ", lambda line: True)


def verdict(reservations: Sequence[str]) -> str:
    """Returns the check's last line."""
    if reservations:
        return f"The config is valid, but {', and '.join(reservations)}."
    return "The config is valid."


def verdict_on_rows(skipped: int) -> str:
    """Returns the last line for a config whose only possible fault is rows that cannot be used."""
    return verdict([f"{skipped} rows would be skipped"] if skipped else [])
