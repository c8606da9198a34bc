"""Fixtures for the tests of environments."""

import pytest


@pytest.fixture(autouse=True)
def _in_the_projects_folder(tmp_path, monkeypatch):
    """Runs each test in its project's folder, because a path in an override is relative to the current folder."""
    monkeypatch.chdir(tmp_path)
