"""What became of every problem, and what every step was made of. Each method that writes is one transaction.

A problem is open, then has a group (queued), then a step (recorded), then a fate. A rewind takes back only fates and
metrics: the steps stay recorded, to be done again from the same groups. A rollback takes back the steps too.
"""

import json
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from asyncrl.images.rows import abridged
from asyncrl.protocol.group import Group
from asyncrl.store.entry import Entry, to_store
from asyncrl.store.schema import connect
from asyncrl.types import Fate, Problem, Setback

_ENTRIES = """
SELECT number, env, epoch, "index", coalesce(row, 'null'), setbacks, coalesce(rewards, '[]'), step, fate,
    coalesce(details, reason), worker, data
FROM problems LEFT JOIN rows USING (number) LEFT JOIN groups USING (number)
"""
_IMAGES = "SELECT digest, data FROM shown JOIN images USING (digest) WHERE number = ?"
_SKIPPED = "the loss or the gradient of its update was not finite."
_NUMBER = "(SELECT number FROM problems WHERE id = :id)"
_LAST_STEP = "(SELECT coalesce(max(step), 0) FROM steps)"
_MEASURE = """
UPDATE problems SET size = (
    SELECT length(CAST(row AS BLOB)) + coalesce(length(details), 0) + coalesce(length(data), 0) + :images
    FROM rows LEFT JOIN groups USING (number) WHERE number = problems.number
) WHERE id = :id
"""


@dataclass(frozen=True)
class Version:
    step: int
    checksum: str


class Kept(NamedTuple):
    """A problem that has met its fate, and is not trimmed."""

    number: int
    env: str
    step: int
    has_failed: bool


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        with connect(path) as database:
            yield cls(database)

    # The run

    def fact(self, name: str, value: Any) -> Any:
        """What was first recorded under this name: `value`, if nothing was."""
        self._write([{"name": name, "value": json.dumps(value)}], "INSERT OR IGNORE INTO facts VALUES (:name, :value)")
        return json.loads(self._one("SELECT value FROM facts WHERE name = ?", name))

    def forget(self, name: str) -> None:
        self._write([{"name": name}], "DELETE FROM facts WHERE name = :name")

    def known(self, name: str) -> Any:
        """A fact, or None, for a reader."""
        return json.loads(self._one("SELECT max(value) FROM facts WHERE name = ?", name) or "null")

    def lease_secret(self) -> str:
        """The same until a rollback."""
        return str(self.fact("leases", secrets.token_hex(16)))

    def record_settings(self, settings: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Gives those that differ from the last start's, each as [before, now]."""
        before = self.fact("settings", settings)
        pairs = {key: [before.get(key), settings.get(key)] for key in sorted(before.keys() | settings.keys())}
        if changed := {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}:
            with self._db:
                self._db.execute("UPDATE facts SET value = ? WHERE name = 'settings'", [json.dumps(settings)])
                self._add_change(after_step=self.last_recorded_step(), settings=changed)
        return changed

    def changes(self) -> list[dict[str, Any]]:
        return [json.loads(change) for (change,) in self._db.execute("SELECT change FROM changes ORDER BY number")]

    # Problems

    def add_problems(self, problems: Sequence[Problem]) -> None:
        """One that is known keeps its history, and takes the row as it now reads."""
        self._write(
            [vars(problem) | {"id": problem.id, "row": abridged(problem.row)} for problem in problems],
            'INSERT OR IGNORE INTO problems (id, env, epoch, "index") VALUES (:id, :env, :epoch, :index)',
            f"INSERT OR REPLACE INTO rows VALUES ({_NUMBER}, :row, NULL)",
        )

    def reopen(self, ids: Iterable[str]) -> None:
        """Give problems that have no group a fresh start."""
        self._write(
            [{"id": id} for id in ids],
            "UPDATE problems SET fate = NULL, reason = NULL, setbacks = '{}' WHERE id = :id AND rewards IS NULL",
        )

    def set_back(self, id: str, setbacks: Mapping[Setback, int], reason: str | None) -> None:
        """With a reason, the problem has failed for good."""
        fate, end = (None, None) if reason is None else ("failed", reason.rpartition("\n")[2][:200])
        self._write(
            [{"id": id, "setbacks": json.dumps(setbacks), "fate": fate, "reason": end, "details": reason, "images": 0}],
            f"UPDATE problems SET setbacks = :setbacks, fate = :fate, reason = :reason, since = {_LAST_STEP} "
            "WHERE id = :id",
            f"UPDATE rows SET details = :details WHERE number = {_NUMBER}",
            _MEASURE,
        )

    def add_group(self, id: str, worker: str, group: Group, fate: Fate | None = None) -> None:
        rewards = json.dumps([episode.reward for episode in group.episodes], separators=(",", ":"))
        images = {each.digest: each.data or b"" for each in group.images}
        row: dict[str, Any] = {
            "id": id,
            "worker": worker,
            "data": to_store(group.without_images(images)),
            "rewards": rewards,
        }
        row |= {"fate": fate, "images": sum(map(len, images.values()))}
        with self._db:
            self._db.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", images.items())
            self._db.executemany(
                f"INSERT INTO shown VALUES ({_NUMBER}, :digest)", [row | {"digest": d} for d in images]
            )
            self._db.execute(f"INSERT INTO groups VALUES (NULL, {_NUMBER}, :worker, :data)", row)
            self._db.execute(
                f"UPDATE problems SET rewards = :rewards, fate = :fate, since = {_LAST_STEP} WHERE id = :id", row
            )
            self._db.execute(_MEASURE, row)

    def drop_groups(self, ids: Iterable[str]) -> None:
        """Of problems that are queued, and so become open again."""
        self._write(
            [{"id": id} for id in ids],
            f"DELETE FROM groups WHERE number = {_NUMBER}",
            "UPDATE problems SET rewards = NULL, size = NULL WHERE id = :id",
        )

    def unbatched(self) -> list[Entry]:
        """The open problems as they were drawn, then the queued ones as they arrived."""
        return self._entries("WHERE fate IS NULL AND step IS NULL ORDER BY arrival, number")

    def drawn(self, env: str) -> tuple[int, list[int]]:
        """The environment's last epoch, and the indices drawn in it."""
        epoch = self._one("SELECT max(epoch) FROM problems WHERE env = ?", env) or 0
        rows = self._db.execute('SELECT "index" FROM problems WHERE env = ? AND epoch = ?', (env, epoch))
        return epoch, [index for (index,) in rows]

    def undrawn(self, env: str, epoch: int, indices: Sequence[int]) -> list[int]:
        query = """
        SELECT value FROM json_each(?)
        WHERE NOT EXISTS (SELECT 1 FROM problems WHERE env = ? AND epoch = ? AND "index" = value)
        """
        return [index for (index,) in self._db.execute(query, (json.dumps(indices), env, epoch))]

    def lowest_rewards(self, env: str, first_epoch: int) -> Iterator[tuple[int, int, float]]:
        """Each group's epoch, index and lowest reward, by epoch."""
        query = 'SELECT epoch, "index", rewards FROM problems WHERE env = ? AND epoch >= ? ORDER BY epoch'
        rows = self._db.execute(query, (env, first_epoch))
        return ((epoch, index, min(json.loads(rewards))) for epoch, index, rewards in rows if rewards)

    def fates(self) -> dict[Fate, int]:
        return dict(self._db.execute("SELECT fate, count(*) FROM problems WHERE fate IS NOT NULL GROUP BY fate"))

    def entries(self) -> Iterator[Entry]:
        """A page at a time, so that a slow reader never holds the learner up."""
        after = 0
        while page := self._entries("WHERE number > ? ORDER BY number LIMIT 32", after):
            yield from page
            after = page[-1].number

    def kept(self) -> list[Kept]:
        query = "SELECT number, env, coalesce(step, since), fate = 'failed' FROM problems INDEXED BY problems_untrimmed"
        return [Kept(*row) for row in self._db.execute(f"{query} WHERE size IS NOT NULL AND fate IS NOT NULL")]

    def entry(self, number: int) -> Entry | None:
        return next(iter(self._entries("WHERE number = ?", number)), None)

    def trim(self, budget: int, through_step: int) -> None:
        """Drop the oldest rows and groups that are past the budget in bytes, but none that a later step is made of."""
        excess = (self._one("SELECT sum(size) FROM problems WHERE size IS NOT NULL") or 0) - budget
        query = "SELECT number, size, fate, step FROM problems INDEXED BY problems_untrimmed WHERE size IS NOT NULL"
        oldest = []
        for number, size, fate, step in self._db.execute(f"{query} ORDER BY number"):
            if excess <= 0:
                break
            if fate and (step or 0) <= through_step:
                oldest.append({"number": number})
                excess -= size
        self._write(
            oldest,
            "DELETE FROM groups WHERE number = :number",
            "DELETE FROM rows WHERE number = :number",
            "UPDATE problems SET size = NULL WHERE number = :number",
        )

    # Steps

    def record_step(self, step: int, ids: Sequence[str], settings: str) -> None:
        with self._db:
            self._db.execute("INSERT INTO steps VALUES (?, ?, NULL)", (step, settings))
            self._db.executemany("UPDATE problems SET step = ? WHERE id = ?", [(step, id) for id in ids])

    def recorded_step(self, step: int) -> tuple[list[Entry], str]:
        """Its groups in the order of their arrival, and its settings."""
        return self._entries("WHERE step = ? ORDER BY arrival", step), self.step_settings(step)

    def step_settings(self, step: int) -> str:
        return str(self._one("SELECT max(settings) FROM steps WHERE step = ?", step) or "{}")

    def finish_step(self, step: int, fates: Mapping[str, Fate], metrics: Mapping[str, Any]) -> None:
        with self._db:
            self._db.execute("UPDATE steps SET metrics = ? WHERE step = ?", (json.dumps(metrics), step))
            self._db.executemany(
                "UPDATE problems SET fate = ?, reason = ? WHERE id = ?",
                [(fate, _SKIPPED if fate == "failed" else None, id) for id, fate in fates.items()],
            )

    def last_recorded_step(self) -> int:
        return int(self._one(f"SELECT {_LAST_STEP}"))

    def last_finished_step(self) -> int:
        return int(self._one("SELECT max(step) FROM steps WHERE metrics IS NOT NULL") or 0)

    def can_redo(self, after: int) -> bool:
        return not self._one("SELECT count(*) FROM problems WHERE step > ? AND size IS NULL", after)

    def rewind(self, step: int) -> None:
        self._write(
            [{"step": step}],
            "UPDATE problems SET fate = NULL, reason = NULL WHERE step > :step",
            "UPDATE steps SET metrics = NULL WHERE step > :step",
            "DELETE FROM evaluations WHERE step > :step",
        )

    def forget_steps(self, after: int) -> None:
        """Of a stage, whose steps are made anew from its data."""
        self.rewind(after)
        self._write([{"step": after}], "DELETE FROM steps WHERE step > :step")

    def roll_back(self, step: int) -> None:
        """As if nothing had been drawn since. A problem of an epoch that is past stays known, and is open again."""
        undone = "coalesce(step > :step, fate IS NULL OR since > :step)"
        statements = (
            f"DELETE FROM groups WHERE number IN (SELECT number FROM problems WHERE {undone})",
            f"DELETE FROM rows WHERE number IN (SELECT number FROM problems WHERE {undone})",
            "UPDATE problems SET setbacks = '{}', rewards = NULL, size = NULL, step = NULL, fate = NULL, reason = NULL "
            f"WHERE {undone}",
            "WITH reached AS MATERIALIZED (SELECT env, max(epoch) AS epoch FROM problems "
            f"WHERE NOT {undone} GROUP BY env) DELETE FROM problems "
            f"WHERE {undone} AND epoch >= coalesce((SELECT epoch FROM reached WHERE env = problems.env), 0)",
            "DELETE FROM steps WHERE step > :step",
            "DELETE FROM evaluations WHERE step > :step",
            "DELETE FROM facts WHERE name = 'leases'",
        )
        with self._db:
            self._add_change(after_step=step, rolled_back_from=self.last_recorded_step())
            for statement in statements:
                self._db.execute(statement, {"step": step})

    def step_metrics(self, after: int) -> Iterator[dict[str, Any]]:
        query = "SELECT step, metrics FROM steps WHERE step > ? AND metrics IS NOT NULL ORDER BY step LIMIT 256"
        while page := self._db.execute(query, (after,)).fetchall():
            yield from (json.loads(metrics) for _, metrics in page)
            after = page[-1][0]

    # Versions and evaluations

    def add_version(self, step: int, checksum: str) -> int:
        self._write([{"step": step, "checksum": checksum}], "INSERT INTO versions VALUES (NULL, :step, :checksum)")
        return int(self._one("SELECT max(version) FROM versions"))

    def version(self, version: int) -> Version | None:
        row = self._db.execute("SELECT step, checksum FROM versions WHERE version = ?", (version,)).fetchone()
        return row and Version(*row)

    def set_evaluation(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        """With None, it has begun."""
        text = None if metrics is None else json.dumps(metrics)
        self._write([{"step": step, "metrics": text}], "INSERT OR REPLACE INTO evaluations VALUES (:step, :metrics)")

    def evaluations(self, after: int = -1) -> dict[int, dict[str, Any] | None]:
        rows = self._db.execute("SELECT step, metrics FROM evaluations WHERE step > ? ORDER BY step", (after,))
        return {step: metrics and json.loads(metrics) for step, metrics in rows}

    def _add_change(self, **change: Any) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self._db.execute("INSERT INTO changes VALUES (NULL, ?)", [json.dumps({"time": time, **change})])

    def _write(self, rows: Sequence[Mapping[str, Any]], *statements: str) -> None:
        if rows:
            with self._db:
                for statement in statements:
                    self._db.executemany(statement, rows)

    def _one(self, query: str, *values: Any) -> Any:
        return self._db.execute(query, values).fetchone()[0]

    def _entries(self, clause: str, *values: Any) -> list[Entry]:
        rows = self._db.execute(_ENTRIES + clause, values).fetchall()
        return [
            Entry(
                number,
                Problem(env, epoch, index, row),
                Counter(json.loads(setbacks)),
                json.loads(rewards),
                dict(self._db.execute(_IMAGES, [number])),
                *rest,
            )
            for number, env, epoch, index, row, setbacks, rewards, *rest in rows
        ]
