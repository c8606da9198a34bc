"""Defines the ledger's tables, and opens its database."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from asyncrl.runtime.errors import UserError, first_cause, first_line
from asyncrl.store.disk_space import is_disk_full, revealing_full_disk

FORMAT_VERSION = 1
"""The version of the ledger, of the groups in it, and of the files that are made from it."""

_BAD_TEXT_ERRORS = ("Could not decode to UTF-8", "malformed JSON")  # These have no error code of their own.

# Large values have tables of their own, `rows` and `groups`, so that trimming them frees whole pages. A problem's
# `size` is the bytes that it has there, and `since` is the last recorded step at the time that it met its fate.
# An image is stored once, for as long as `shown` links any group to it.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE problems (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
    env TEXT NOT NULL, epoch INTEGER NOT NULL, "index" INTEGER NOT NULL,
    setbacks TEXT NOT NULL DEFAULT '{{}}', rewards TEXT, size INTEGER,
    step INTEGER, fate TEXT, reason TEXT, since INTEGER
);
CREATE INDEX problems_by_epoch ON problems (env, epoch, "index");
CREATE INDEX problems_by_step ON problems (step, fate);
CREATE INDEX problems_untrimmed ON problems (number, size) WHERE size IS NOT NULL;
CREATE TABLE rows (number INTEGER PRIMARY KEY, row TEXT NOT NULL, details TEXT);
CREATE TABLE groups (
    arrival INTEGER PRIMARY KEY, number INTEGER NOT NULL UNIQUE, worker TEXT NOT NULL, data BLOB NOT NULL
);
CREATE TABLE images (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE shown (number INTEGER NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (number, digest)) WITHOUT ROWID;
CREATE INDEX shown_by_digest ON shown (digest);
CREATE TRIGGER group_gone AFTER DELETE ON groups BEGIN DELETE FROM shown WHERE number = old.number; END;
CREATE TRIGGER image_gone AFTER DELETE ON shown WHEN NOT EXISTS (SELECT 1 FROM shown WHERE digest = old.digest)
    BEGIN DELETE FROM images WHERE digest = old.digest; END;
CREATE TABLE steps (step INTEGER PRIMARY KEY, settings TEXT NOT NULL, metrics TEXT);
CREATE TABLE versions (version INTEGER PRIMARY KEY AUTOINCREMENT, step INTEGER NOT NULL, checksum TEXT NOT NULL);
CREATE TABLE evaluations (step INTEGER PRIMARY KEY, metrics TEXT);
CREATE TABLE changes (number INTEGER PRIMARY KEY, change TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class DamagedLedger(Exception):
    """Something that was read from the ledger is damaged. `connect` turns this into an error that names the file."""


def ledger_advice(path: Path) -> str:
    """Says what to do about a ledger that is lost."""
    return f"Restore it from a copy, with the checkpoints/ of that copy. {new_run_advice(path.parent)}"


def new_run_advice(run: Path) -> str:
    """Offers a new run in place of one that cannot be resumed, with its weights if it has any."""
    adapter = run / "adapter"
    if adapter.exists():
        return f"Or go on from the run's weights: set a new run_dir, and adapter={adapter}"
    return "Or set a new run_dir."


@contextmanager
def connect(path: Path, patience: float = 60) -> Iterator[sqlite3.Connection]:
    """Opens or creates the database. The connection may be handed to another thread, as `LedgerThread` does.

    It uses a rollback journal, because write-ahead logging needs shared memory, which NFS lacks. So a write has
    to wait for every reader, which it does for `patience` seconds.
    """
    # A run writes its config only after its ledger's tables, so beside a config a ledger without tables is not new.
    must_have_tables = Path(path).exists() and Path(path).with_name("config.toml").exists()
    with (
        revealing_full_disk(Path(path).parent),
        closing(sqlite3.connect(path, timeout=patience, check_same_thread=False)) as database,
    ):
        try:
            for setting in ("journal_mode = TRUNCATE", "synchronous = FULL", "secure_delete = OFF"):
                database.execute(f"PRAGMA {setting}")
            (version,) = database.execute("PRAGMA user_version").fetchone()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # SQLite's message may quote damaged bytes.
            if is_disk_full(error):
                raise
            raise UserError(f"Cannot open {path}: {error}. {ledger_advice(path)}") from None
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, from a later asyncrl. Upgrade to read it.")
        if version == 0 and must_have_tables:
            raise UserError(f"{path} is empty, though its folder holds a run. {ledger_advice(path)}")
        if version == 0:
            database.executescript(_SCHEMA)
        try:
            yield database
        except Exception as error:
            cause = first_cause(error)
            if _is_damage(cause):
                detail = first_line(cause).partition(" with text ")[0]
                raise UserError(f"{path} is damaged: {detail}. {ledger_advice(path)}") from None
            raise


def _is_damage(error: BaseException) -> bool:
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    is_bad_text = isinstance(error, sqlite3.OperationalError) and str(error).startswith(_BAD_TEXT_ERRORS)
    return isinstance(error, DamagedLedger) or primary_code == sqlite3.SQLITE_CORRUPT or is_bad_text
