"""Key files are private, and are never mistaken for one another or overwritten."""

import threading

import pytest

from asyncrl.protocol import keys
from asyncrl.protocol.keys import LearnerKey, WorkerKey, issue_key
from asyncrl.runtime.errors import UserError


@pytest.fixture
def folder(tmp_path):
    issue_key(tmp_path)
    return tmp_path


def test_only_their_owner_can_read_key_files(folder):
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}


@pytest.mark.parametrize(
    ("file", "right_kind", "wrong_kind"),
    [("learner.key", LearnerKey, WorkerKey), ("worker.key", WorkerKey, LearnerKey)],
)
def test_key_of_the_wrong_kind_is_refused_without_showing_its_secret(folder, file, right_kind, wrong_kind):
    key = right_kind.read(folder / file)
    with pytest.raises(UserError, match=f"{file} is not the right kind") as refusal:
        wrong_kind.read(folder / file)
    assert key.secret not in f"{refusal.value} {key!r}"


@pytest.mark.parametrize(
    ("name", "message"),
    [("worker", "already"), ("learner", "Cannot name"), ("../up", "Cannot name"), ("foreign", "another learner")],
)
def test_new_key_overwrites_nothing(folder, name, message):
    issue_key(folder / "other", "foreign").rename(folder / "foreign.key")
    before = {file: file.read_bytes() for file in folder.glob("*.key")}
    with pytest.raises(UserError, match=message):
        issue_key(folder, name)
    assert {file: file.read_bytes() for file in folder.glob("*.key")} == before


def test_worker_waits_for_a_key_that_is_about_to_be_written(tmp_path):
    threading.Timer(0.3, issue_key, [tmp_path]).start()
    assert WorkerKey.await_file(tmp_path / "worker.key") == WorkerKey.read(tmp_path / "worker.key")


def test_worker_names_a_key_that_never_comes(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_AWAIT_SECONDS", 0)
    with pytest.raises(UserError, match=r"Cannot read the key .*none\.key"):
        WorkerKey.await_file(tmp_path / "none.key")
