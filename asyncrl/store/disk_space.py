"""Detects that a disk is full, and that it has space again."""

import errno
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asyncrl.runtime.errors import first_cause

_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# SQLite reports a quota, and a full disk that it finds only when it syncs, as a failed write.
_FULL_SQLITE_CODES = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_FSYNC}


def is_disk_full(error: BaseException) -> bool:
    """Returns whether the error comes from a full disk, an exceeded quota or a limit on a file's size."""
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) in _FULL_SQLITE_CODES
    return isinstance(error, OSError) and error.errno in _FULL_ERRNOS


@contextmanager
def revealing_full_disk(folder: Path) -> Iterator[None]:
    """Raises the system's own error if SQLite cannot create a file for lack of space. SQLite's gives no cause."""
    try:
        yield
    except Exception as error:
        if getattr(first_cause(error), "sqlite_errorcode", None) == sqlite3.SQLITE_CANTOPEN:
            try:
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as cause:
                if is_disk_full(cause):
                    raise
        raise


def has_space(folder: Path, size: int) -> bool:
    """Returns whether `size` bytes can be allocated. It tries, because a file system's free space ignores quotas."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            os.fsync(file.fileno())
    except OSError:
        return False
    return True
