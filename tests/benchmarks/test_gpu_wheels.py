"""Wheels are gathered for another machine, and unpacked there. pip reads a folder of made-up wheels."""

import sys
import zipfile

import pytest

from benchmarks.gpu import wheels


def write_wheel(folder, name, version="1.0", requires=(), tag="py3-none-any"):
    folder.mkdir(exist_ok=True)
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        archive.writestr(f"{name}.py", "")
        archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(metadata) + "\n")
        archive.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")


def test_gathering_follows_dependencies_as_the_other_machine_would(tmp_path, monkeypatch):
    index = tmp_path / "index"
    requires = ["torch", "native; python_version == '3.10'", "plugin; extra == 'more'", "other; extra == 'other'"]
    write_wheel(index, "top", requires=[*requires, "newer; python_version >= '3.11'"])
    write_wheel(index, "plugin")
    write_wheel(index, "native", tag="cp310-cp310-manylinux_2_28_x86_64")
    write_wheel(tmp_path / "gathered", "stale")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    wheels.gather(["top[more]", "transformers"], "3.10", tmp_path / "gathered")
    names = {wheel.name.partition("-")[0] for wheel in (tmp_path / "gathered").iterdir()}
    assert names == {"top", "plugin", "native"}


def test_gathering_more_than_can_be_carried_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(wheels, "_download", lambda requirements, version, folder: write_wheel(folder, "top"))
    monkeypatch.setattr(wheels, "MAX_GATHERED_MIB", 0)
    with pytest.raises(SystemExit, match="0 MiB"):
        wheels.gather(["top"], "3.12", tmp_path / "gathered")


def test_only_what_the_machine_lacks_is_unpacked(tmp_path):
    write_wheel(tmp_path, "absent", requires=["pytest", "psutil>=999"])
    for name in ("pytest", "psutil", "unneeded"):
        write_wheel(tmp_path, name, version="999")
    assert wheels.unpack_needed(["absent"], tmp_path, tmp_path / "site") == (["absent", "psutil"], [])
    assert {file.stem for file in (tmp_path / "site").glob("*.py")} == {"absent", "psutil"}


def test_requirements_that_no_usable_wheel_meets_are_named(tmp_path):
    other_python = f"cp3{sys.version_info.minor + 1}"
    write_wheel(tmp_path, "foreign", tag=f"{other_python}-{other_python}-manylinux_2_17_x86_64")
    write_wheel(tmp_path, "top", requires=["absent>=2"])
    _, missing = wheels.unpack_needed(["top", "foreign", "torch>=999"], tmp_path, tmp_path / "site")
    assert missing == ["absent>=2", "foreign", "torch>=999"]


def test_requirements_are_read_from_the_project():
    assert any(requirement.startswith("pydantic") for requirement in wheels.project_requirements())
