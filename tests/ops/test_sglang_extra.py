"""The versions that `make test-sglang-extra` tests are those that SGLang's own metadata demands."""

import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.sglang

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(file):
    lines = [line for line in (ROOT / file).read_text().splitlines() if not line.startswith("#")]
    return {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}


def in_sglangs_environment(name):
    (site,) = ROOT.glob(".venv-sglang/lib/*/site-packages")
    (distribution,) = distributions(name=name, path=[str(site)])
    return distribution


def demands(name):
    """Returns the versions that a package in SGLang's environment accepts of each of its dependencies."""
    requirements = map(Requirement, in_sglangs_environment(name).requires)
    applicable = [each for each in requirements if each.marker is None or each.marker.evaluate({"extra": ""})]
    return {canonicalize_name(each.name): each.specifier for each in applicable}


def test_tested_sglang_is_the_release_that_the_extra_names():
    (extra,) = map(Requirement, PROJECT["optional-dependencies"]["sglang"])
    assert in_sglangs_environment("sglang").version in {clause.version for clause in extra.specifier}


@pytest.mark.parametrize("package", ["sglang", "transformers"])
def test_every_tested_version_but_torchs_is_one_that_the_extra_allows(package):
    overlay = pins("ops/sglang-extra/requirements.txt")
    tested = pins("constraints.txt") | overlay
    used = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]} | set(overlay)
    demanded = {name: versions for name, versions in demands(package).items() if name in used - {"torch"}}
    assert "tokenizers" in demanded
    assert {name: str(versions) for name, versions in demanded.items() if tested[name] not in versions} == {}


def test_manual_names_the_torch_that_sglang_demands_and_the_one_that_is_tested():
    (demanded,) = demands("sglang")["torch"]
    tested = pins("constraints.txt")["torch"]
    assert f"| torch | {demanded.version} | {tested}," in (ROOT / "docs/scaling.md").read_text()
