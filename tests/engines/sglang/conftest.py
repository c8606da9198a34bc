"""Makes the tests' SGLang servers start quickly."""

import pytest

from tests.engines.sglang.servers import ROOT

MODEL_MODULES = ("llama", "qwen3_vl")


@pytest.fixture(scope="session", autouse=True)
def few_architectures():
    """Tells SGLang to load only the tests' models. Importing its hundreds of others takes a quarter of a start."""
    files = ROOT.glob(".venv-sglang/lib/*/site-packages/sglang/srt/models/*.py")
    unused = [file.stem for file in files if file.stem not in MODEL_MODULES]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SGLANG_DISABLED_MODEL_ARCHS", ",".join(unused))
        yield
