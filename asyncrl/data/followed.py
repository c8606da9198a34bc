"""The rows of a folder, or of one file, that grows while the run goes on.

Files grow in any order, and are rewritten and deleted, so a position would not name a row for long. Its index is a hash
of its file's name, its text, and how often that text came before in the file.
"""

import hashlib
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from asyncrl.data.lines import Mark
from asyncrl.data.readers import data_files, place_in, read_lines
from asyncrl.data.spool import Spool
from asyncrl.runtime.errors import UserError
from asyncrl.types import Row

log = logging.getLogger(__name__)

_TAIL_BYTES = 256


@dataclass
class _File:
    """How far it has been read. It has only grown if it is the same file, and `tail` still stands before `mark`."""

    path: Path
    stat: os.stat_result
    mark: Mark = field(default_factory=Mark)
    tail: bytes = b""
    repeats: Counter[int] = field(default_factory=Counter)  # of each text before the mark
    indices: set[int] = field(default_factory=set)


@dataclass
class News:
    added: dict[int, tuple[Path, int]] = field(default_factory=dict)
    removed: set[int] = field(default_factory=set)

    def remove(self, indices: set[int]) -> None:
        self.removed |= indices
        for index in indices:
            self.added.pop(index, None)


class Followed:
    def __init__(self, path: Path, typed: bool = True) -> None:
        if not path.exists():
            raise UserError(f"there is no {path}. Make the folder, which may be empty.")
        self._path, self._typed, self._spool = path, typed, Spool()
        self._files: dict[Path, _File] = {}
        self._rows: dict[int, tuple[Path, int]] = {}
        self._news = News()
        self._faults: dict[Path, str] = {}
        self.scan()
        self.take_up()

    @property
    def indices(self) -> Collection[int]:
        return self._rows.keys()

    def where(self, index: int) -> str:
        file, position = self._rows[index]
        return place_in(file, self._spool.number(position))

    def file_of(self, index: int) -> Path:
        return self._rows[index][0]

    def row(self, index: int) -> Row:
        return self._spool.row(self._rows[index][1])

    def scan(self) -> None:
        """Look for changes. It may run in a thread, because the rows stay as they are until `take_up`."""
        try:
            paths = [self._path] if self._path.is_file() else data_files(self._path)
        except OSError as error:
            return self._warn(self._path, f"Cannot read {self._path}: {error.strerror}.")
        for gone in self._files.keys() - set(paths):
            self._news.remove(self._files.pop(gone).indices)
            self._faults.pop(gone, None)
        try:
            for path in paths:
                self._scan_file(path)
            self._spool.flush()
        except OSError as error:
            self._warn(self._path, f"New rows wait: cannot copy them to {tempfile.gettempdir()}: {error.strerror}.")

    def take_up(self) -> News:
        if not self._spool.is_flushed:
            return News()
        news, self._news = self._news, News()
        for index in news.removed:
            self._rows.pop(index, None)
        self._rows |= news.added
        return news

    def _scan_file(self, path: Path) -> None:
        known = self._files.get(path)
        try:
            stat = path.stat()
            if known and _identity(known.stat) == _identity(stat):
                return
            has_grown = known and known.stat.st_ino == stat.st_ino and known.stat.st_size < stat.st_size
            file = known if known and has_grown and _tail(known) == known.tail else _File(path, stat)
        except OSError:  # it has just been moved or deleted
            return
        try:
            self._read_on(file, known.indices if known else set())
        except UserError as error:
            self._warn(path, f"{error} It is read again when it changes.")
        file.stat, self._files[path] = stat, file
        if known and file is not known:
            self._news.remove(known.indices - file.indices)

    def _read_on(self, file: _File, known: Collection[int]) -> None:
        unmarked = Counter[int]()
        for line in read_lines(file.path, file.mark, self._typed):
            text = _hash(os.fsencode(file.path.name), line.identity or line.text)
            repeat = file.repeats[text] + unmarked[text]
            index = _hash(b"%d/%d" % (text, repeat)) if repeat else text
            if index not in known:
                self._news.added[index] = file.path, self._spool.add(line)
            file.indices.add(index)
            if line.following:
                file.mark = Mark(line.following, line.number + 1)
            (file.repeats if line.following else unmarked)[text] += 1
        file.tail = _tail(file)

    def _warn(self, path: Path, fault: str) -> None:
        if self._faults.get(path) != fault:
            self._faults[path] = fault
            log.warning("%s", fault)


def _tail(file: _File) -> bytes:
    size = min(_TAIL_BYTES, file.mark.offset)
    try:
        with file.path.open("rb") as source:
            return os.pread(source.fileno(), size, file.mark.offset - size)
    except OSError:
        return b""


def _identity(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _hash(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"\0".join(parts), digest_size=8).digest()) >> 1
