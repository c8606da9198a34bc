"""Checks the wheel, the message on other systems, and that ops/install.py gives uv the user's pip settings."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ops import install

ROOT = Path(__file__).parents[2]
ON_ANOTHER_SYSTEM = """
import platform, runpy, sys
platform.system = lambda: "Windows"
sys.modules.update(fcntl=None, resource=None, termios=None)  # Importing these now fails, as it does on Windows.
runpy.run_module("asyncrl", run_name="__main__")
"""


def test_wheel_has_every_file_of_the_package_and_the_typing_marker(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [file for file in (ROOT / "asyncrl").rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    assert packed == {str(file.relative_to(ROOT)) for file in files}
    assert "asyncrl/py.typed" in packed


def test_constraints_pin_an_allowed_version_of_each_dependency_and_tracker():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = list(project["dependencies"])
    for tracker in ("mlflow", "tensorboard", "wandb"):
        lines += project["optional-dependencies"][tracker]
    pins = [line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    versions = {canonicalize_name(name): version for name, version in pins}
    for requirement in map(Requirement, lines):
        assert versions[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_command_on_another_system_says_in_one_line_that_it_needs_linux():
    command = [sys.executable, "-c", ON_ANOTHER_SYSTEM, "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    (line,) = result.stderr.splitlines()
    assert "needs Linux" in line
    assert "Windows" in line
    assert result.returncode == 1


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
