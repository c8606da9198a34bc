"""The ledger records what became of every problem, and what every step was made of.

Each method that writes is one transaction. A problem is open, then has a group (queued), then a step (recorded), and
then a fate. A rewind takes back only fates and metrics: the steps stay recorded, to be replayed from the same groups.
A rollback takes back the steps too.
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

from asyncrl.config.changes import Changes, find_changes
from asyncrl.images.rows import abridged
from asyncrl.protocol.group import Group
from asyncrl.store.entry import Entry, to_store
from asyncrl.store.schema import DamagedLedger, connect
from asyncrl.types import Fate, Problem, Setback

LIVE_SETTINGS = "live_settings"
"""The fact that holds the settings from `asyncrl control`."""

_ENTRIES = """
SELECT number, env, epoch, "index", coalesce(row, 'null'), setbacks, coalesce(rewards, '[]'), step, fate,
    coalesce(details, reason), worker, data
FROM problems LEFT JOIN rows USING (number) LEFT JOIN groups USING (number)
"""
_JSON_RECORDS = """
SELECT value FROM facts UNION ALL SELECT change FROM changes UNION ALL SELECT settings FROM steps
UNION ALL SELECT metrics FROM steps WHERE metrics IS NOT NULL
UNION ALL SELECT metrics FROM evaluations WHERE metrics IS NOT NULL
UNION ALL SELECT json_quote(CAST(checksum AS TEXT)) FROM versions
"""
_IMAGES = "SELECT digest, data FROM shown JOIN images USING (digest) WHERE number = ?"
_SET_FACT = "INSERT OR REPLACE INTO facts VALUES (:name, :value)"
_NOT_FINITE = "the loss or the gradient of its update was not finite."
_PROBLEM_NUMBER = "(SELECT number FROM problems WHERE id = :id)"
_LAST_STEP = "(SELECT coalesce(max(step), 0) FROM steps)"
_UPDATE_SIZE = """
UPDATE problems SET size = (
    SELECT length(CAST(row AS BLOB)) + coalesce(length(details), 0) + coalesce(length(data), 0) + :images
    FROM rows LEFT JOIN groups USING (number) WHERE number = problems.number
) WHERE id = :id
"""


@dataclass(frozen=True)
class Version:
    """The step whose weights a policy version has, and their checksum."""

    step: int
    checksum: str


class Kept(NamedTuple):
    """Names a problem that has met its fate and has not been trimmed."""

    number: int
    env: str
    step: int
    has_failed: bool


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database

    @classmethod
    @contextmanager
    def open(cls, path: Path, patience: float = 60) -> Iterator[Self]:
        with connect(path, patience) as database:
            yield cls(database)

    def require_sound(self) -> None:
        """Checks the database's structure, and the records that a resume or a rollback reads, before either writes."""
        if self._scalar("PRAGMA integrity_check(1)") != "ok":
            raise DamagedLedger("it fails SQLite's integrity check")
        for (text,) in self._db.execute(_JSON_RECORDS):
            _parsed(text)

    # The run

    def fact(self, name: str, value: Any) -> Any:
        """Returns what was first recorded under this name. If nothing was, it records `value`."""
        self._write([{"name": name, "value": json.dumps(value)}], "INSERT OR IGNORE INTO facts VALUES (:name, :value)")
        return _parsed(self._scalar("SELECT value FROM facts WHERE name = ?", name))

    def set_fact(self, name: str, value: Any) -> None:
        self.set_facts({name: value})

    def set_facts(self, values: Mapping[str, Any]) -> None:
        self._write([{"name": name, "value": json.dumps(value)} for name, value in values.items()], _SET_FACT)

    def forget(self, name: str) -> None:
        self._write([{"name": name}], "DELETE FROM facts WHERE name = :name")

    def known(self, name: str) -> Any:
        """Returns a fact or None, and records nothing."""
        return _parsed(self._scalar("SELECT max(value) FROM facts WHERE name = ?", name) or "null")

    def lease_secret(self) -> str:
        """Returns the key that signs lease ids. It changes only with a rollback."""
        return str(self.fact("leases", secrets.token_hex(16)))

    def record_settings(self, settings: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Returns the settings that differ from those of the last start, each as [before, now]."""
        before = self.fact("settings", settings)
        changed = find_changes(before, settings)
        if changed:
            with self._db:
                self._db.execute("UPDATE facts SET value = ? WHERE name = 'settings'", [json.dumps(settings)])
                self._add_change(after_step=self.last_recorded_step(), settings=changed)
        return changed

    def record_live_change(self, changed: Changes, live_settings: Mapping[str, Any]) -> None:
        """Records settings that change while the run goes on, each as [before, now], and all that now apply."""
        settings = self.known("settings") | {key: now for key, (_, now) in changed.items()}
        with self._db:
            for name, value in (("settings", settings), (LIVE_SETTINGS, live_settings)):
                self._db.execute(_SET_FACT, {"name": name, "value": json.dumps(value)})
            self._add_change(after_step=self.last_recorded_step(), settings=changed, live=True)

    def changes(self) -> list[dict[str, Any]]:
        return [_parsed(change) for (change,) in self._db.execute("SELECT change FROM changes ORDER BY number")]

    # Problems

    def add_problems(self, problems: Sequence[Problem]) -> None:
        """Records open problems. One that is known already keeps its history, and takes the new row."""
        self._write(
            [vars(problem) | {"id": problem.id, "row": abridged(problem.row)} for problem in problems],
            'INSERT OR IGNORE INTO problems (id, env, epoch, "index") VALUES (:id, :env, :epoch, :index)',
            f"INSERT OR REPLACE INTO rows VALUES ({_PROBLEM_NUMBER}, :row, NULL)",
        )

    def reopen(self, ids: Iterable[str]) -> None:
        """Clears the fates and setbacks of those of these problems that have no group."""
        self._write(
            [{"id": id} for id in ids],
            "UPDATE problems SET fate = NULL, reason = NULL, setbacks = '{}' WHERE id = :id AND rewards IS NULL",
        )

    def set_back(self, id: str, setbacks: Mapping[Setback, int], reason: str | None) -> None:
        """Records a problem's failed attempts. With a reason, the problem has failed for good."""
        values = {
            "id": id,
            "setbacks": json.dumps(setbacks),
            "fate": None,
            "reason": None,
            "details": reason,
            "images": 0,
        }
        if reason is not None:
            values["fate"] = "failed"
            values["reason"] = reason.rpartition("\n")[2][:200]  # this much outlasts trimming
        self._write(
            [values],
            f"UPDATE problems SET setbacks = :setbacks, fate = :fate, reason = :reason, since = {_LAST_STEP} "
            "WHERE id = :id",
            f"UPDATE rows SET details = :details WHERE number = {_PROBLEM_NUMBER}",
            _UPDATE_SIZE,
        )

    def add_group(self, id: str, worker: str, group: Group, fate: Fate | None = None) -> None:
        """Stores a problem's group. Without a fate, the problem is then queued for a step."""
        rewards = [episode.reward for episode in group.episodes]
        images = {picture.digest: picture.data or b"" for picture in group.images}
        values = {
            "id": id,
            "worker": worker,
            "data": to_store(group.without_images(images)),
            "rewards": json.dumps(rewards, separators=(",", ":")),
            "fate": fate,
            "images": sum(len(data) for data in images.values()),
        }
        links = [{"id": id, "digest": digest} for digest in images]
        with self._db:
            self._db.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", images.items())
            self._db.executemany(f"INSERT INTO shown VALUES ({_PROBLEM_NUMBER}, :digest)", links)
            self._db.execute(f"INSERT INTO groups VALUES (NULL, {_PROBLEM_NUMBER}, :worker, :data)", values)
            self._db.execute(
                f"UPDATE problems SET rewards = :rewards, fate = :fate, since = {_LAST_STEP} WHERE id = :id", values
            )
            self._db.execute(_UPDATE_SIZE, values)

    def drop_groups(self, ids: Iterable[str]) -> None:
        """Deletes the groups of queued problems, which so become open again."""
        self._write(
            [{"id": id} for id in ids],
            f"DELETE FROM groups WHERE number = {_PROBLEM_NUMBER}",
            "UPDATE problems SET rewards = NULL, size = NULL WHERE id = :id",
        )

    def unbatched(self) -> list[Entry]:
        """Returns the open problems as they were drawn, and then the queued ones as their groups arrived."""
        return self._entries("WHERE fate IS NULL AND step IS NULL ORDER BY arrival, number")

    def drawn(self, env: str) -> tuple[int, list[int]]:
        """Returns the environment's last epoch, and the indices that were drawn in it."""
        epoch = self._scalar("SELECT max(epoch) FROM problems WHERE env = ?", env) or 0
        rows = self._db.execute('SELECT "index" FROM problems WHERE env = ? AND epoch = ?', (env, epoch))
        return epoch, [index for (index,) in rows]

    def undrawn(self, env: str, epoch: int, indices: Sequence[int]) -> list[int]:
        """Returns those of the indices that have not been drawn in this epoch."""
        query = """
        SELECT value FROM json_each(?)
        WHERE NOT EXISTS (SELECT 1 FROM problems WHERE env = ? AND epoch = ? AND "index" = value)
        """
        return [index for (index,) in self._db.execute(query, (json.dumps(indices), env, epoch))]

    def rewards_since(self, env: str, first_epoch: int) -> Iterator[tuple[int, int, list[float]]]:
        """Yields each group's epoch, index and rewards, in the order of the epochs."""
        query = 'SELECT epoch, "index", rewards FROM problems WHERE env = ? AND epoch >= ? ORDER BY epoch'
        rows = self._db.execute(query, (env, first_epoch))
        return ((epoch, index, _parsed(rewards)) for epoch, index, rewards in rows if rewards)

    def latest_with_a_group(self, env: str) -> list[int]:
        """Returns the indices of a few of the environment's latest problems that were sampled and scored."""
        query = 'SELECT "index" FROM problems WHERE +env = ? AND rewards IS NOT NULL ORDER BY number DESC LIMIT 4'
        return [index for (index,) in self._db.execute(query, (env,))]

    def fates(self) -> dict[Fate, int]:
        """Counts the problems that have met each fate."""
        return dict(self._db.execute("SELECT fate, count(*) FROM problems WHERE fate IS NOT NULL GROUP BY fate"))

    def entries(self) -> Iterator[Entry]:
        """Yields every problem. It reads a page at a time, so that a slow reader never holds the learner up."""
        after = 0
        while page := self._entries("WHERE number > ? ORDER BY number LIMIT 32", after):
            yield from page
            after = page[-1].number

    def kept(self) -> Iterator[Kept]:
        """Yields the problems that can be shown, oldest first. Like `entries`, it reads a page at a time."""
        query = """
        SELECT number, env, coalesce(step, since), fate = 'failed' FROM problems INDEXED BY problems_untrimmed
        WHERE size IS NOT NULL AND fate IS NOT NULL AND number > ? ORDER BY number LIMIT 4096
        """
        after = 0
        while page := self._db.execute(query, (after,)).fetchall():
            yield from map(Kept._make, page)
            after = page[-1][0]

    def entry(self, number: int) -> Entry | None:
        return next(iter(self._entries("WHERE number = ?", number)), None)

    def trim(self, budget: int, through_step: int) -> None:
        """Deletes the oldest rows and groups beyond `budget` bytes, but none of a step after `through_step`."""
        excess = (self._scalar("SELECT sum(size) FROM problems WHERE size IS NOT NULL") or 0) - budget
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
        """Records what a step is made of, before it runs."""
        with self._db:
            self._db.execute("INSERT INTO steps VALUES (?, ?, NULL)", (step, settings))
            self._db.executemany("UPDATE problems SET step = ? WHERE id = ?", [(step, id) for id in ids])

    def recorded_step(self, step: int) -> tuple[list[Entry], str]:
        """Returns a step's problems in the order in which their groups arrived, and its settings."""
        return self._entries("WHERE step = ? ORDER BY arrival", step), self.step_settings(step)

    def step_sizes(self, after: int) -> list[int]:
        """Returns the number of groups in each recorded step after this one."""
        query = "SELECT count(*) FROM problems WHERE step > ? GROUP BY step ORDER BY step"
        return [size for (size,) in self._db.execute(query, (after,))]

    def groups_up_to(self, step: int) -> int:
        """Returns the number of groups in the recorded steps up to and including this one."""
        return int(self._scalar("SELECT count(*) FROM problems WHERE step <= ?", step))

    def step_settings(self, step: int) -> str:
        return str(self._scalar("SELECT max(settings) FROM steps WHERE step = ?", step) or "{}")

    def finish_step(self, step: int, fates: Mapping[str, Fate], metrics: Mapping[str, Any]) -> None:
        with self._db:
            self._db.execute("UPDATE steps SET metrics = ? WHERE step = ?", (json.dumps(metrics), step))
            self._db.executemany(
                "UPDATE problems SET fate = ?, reason = ? WHERE id = ?",
                [(fate, _NOT_FINITE if fate == "failed" else None, id) for id, fate in fates.items()],
            )

    def last_recorded_step(self) -> int:
        return int(self._scalar(f"SELECT {_LAST_STEP}"))

    def last_finished_step(self) -> int:
        return int(self._scalar("SELECT max(step) FROM steps WHERE metrics IS NOT NULL") or 0)

    def sampled_tokens(self) -> int:
        """Returns the number of tokens that were sampled for the finished steps."""
        return int(self._scalar("SELECT total(json_extract(metrics, '$.sampled_tokens')) FROM steps"))

    def can_redo(self, after: int) -> bool:
        """Says whether the groups of every later step are still stored."""
        return not self._scalar("SELECT count(*) FROM problems WHERE step > ? AND size IS NULL", after)

    def rewind(self, step: int) -> None:
        """Takes back the results of the later steps, and keeps what they are made of."""
        self._write(
            [{"step": step}],
            "UPDATE problems SET fate = NULL, reason = NULL WHERE step > :step",
            "UPDATE steps SET metrics = NULL WHERE step > :step",
            "DELETE FROM evaluations WHERE step > :step",
        )

    def forget_steps(self, after: int) -> None:
        """Deletes a stage's later steps, which it makes anew from its data."""
        self.rewind(after)
        self._write([{"step": after}], "DELETE FROM steps WHERE step > :step")

    def roll_back(self, step: int) -> None:
        """Undoes all that was drawn after the step. A problem of a past epoch stays known, and is open again."""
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
        """Yields the line of each finished step after this one."""
        query = "SELECT step, metrics FROM steps WHERE step > ? AND metrics IS NOT NULL ORDER BY step LIMIT 256"
        while page := self._db.execute(query, (after,)).fetchall():
            yield from (_parsed(metrics) for _, metrics in page)
            after = page[-1][0]

    # Versions and evaluations

    def add_version(self, step: int, checksum: str) -> int:
        """Returns the new version's number. Numbers count from 1 and are never reused."""
        self._write([{"step": step, "checksum": checksum}], "INSERT INTO versions VALUES (NULL, :step, :checksum)")
        return int(self._scalar("SELECT max(version) FROM versions"))

    def versions(self, numbers: Sequence[int]) -> dict[int, Version]:
        """Returns those of these policy versions that exist, by number."""
        query = "SELECT version, step, checksum FROM versions WHERE version IN (SELECT value FROM json_each(?))"
        rows = self._db.execute(query, (json.dumps(numbers),))
        return {number: Version(step, checksum) for number, step, checksum in rows}

    def set_evaluation(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        """Records an evaluation's metrics. None records that it has begun."""
        text = None if metrics is None else json.dumps(metrics)
        self._write([{"step": step, "metrics": text}], "INSERT OR REPLACE INTO evaluations VALUES (:step, :metrics)")

    def evaluations(self, after: int = -1) -> dict[int, dict[str, Any] | None]:
        """Returns each evaluation's metrics by step, with None for one that has not ended."""
        rows = self._db.execute("SELECT step, metrics FROM evaluations WHERE step > ? ORDER BY step", (after,))
        return {step: metrics and _parsed(metrics) for step, metrics in rows}

    def _add_change(self, **change: Any) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self._db.execute("INSERT INTO changes VALUES (NULL, ?)", [json.dumps({"time": time, **change})])

    def _write(self, rows: Sequence[Mapping[str, Any]], *statements: str) -> None:
        """Runs each statement for each row, in one transaction."""
        if rows:
            with self._db:
                for statement in statements:
                    self._db.executemany(statement, rows)

    def _scalar(self, query: str, *values: Any) -> Any:
        return self._db.execute(query, values).fetchone()[0]

    def _entries(self, clause: str, *values: Any) -> list[Entry]:
        entries = []
        for columns in self._db.execute(_ENTRIES + clause, values).fetchall():
            number, env, epoch, index, row, setbacks, rewards, step, fate, reason, worker, stored = columns
            entry = Entry(
                number=number,
                problem=Problem(env, epoch, index, row),
                setbacks=Counter(_parsed(setbacks)),
                rewards=_parsed(rewards),
                images=dict(self._db.execute(_IMAGES, [number])),
                step=step,
                fate=fate,
                reason=reason,
                worker=worker,
                stored=stored,
            )
            entries.append(entry)
        return entries


def _parsed(text: str) -> Any:
    """Returns the value of a JSON column. SQLite has no checksums, so this is where damage to a value shows."""
    try:
        return json.loads(text)
    except (ValueError, TypeError):
        raise DamagedLedger("a value in it is not JSON") from None
