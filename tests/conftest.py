"""Fixtures for every test: tiny models, and projects on disk that use them."""

import functools
import os

import pytest

import benchmarks.harness.preload  # noqa: F401 - It comes first because it imports the large libraries quickly.

# isort: split
import torch

from asyncrl.models.files import ModelFiles
from benchmarks.harness.runs import Project
from benchmarks.harness.tiny import save_model
from tests.seeing import save_seeing_model
from tests.staging import Staging

torch.set_num_threads(1)
os.environ.update(TINKER_BASE_URL="http://127.0.0.1:1", TINKER_TELEMETRY="0")  # Tinker's SDK calls a hosted service.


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


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """The folder of a tiny model whose context is long enough for tools and for a judge's prompts."""
    return save_model(tmp_path_factory.mktemp("long-context"), max_position_embeddings=4096)


@pytest.fixture
def roomy(tmp_path, roomy_model):
    """A project whose model has a long context."""
    return Project(tmp_path, roomy_model)


@pytest.fixture
def staging(tmp_path, files):
    return Staging(tmp_path, files.name)


@pytest.fixture(scope="session")
def seeing_files(tmp_path_factory):
    """A function that returns the files of a tiny vision-language model of a given family."""

    @functools.cache
    def build(family="idefics3"):
        folder = save_seeing_model(tmp_path_factory.mktemp(family), family)
        return ModelFiles(str(folder))

    return build
