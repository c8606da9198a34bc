"""The rows of a file, or of a folder's files in the order of their names, as they were when it was opened."""

import bisect
import tempfile
from collections.abc import Sequence
from pathlib import Path

from asyncrl.data.readers import data_files, place_in, read_lines
from asyncrl.data.spool import Spool
from asyncrl.runtime.errors import UserError
from asyncrl.types import Row


class DataFile:
    """A row's index is its position."""

    def __init__(self, path: Path, files: Sequence[Path] = (), typed: bool = True) -> None:
        """With `files`, only those. Unless `typed`, a table's cells stay text."""
        self._spool, self._firsts = Spool(), list[int]()
        try:
            self._files = files or (data_files(path) if path.is_dir() else [path])
            for file in self._files:
                self._firsts.append(len(self._spool))
                for line in read_lines(file, typed=typed):
                    self._spool.add(line)
            self._spool.flush()
        except OSError as error:
            raise UserError(f"cannot copy {path} to {tempfile.gettempdir()}: {error.strerror}.") from None
        if not self._spool:
            advice = (
                "Put data files in it" + ", or set follow" * typed
                if path.is_dir()
                else "Put one on each line, below a header if it is a table"
            )
            raise UserError(f"{path} has no rows. {advice}.")
        self.indices = range(len(self._spool))

    def where(self, index: int) -> str:
        return place_in(self.file_of(index), self._spool.number(index))

    def file_of(self, index: int) -> Path:
        return self._files[bisect.bisect_right(self._firsts, index) - 1]

    def row(self, index: int) -> Row:
        return self._spool.row(index)
