"""What became of every problem, and what every step was made of. Each method that writes is one transaction.

A problem is open, then has a group (queued), then a step (recorded), then a fate. A rewind takes back only fates and
metrics: the steps stay recorded, to be done again from the same groups.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from asyncrl.errors import UserError
from asyncrl.protocol import codec
from asyncrl.protocol.group import Group
from asyncrl.types import Fate, Problem, Setback

FORMAT_VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE problems (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
    env TEXT NOT NULL, epoch INTEGER NOT NULL, "index" INTEGER NOT NULL, row TEXT NOT NULL,
    setbacks TEXT NOT NULL DEFAULT '{{}}', step INTEGER, fate TEXT, reason TEXT
);
CREATE INDEX problems_by_epoch ON problems (env, epoch, "index");
CREATE INDEX problems_by_step ON problems (step);
CREATE INDEX problems_by_fate ON problems (fate);
CREATE TABLE groups (arrival INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, worker TEXT NOT NULL, data BLOB NOT NULL);
CREATE TABLE steps (step INTEGER PRIMARY KEY, settings TEXT NOT NULL, metrics TEXT);
CREATE TABLE versions (version INTEGER PRIMARY KEY AUTOINCREMENT, step INTEGER NOT NULL, checksum TEXT NOT NULL);
CREATE TABLE evaluations (step INTEGER PRIMARY KEY, metrics TEXT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_ENTRIES = """
SELECT number, env, epoch, "index", row, setbacks, step, fate, reason, worker, data
FROM problems LEFT JOIN groups USING (id)
"""


@dataclass(frozen=True)
class Entry:
    number: int
    problem: Problem
    setbacks: Counter[Setback]
    step: int | None
    fate: Fate | None
    reason: str | None
    worker: str | None
    group: Group | None


@dataclass(frozen=True)
class Version:
    step: int
    checksum: str


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        """With a rollback journal, because write-ahead logging needs shared memory, which NFS lacks."""
        database = sqlite3.connect(path, timeout=60)
        try:
            try:
                database.execute("PRAGMA journal_mode = TRUNCATE")
                database.execute("PRAGMA synchronous = FULL")
                (version,) = database.execute("PRAGMA user_version").fetchone()
            except sqlite3.DatabaseError as error:
                raise UserError(f"Cannot open {path}: {error}. Restore it, or set a new run_dir.") from None
            if version > FORMAT_VERSION:
                raise UserError(f"{path} has format {version}, from a later asyncrl. Upgrade to read it.")
            if version == 0:
                database.executescript(_SCHEMA)
            yield cls(database)
        finally:
            database.close()

    def fact(self, name: str, value: Any) -> Any:
        """What was first recorded under this name: `value`, if nothing was."""
        self._write("INSERT OR IGNORE INTO facts VALUES (?, ?)", [(name, json.dumps(value))])
        return json.loads(self._one("SELECT value FROM facts WHERE name = ?", name))

    # Problems

    def add_problems(self, problems: Sequence[Problem]) -> None:
        """One that is known keeps its history, and takes the row as it now reads."""
        self._write(
            'INSERT INTO problems (id, env, epoch, "index", row) VALUES (?, ?, ?, ?, ?) '
            "ON CONFLICT (id) DO UPDATE SET row = excluded.row",
            [(problem.id, problem.env, problem.epoch, problem.index, problem.row) for problem in problems],
        )

    def reopen(self, ids: Iterable[str]) -> None:
        """Give problems that have no group a fresh start."""
        statement = "UPDATE problems SET fate = NULL, reason = NULL, setbacks = '{}' WHERE id = ?"
        self._write(f"{statement} AND id NOT IN (SELECT id FROM groups)", [(id,) for id in ids])

    def set_back(self, id: str, setbacks: Mapping[Setback, int], reason: str | None) -> None:
        """With a reason, the problem has failed for good."""
        values = json.dumps(setbacks), None if reason is None else "failed", reason, id
        self._write("UPDATE problems SET setbacks = ?, fate = ?, reason = ? WHERE id = ?", [values])

    def add_group(self, id: str, worker: str, group: Group, fate: Fate | None = None) -> None:
        with self._db:
            self._db.execute("INSERT INTO groups VALUES (NULL, ?, ?, ?)", (id, worker, codec.encode(group)))
            self._db.execute("UPDATE problems SET fate = ? WHERE id = ?", (fate, id))

    def drop_groups(self, ids: Iterable[str]) -> None:
        """Of problems that are queued, and so become open again."""
        self._write("DELETE FROM groups WHERE id = ?", [(id,) for id in ids])

    def unbatched(self) -> list[Entry]:
        """The open problems as they were drawn, then the queued ones as they arrived."""
        return self._entries("WHERE fate IS NULL AND step IS NULL ORDER BY arrival, number")

    def drawn(self, env: str) -> tuple[int, list[int]]:
        """The environment's last epoch, and the indices drawn in it."""
        epoch = self._one("SELECT max(epoch) FROM problems WHERE env = ?", env) or 0
        rows = self._db.execute('SELECT "index" FROM problems WHERE env = ? AND epoch = ?', (env, epoch))
        return epoch, [index for (index,) in rows]

    def fates(self) -> dict[Fate, int]:
        return dict(self._db.execute("SELECT fate, count(*) FROM problems WHERE fate IS NOT NULL GROUP BY fate"))

    def entries(self) -> Iterator[Entry]:
        """A page at a time, so that a slow reader never holds the learner up."""
        after = 0
        while page := self._entries("WHERE number > ? ORDER BY number LIMIT 32", after):
            yield from page
            after = page[-1].number

    # Steps

    def record_step(self, step: int, ids: Sequence[str], settings: str) -> None:
        with self._db:
            self._db.execute("INSERT INTO steps VALUES (?, ?, NULL)", (step, settings))
            self._db.executemany("UPDATE problems SET step = ? WHERE id = ?", [(step, id) for id in ids])

    def recorded_step(self, step: int) -> tuple[list[Entry], str]:
        """Its groups in the order of their arrival, and its settings."""
        settings = self._one("SELECT settings FROM steps WHERE step = ?", step)
        return self._entries("WHERE step = ? ORDER BY arrival", step), settings

    def finish_step(self, step: int, fates: Mapping[str, Fate], metrics: Mapping[str, Any]) -> None:
        with self._db:
            self._db.execute("UPDATE steps SET metrics = ? WHERE step = ?", (json.dumps(metrics), step))
            self._db.executemany("UPDATE problems SET fate = ? WHERE id = ?", [(f, id) for id, f in fates.items()])

    def last_recorded_step(self) -> int:
        return self._one("SELECT max(step) FROM steps") or 0

    def rewind(self, step: int) -> None:
        with self._db:
            self._db.execute("UPDATE problems SET fate = NULL WHERE step > ?", (step,))
            self._db.execute("UPDATE steps SET metrics = NULL WHERE step > ?", (step,))
            self._db.execute("DELETE FROM evaluations WHERE step > ?", (step,))

    def step_metrics(self, after: int) -> Iterator[dict[str, Any]]:
        query = "SELECT metrics FROM steps WHERE step > ? AND metrics IS NOT NULL ORDER BY step"
        return (json.loads(metrics) for (metrics,) in self._db.execute(query, (after,)).fetchall())

    # Versions and evaluations

    def add_version(self, step: int, checksum: str) -> int:
        self._write("INSERT INTO versions VALUES (NULL, ?, ?)", [(step, checksum)])
        return int(self._one("SELECT max(version) FROM versions"))

    def version(self, version: int) -> Version | None:
        row = self._db.execute("SELECT step, checksum FROM versions WHERE version = ?", (version,)).fetchone()
        return row and Version(*row)

    def set_evaluation(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        """With None, it has begun."""
        text = None if metrics is None else json.dumps(metrics)
        self._write("INSERT OR REPLACE INTO evaluations VALUES (?, ?)", [(step, text)])

    def evaluations(self, after: int = -1) -> dict[int, dict[str, Any] | None]:
        rows = self._db.execute("SELECT step, metrics FROM evaluations WHERE step > ? ORDER BY step", (after,))
        return {step: metrics and json.loads(metrics) for step, metrics in rows}

    def _write(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            with self._db:
                self._db.executemany(statement, rows)

    def _one(self, query: str, *values: Any) -> Any:
        return self._db.execute(query, values).fetchone()[0]

    def _entries(self, clause: str, *values: Any) -> list[Entry]:
        return [
            Entry(
                number,
                Problem(env, epoch, index, row),
                Counter(json.loads(setbacks)),
                step,
                fate,
                reason,
                worker,
                data and codec.decode(data, [Group]),
            )
            for number, env, epoch, index, row, setbacks, step, fate, reason, worker, data in self._db.execute(
                _ENTRIES + clause, values
            ).fetchall()
        ]
