"""Replaces a file or a folder so that a crash leaves either the old one or the new one."""

import os
import shutil
from pathlib import Path


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Writes a file so that a crash or a full disk leaves either all of its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Makes the names in a folder outlast a loss of power."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def replace_folder(path: Path, new: Path, old: Path) -> None:
    """Moves the folder `new` to `path`. One that is there already is called `old` meanwhile, and is then deleted."""
    shutil.rmtree(old, ignore_errors=True)
    if path.exists():
        path.rename(old)
    new.rename(path)
    sync_folder(path.parent)
    shutil.rmtree(old, ignore_errors=True)


def recover_folder(path: Path, old: Path) -> None:
    """Puts the old folder back if a crash came between the two renames of `replace_folder`."""
    if old.exists() and not path.exists():
        old.rename(path)
