"""Gathers wheels where there is a network, and unpacks those that a machine without one lacks.

Both follow pyproject.toml's dependencies through each package's own metadata, so there is no list of wheels to keep.
"""

import importlib.metadata
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

from benchmarks.gpu import ROOT

# The GPU machine must have these, with their own dependencies: they are large, or their versions must suit each other.
PREINSTALLED = frozenset(
    {"accelerate", "huggingface-hub", "numpy", "pyarrow", "safetensors", "scipy", "tokenizers", "torch", "transformers"}
)
TEST_REQUIREMENTS = ("hypothesis", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist")
MAX_GATHERED_MIB = 48  # This leaves room for the checkout in an upload of 64 MiB.
# pip matches a platform tag exactly, so each version of glibc that wheels are built for is named.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(5, 35))]


@dataclass(frozen=True)
class Package:
    """An installed package, or one in a wheel."""

    distribution: importlib.metadata.Distribution
    wheel: Path | None = None


def project_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return [*project["dependencies"], *TEST_REQUIREMENTS]


def gather(requirements: Iterable[str], python_version: str, folder: Path) -> None:
    """Replaces `folder` with wheels for x86-64 Linux, at the versions of constraints.txt."""
    wanted = [text for text in requirements if _name(Requirement(text)) not in PREINSTALLED]
    target = {
        "python_version": python_version,
        "python_full_version": f"{python_version}.0",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": "x86_64",
    }
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    requested: set[str] = set()
    while True:  # Each round downloads the dependencies of the round before.
        _, unmet = _resolve(wanted, _read_wheels(folder.glob("*.whl")), target)
        missing = {text for text in unmet if _name(Requirement(text)) not in PREINSTALLED}
        if not missing:
            break
        if missing <= requested:
            sys.exit(f"pip downloaded no wheel for {', '.join(sorted(missing))}. Check constraints.txt.")
        _download(sorted(missing), python_version, folder)
        requested |= missing
    sizes = [wheel.stat().st_size for wheel in folder.iterdir()]
    mebibytes = sum(sizes) / 2**20
    print(f"{folder} holds {len(sizes)} wheels of {mebibytes:.0f} MiB. Copy it to the GPU machine with the checkout.")
    if mebibytes > MAX_GATHERED_MIB:
        sys.exit(f"That is more than {MAX_GATHERED_MIB} MiB. Delete the wheels of packages that the machine has.")


def unpack_needed(requirements: Iterable[str], folder: Path, site: Path) -> tuple[list[str], list[str]]:
    """Unpacks into `site` the wheels of packages that are absent here, or at an unsuitable version.

    Returns the names of the packages that were unpacked, and the requirements that are still not met.
    """
    installed = [Package(distribution) for distribution in importlib.metadata.distributions()]
    supported_tags = set(sys_tags())
    compatible = [wheel for wheel in folder.glob("*.whl") if parse_wheel_filename(wheel.name)[3] & supported_tags]
    used, missing = _resolve(requirements, installed + _read_wheels(compatible), {})
    unpacked = []
    for package in used:
        if package.wheel:
            with zipfile.ZipFile(package.wheel) as archive:
                archive.extractall(site)
            unpacked.append(package.distribution.name)
    return sorted(unpacked), missing


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _read_wheels(wheels: Iterable[Path]) -> list[Package]:
    packages = []
    for wheel in wheels:
        distributions = importlib.metadata.distributions(path=[str(wheel)])
        packages += [Package(distribution, wheel) for distribution in distributions]
    return packages


def _resolve(
    requirements: Iterable[str], packages: Iterable[Package], target: Mapping[str, str]
) -> tuple[set[Package], list[str]]:
    """Returns the packages that meet the requirements and their dependencies, and the requirements that none meets.

    Of several suitable packages the first is used. `target` holds the markers in which a machine differs from this one.
    """
    by_name: dict[str, list[Package]] = {}
    for package in packages:
        by_name.setdefault(canonicalize_name(package.distribution.name or ""), []).append(package)
    used = set()
    missing = set()
    seen = set()
    pending = _applicable(requirements, (), target)
    while pending:
        requirement = pending.pop()
        if requirement in seen:
            continue
        seen.add(requirement)
        candidates = by_name.get(_name(requirement), [])
        suitable = [
            each for each in candidates if requirement.specifier.contains(each.distribution.version, prereleases=True)
        ]
        if not suitable:
            missing.add(f"{requirement.name}{requirement.specifier}")
        elif _name(requirement) not in PREINSTALLED:
            used.add(suitable[0])
            pending += _applicable(suitable[0].distribution.requires or (), requirement.extras, target)
    return used, sorted(missing)


def _applicable(requirements: Iterable[str], extras: Iterable[str], target: Mapping[str, str]) -> list[Requirement]:
    """Returns the requirements whose markers hold on the target machine, with these extras."""
    environments = [{**target, "extra": extra} for extra in ("", *extras)]
    parsed = [Requirement(text) for text in requirements]
    return [each for each in parsed if not each.marker or any(map(each.marker.evaluate, environments))]


def _download(requirements: list[str], python_version: str, folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
    command += ["--only-binary=:all:", f"--python-version={python_version}", "--implementation=cp"]
    command += [f"--platform={platform}" for platform in PLATFORMS]
    command += [f"--constraint={ROOT / 'constraints.txt'}", f"--dest={folder}", *requirements]
    if subprocess.run(command, check=False).returncode != 0:
        sys.exit("pip could not download the wheels. If this Python has no pip, run `python -m ensurepip` first.")
