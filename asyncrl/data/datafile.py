"""A data set that is read once, from a file or a folder."""

import bisect
import tempfile
from collections.abc import Sequence
from pathlib import Path

from asyncrl.data.readers import FileReader, data_files, row_location, warn_if_guessed
from asyncrl.data.row_store import RowStore
from asyncrl.runtime.errors import UserError
from asyncrl.types import Row


class DataFile:
    """The rows of a file, or of a folder's files in order of name, as they were when it was opened.

    A row's index is its position. If `files` is given, those are read in place of `path`. Unless `typed` is set, a
    table's cells stay text.
    """

    def __init__(self, path: Path, files: Sequence[Path] = (), typed: bool = True) -> None:
        self.encodings: dict[Path, str] = {}
        """The codec of each text file."""
        self._store = RowStore()
        self._first_indices: list[int] = []
        try:
            self._files = files or (data_files(path) if path.is_dir() else [path])
            for file in self._files:
                self._add_file(file, typed)
            self._store.flush()
        except OSError as error:
            raise UserError(f"cannot copy {path} to {tempfile.gettempdir()}: {error.strerror}.") from None
        if not self._store:
            raise UserError(f"{path} has no rows. {_advice_for_no_rows(path, typed)}")
        self.indices = range(len(self._store))

    def where(self, index: int) -> str:
        """Returns the row's file and line, for messages."""
        return row_location(self.file_of(index), self._store.line_number(index))

    def file_of(self, index: int) -> Path:
        return self._files[bisect.bisect_right(self._first_indices, index) - 1]

    def row(self, index: int) -> Row:
        """Returns the parsed row, or raises `ProblemError`."""
        return self._store.row(index)

    def _add_file(self, file: Path, typed: bool) -> None:
        self._first_indices.append(len(self._store))
        reader = FileReader(file, typed=typed)
        for row in reader:
            self._store.add(row)
        if reader.encoding:
            self.encodings[file] = reader.encoding
            warn_if_guessed(file, reader.encoding)


def _advice_for_no_rows(path: Path, typed: bool) -> str:
    if not path.is_dir():
        return "Put one on each line, below a header if it is a table."
    if typed:  # The stages, which read cells as text, cannot follow a folder.
        return "Put data files in it, or set follow."
    return "Put data files in it."
