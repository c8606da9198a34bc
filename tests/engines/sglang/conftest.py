"""Makes the tests' SGLang servers start quickly, and records their answers."""

import functools

import pytest

from asyncrl.engines.sglang.client import Client
from asyncrl.models.files import ModelFiles
from benchmarks.harness.families import TEXT_CONFIGS, save_family_model
from tests.engines.sglang.servers import disabled_models

MODEL_MODULES = ("llama", "qwen3_vl", "glm4_moe")


@pytest.fixture(scope="session", autouse=True)
def few_architectures():
    """Tells SGLang to load only the tests' models. Importing its hundreds of others takes a quarter of a start."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SGLANG_DISABLED_MODEL_ARCHS", disabled_models(MODEL_MODULES))
        yield


@pytest.fixture(scope="session")
def served_files(tmp_path_factory):
    """Like `family_files`, but with sizes of experts that SGLang does not pad. It pads them only on a CPU."""

    @functools.cache
    def build(family, **changes):
        sizes = {name: 64 for name in TEXT_CONFIGS[family] if name.endswith("intermediate_size")}
        return ModelFiles(str(save_family_model(tmp_path_factory.mktemp(family), family, **sizes, **changes)))

    return build


@pytest.fixture
def generations(monkeypatch):
    """A list that gets the `meta_info` of each answer to /generate."""
    seen = []
    call = Client.call

    async def recording_call(self, route, *arguments, **options):
        answer = await call(self, route, *arguments, **options)
        if route == "/generate":
            seen.append(answer["meta_info"])
        return answer

    monkeypatch.setattr(Client, "call", recording_call)
    return seen
