"""Checks that ops/install.py gives uv the user's pip settings."""

import os

import pytest

from ops import install


@pytest.fixture
def pip_conf(tmp_path, monkeypatch):
    """A pip.conf that overrides this machine's files. No PIP_ variable is set."""
    for name in list(os.environ):
        if name.startswith("PIP_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    return tmp_path / "pip.conf"


def test_variable_overrides_the_install_section_which_overrides_the_global_one(pip_conf, monkeypatch):
    pip_conf.write_text("[install]\ntimeout = 2\ncert = b\n[global]\ntimeout = 1\ncert = a\n[download]\ntimeout = 4\n")
    monkeypatch.setenv("PIP_CERT", "c")
    settings = install.pip_settings()
    assert settings["timeout"] == "2"
    assert settings["cert"] == "c"


def test_each_folder_of_wheels_is_passed_on(pip_conf):
    pip_conf.write_text("[install]\nfind-links =\n  first\n  second\nno-index = yes\n")
    flags = " ".join(install.uv_flags(install.pip_settings()))
    assert "--find-links first --find-links second" in flags
    assert "--no-index" in flags


def test_index_with_a_password_stays_off_the_command_line():
    settings = {"index-url": "http://user:secret@127.0.0.1/simple"}
    assert install.uv_variables(settings) == {"UV_INDEX_URL": settings["index-url"]}
    assert "secret" not in " ".join(install.uv_flags(settings))


def test_bytecode_is_compiled_unless_pip_is_told_not_to():
    assert "--compile-bytecode" in install.uv_flags({})
    assert "--compile-bytecode" not in install.uv_flags({"compile": "false"})
