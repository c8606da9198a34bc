import functools
import os

import pytest
import torch

from asyncrl.models.files import ModelFiles
from tests import tiny
from tests.runs import Project
from tests.seeing import save_seeing_model
from tests.staging import Staging

torch.set_num_threads(1)
os.environ.update(TINKER_BASE_URL="http://127.0.0.1:1", TINKER_TELEMETRY="0")  # its SDK calls a hosted service


@pytest.fixture(scope="session")
def model_files(tmp_path_factory):
    @functools.cache
    def build(architecture):
        return ModelFiles(str(tiny.save_model(tmp_path_factory.mktemp(architecture), architecture)))

    return build


@pytest.fixture(scope="session")
def files(model_files):
    return model_files("llama")


@pytest.fixture
def project(tmp_path, files):
    return Project(tmp_path, files.name)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=4096)


@pytest.fixture
def roomy(tmp_path, roomy_model):
    """A project whose model has the context for tools and briefs."""
    return Project(tmp_path, roomy_model)


@pytest.fixture
def staging(tmp_path, files):
    return Staging(tmp_path, files.name)


@pytest.fixture(scope="session")
def seeing_files(tmp_path_factory):
    @functools.cache
    def build(family="idefics3"):
        return ModelFiles(str(save_seeing_model(tmp_path_factory.mktemp(family), family)))

    return build
