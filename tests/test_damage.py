"""With one file of a run folder damaged, each command recovers, or names the file and what to do."""

import asyncio
import json
import random
import shlex
import sqlite3
from contextlib import closing
from fnmatch import fnmatch

import pytest

from asyncrl.runtime.errors import UserError
from asyncrl.weights import adapter as adapters
from benchmarks.damage.faults import damaged, ledger_faults
from benchmarks.damage.sound_runs import finished_run
from benchmarks.harness.runs import Project
from tests import commands

pytestmark = pytest.mark.system

WEIGHTS = "adapter_model.safetensors"
CASES = [
    ("ledger.sqlite", "empty", "refused", ["status", "rollouts", "learner", "export", "rollback 2"]),
    ("ledger.sqlite", "missing", "refused", ["status", "learner", "eval", "serve"]),
    ("ledger.sqlite", "half", "refused", ["report", "learner"]),
    (f"adapter/{WEIGHTS}", "garbled", "refused", ["export", "sample", "eval"]),
    (f"adapter/{WEIGHTS}", "garbled", "recovered", ["learner, finished", "rollback 2"]),
    (f"adapter/{WEIGHTS}", "half", "refused", ["export"]),
    (f"adapter/{WEIGHTS}", "missing", "refused", ["export"]),
    ("adapter/adapter_config.json", "half", "refused", ["export", "export 4"]),
    ("adapter/adapter_config.json", "missing", "recovered", ["rollback 2"]),
    ("adapter/checksum.json", "garbled", "recovered", ["export"]),
    (f"best/{WEIGHTS}", "garbled", "refused", ["export best", "serve"]),
    (f"best/{WEIGHTS}", "garbled", "warned", ["learner, finished"]),
    ("best/evaluation.json", "half", "refused", ["export best"]),
    ("best/evaluation.json", "missing", "refused", ["serve"]),
    ("best/evaluation.json", "empty", "warned", ["learner", "rollback 2"]),
    (f"start/{WEIGHTS}", "garbled", "recovered", ["learner"]),
    (f"start/{WEIGHTS}", "garbled", "refused", ["eval"]),
    ("start/adapter_config.json", "missing", "recovered", ["learner, finished"]),
    ("start/adapter_config.json", "missing", "refused", ["eval"]),
    ("checkpoints/step-00000006-*", "garbled", "recovered", ["learner"]),
    ("checkpoints/step-00000004-*", "missing", "refused", ["export 4"]),
    ("checkpoints/step-00000002-*", "half", "refused", ["rollback 2"]),
    ("checkpoints/step-00000002-*", "garbled", "warned", ["rollback"]),
    ("checkpoints/step-00000002-*", "missing", "recovered", ["rollback"]),
    ("config.toml", "missing", "refused", ["export"]),
    ("config.toml", "missing", "recovered", ["status"]),
    ("config.toml", "garbled", "recovered", ["learner, finished"]),
    ("metrics.jsonl", "half", "recovered", ["rollback 2"]),
    ("status.json", "empty", "warned", ["status"]),
    ("tokenizer.json.zst", "garbled", "warned", ["report"]),
    ("tokenizer.json.zst", "half", "recovered", ["learner, finished"]),
    ("worker.key", "half", "refused", ["learner"]),
    ("learner.key", "missing", "refused", ["learner"]),
    ("learner.key", "half", "refused", ["learner"]),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, files):
    project = Project(tmp_path_factory.mktemp("damage"), files.name)
    return asyncio.run(finished_run(project, "rl"))


@pytest.fixture(scope="module")
def offline_runs(tmp_path_factory, files):
    project = Project(tmp_path_factory.mktemp("damage"), files.name)
    return asyncio.run(finished_run(project, "offline"))


@pytest.mark.parametrize(
    ("pattern", "fault", "verdict", "command"), [(*case, command) for *case, names in CASES for command in names]
)
async def test_command_recovers_or_names_the_file(runs, pattern, fault, verdict, command):
    (name,) = [name for name in runs.sound if fnmatch(name, pattern)]
    outcome = await runs.judge(command, name, damaged(runs.sound[name], fault, random.Random(0)))
    assert outcome.verdict == verdict, outcome.message


@pytest.mark.parametrize(
    ("pattern", "fault", "verdict", "command"),
    [
        ("checkpoints/step-00000006-*", "garbled", "recovered", "stage"),
        ("scores.jsonl", "garbled", "recovered", "stage"),
        ("scores.jsonl", "half", "recovered", "stage"),
        (f"adapter/{WEIGHTS}", "garbled", "recovered", "stage, finished"),
        ("ledger.sqlite", "half", "refused", "stage"),
        ("config.toml", "half", "refused", "export"),
    ],
)
async def test_command_on_a_stage_recovers_or_names_the_file(offline_runs, pattern, fault, verdict, command):
    (name,) = [name for name in offline_runs.sound if fnmatch(name, pattern)]
    outcome = await offline_runs.judge(command, name, damaged(offline_runs.sound[name], fault, random.Random(0)))
    assert outcome.verdict == verdict, outcome.message


async def test_rollback_on_a_ledger_with_any_page_garbled_loses_nothing(runs):
    verdicts = set()
    for fault, data in ledger_faults(runs.sound["ledger.sqlite"], random.Random(0)):
        outcome = await runs.judge("rollback 2", "ledger.sqlite", data)
        assert outcome.keeps_promise, (fault, outcome)
        verdicts.add(outcome.verdict)
    assert verdicts == {"recovered", "refused"}


@pytest.mark.parametrize("command", ["learner", "report", "rollback 2"])
async def test_ledger_value_that_is_no_longer_json_is_named(runs, command):
    runs.put_back({})
    file = runs.project.run / "ledger.sqlite"
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE changes SET change = substr(change, 2)")
    outcome = await runs.judge(command, "ledger.sqlite", file.read_bytes())
    assert outcome.verdict == "refused", outcome.message


async def test_config_that_is_cut_between_two_tables_is_not_read_with_defaults(runs):
    valid_part, _, _ = runs.sound["config.toml"].rpartition(b"\n[")
    outcome = await runs.judge("sample", "config.toml", valid_part)
    assert outcome.verdict == "refused", outcome.message


async def test_damaged_start_is_not_replaced_by_an_original_that_has_changed(runs):
    name = f"start/{WEIGHTS}"
    original = runs.project.folder / "first"
    weights = adapters.read_peft_folder(original)
    await runs.judge("learner", "status.json", b"")  # This also runs the command on the sound run.
    adapters.write_checksummed_peft_folder(original, adapters.Adapter(runs.sound[f"adapter/{WEIGHTS}"]))
    try:
        outcome = await runs.judge("learner", name, b"")
    finally:
        adapters.write_checksummed_peft_folder(original, weights)
    assert outcome.verdict == "refused", outcome.message


@pytest.mark.parametrize("fault", ["missing", "of another learner"])
async def test_train_names_a_useless_worker_key_and_the_command_that_replaces_it(runs, fault):
    key = json.loads(runs.sound["worker.key"])
    data = None if fault == "missing" else json.dumps(key | {"learner": "0" * 40}).encode()
    runs.put_back({"worker.key": data})
    with pytest.raises(UserError, match=r"worker\.key .* asyncrl keygen") as refusal:
        await runs.commands["train"]()

    (runs.project.run / "worker.key").unlink(missing_ok=True)
    keygen = shlex.split(str(refusal.value).partition("with: asyncrl ")[2])
    assert commands.run(*keygen, cwd=runs.project.folder).returncode == 0
    assert (await runs.commands["learner"]())["is_as_replayed"]


async def test_key_whose_characters_are_no_key_is_named(runs):
    key = json.loads(runs.sound["learner.key"]) | {"secret": "#" * 40}
    outcome = await runs.judge("learner", "learner.key", json.dumps(key).encode())
    assert outcome.verdict == "refused", outcome.message


def test_warning_about_the_status_file_stays_out_of_the_json(runs):
    runs.put_back({"status.json": b"{"})
    finished = commands.run("status", runs.project.run, "--json", cwd=runs.project.folder)
    assert json.loads(finished.stdout)["state"] == "stopped"
    assert "status.json" in finished.stderr


def test_check_fails_if_a_lost_status_file_may_hide_a_kill(runs):
    runs.put_back({})
    assert commands.run("status", runs.project.run, "--check", cwd=runs.project.folder).returncode == 0
    runs.put_back({"status.json": b""})  # A loss of power can leave this.
    finished = commands.run("status", runs.project.run, "--check", cwd=runs.project.folder)
    assert finished.returncode == 1
    assert "status.json" in finished.stderr.partition("error:")[2]


@pytest.mark.parametrize("writes_before_crash", [1, 2])
def test_crash_between_the_weights_and_their_checksum_leaves_a_sound_folder(
    runs, tmp_path, monkeypatch, writes_before_crash
):
    old = adapters.Adapter(runs.sound[f"start/{WEIGHTS}"])
    new = adapters.Adapter(runs.sound[f"adapter/{WEIGHTS}"])
    adapters.write_checksummed_peft_folder(tmp_path, old)
    writes = iter([adapters.write_atomically] * writes_before_crash)
    monkeypatch.setattr(adapters, "write_atomically", lambda path, data: next(writes)(path, data))
    with pytest.raises(StopIteration):
        adapters.write_checksummed_peft_folder(tmp_path, new)
    assert adapters.read_peft_folder(tmp_path) == (old if writes_before_crash == 1 else new)
