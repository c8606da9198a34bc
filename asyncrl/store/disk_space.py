"""Telling that a disk is full, and that it no longer is."""

import errno
import os
import sqlite3
import tempfile
from pathlib import Path

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# SQLite reports a quota, and a full disk that it finds only when it syncs, as a failed write.
_FULL_TO_SQLITE = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_FSYNC}


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) in _FULL_TO_SQLITE
    return isinstance(error, OSError) and error.errno in _FULL


def has_space(folder: Path, size: int) -> bool:
    """By trying, because the free space that a file system states leaves out quotas."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            os.fsync(file.fileno())
    except OSError:
        return False
    return True
