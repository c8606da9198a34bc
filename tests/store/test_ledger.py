import sqlite3
from dataclasses import replace

import pytest

from asyncrl.runtime.errors import UserError
from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem
from benchmarks.harness.groups import make_group


def test_rewind_takes_back_fates_and_metrics_but_keeps_the_record_and_the_versions(tmp_path):
    with Ledger.open(tmp_path / "ledger") as ledger:
        for step in (1, 2):
            problem = Problem("env", 0, step, "{}")
            ledger.add_problems([problem])
            ledger.add_group(problem.id, "worker", make_group())
            ledger.record_step(step, [problem.id], f"settings {step}")
            ledger.add_version(step, "checksum")
            ledger.finish_step(step, {problem.id: "trained"}, {"step": step})
    with Ledger.open(tmp_path / "ledger") as ledger:
        ledger.rewind(1)
        assert [entry.fate for entry in ledger.entries()] == ["trained", None]
        assert list(ledger.step_metrics(0)) == [{"step": 1}]
        (entry,), settings = ledger.recorded_step(2)
        assert (entry.group.model_dump(), settings) == (make_group().model_dump(), "settings 2")
        assert ledger.unbatched() == []
        assert ledger.add_version(1, "checksum") == 3


def test_later_format_and_foreign_file_are_refused_untouched(tmp_path):
    sqlite3.connect(tmp_path / "later").execute("PRAGMA user_version = 99").connection.close()
    (tmp_path / "foreign").write_text("not a database" * 100)
    for name, message in (("later", "Upgrade"), ("foreign", "Cannot open")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(UserError, match=message), Ledger.open(tmp_path / name):
            pass
        assert (tmp_path / name).read_bytes() == before


def test_damaged_group_is_never_taken_for_a_sound_one(tmp_path):
    with Ledger.open(tmp_path / "ledger") as ledger:
        problem = Problem("env", 0, 0, "{}")
        ledger.add_problems([problem])
        ledger.add_group(problem.id, "worker", make_group())
        (entry,) = ledger.entries()
    damaged = entry.stored[:-9] + bytes([entry.stored[-9] ^ 1]) + entry.stored[-8:]
    with pytest.raises(UserError, match="env/0/0 is damaged"):
        _ = replace(entry, stored=damaged).group


def test_rollback_keeps_a_late_problem_of_a_past_epoch_open_and_forgets_the_others(tmp_path):
    with Ledger.open(tmp_path / "ledger") as ledger:
        problems = [Problem("env", epoch, index, "{}") for epoch, index in ((0, 5), (1, 0), (1, 1))]
        ledger.add_problems(problems)
        for step, problem in enumerate((problems[1], problems[0], problems[2]), 1):
            ledger.add_group(problem.id, "worker", make_group())
            ledger.record_step(step, [problem.id], "")
            ledger.finish_step(step, {problem.id: "trained"}, {"step": step})
        ledger.roll_back(1)
        assert [(entry.problem.id, entry.group) for entry in ledger.unbatched()] == [("env/0/5", None)]
        assert ledger.drawn("env") == (1, [0])
