"""Fixtures for every test: tiny models, and projects on disk that use them."""

import functools
import os
import re

import pytest

import benchmarks.harness.preload  # noqa: F401 - It comes first because it imports the large libraries quickly.

# isort: split
import torch
import transformers
from packaging.version import Version

from asyncrl.models.files import ModelFiles
from benchmarks.harness.families import save_family_model
from benchmarks.harness.runs import Project
from benchmarks.harness.tiny import DEVICES, save_model
from tests.stage_project import StageProject
from tests.tiny_vision import save_vision_model

torch.set_num_threads(1)
os.environ.update(TINKER_BASE_URL="http://127.0.0.1:1", TINKER_TELEMETRY="0")  # Tinker's SDK calls a hosted service.


def pytest_collection_modifyitems(items):
    """An older transformers gives no fast paths to Granite or to LFM2, our "recurrent" model: see docs/scaling.md."""
    if Version(transformers.__version__) >= Version("5.27"):
        return
    for item in items:
        if re.search(r"\[.*\b(lfm2|recurrent|granitemoe)\b", item.name):
            item.add_marker(pytest.mark.xfail(reason=f"transformers {transformers.__version__}"))


@pytest.fixture(scope="session")
def model_files(tmp_path_factory):
    """A function that returns the files of a tiny language model of a given architecture."""

    @functools.cache
    def build(architecture):
        folder = save_model(tmp_path_factory.mktemp(architecture), architecture)
        return ModelFiles(str(folder))

    return build


@pytest.fixture(scope="session")
def files(model_files):
    return model_files("llama")


@pytest.fixture
def project(tmp_path, files):
    return Project(tmp_path, files.name)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setattr("asyncrl.training.trainer.may_compile", lambda device: False)  # It takes a minute a model.
    return DEVICES[request.param]


@pytest.fixture(scope="session")
def long_context_model(tmp_path_factory):
    """The folder of a tiny model whose context is long enough for tools and for a judge's prompts."""
    return save_model(tmp_path_factory.mktemp("long-context"), max_position_embeddings=4096)


@pytest.fixture
def long_context_project(tmp_path, long_context_model):
    """A project whose model has a long context."""
    return Project(tmp_path, long_context_model)


@pytest.fixture
def stage_project(tmp_path, files):
    return StageProject(tmp_path, files.name)


@pytest.fixture(scope="session")
def vision_files(tmp_path_factory):
    """A function that returns the files of a tiny vision-language model of a given family."""

    @functools.cache
    def build(family="idefics3"):
        folder = save_vision_model(tmp_path_factory.mktemp(family), family)
        return ModelFiles(str(folder))

    return build


@pytest.fixture(scope="session")
def family_files(tmp_path_factory):
    """A function that returns the files of a tiny model of a given family."""

    @functools.cache
    def build(family):
        return ModelFiles(str(save_family_model(tmp_path_factory.mktemp(family), family)))

    return build
