import pytest


@pytest.fixture(autouse=True)
def _in_the_projects_folder(tmp_path, monkeypatch):
    """An override names its files from the current folder."""
    monkeypatch.chdir(tmp_path)
