"""The Cookbook's two hand-written loops in this process, with nothing but their imports changed."""

import importlib.util
from pathlib import Path

import pytest

from tests import commands
from tests.cookbook_project import MODEL, read_metrics, write_cookbook_project

ONLY_THE_CLIENT = {"import tinker": "import asyncrl as tinker"}
THE_RENDERER_TOO = ONLY_THE_CLIENT | {
    "from tinker import types": "from asyncrl import types",
    "from tinker.types.tensor_data import TensorData": "from asyncrl import TensorData",
    "from tinker_cookbook import checkpoint_utils, cli_utils, model_info, renderers": (
        "from tinker_cookbook import checkpoint_utils, cli_utils\nfrom asyncrl import model_info, renderers"
    ),
    "from tinker_cookbook.supervised.data import conversation_to_datum": "from asyncrl import conversation_to_datum",
    "from tinker_cookbook.tokenizer_utils import get_tokenizer": "from asyncrl import get_tokenizer",
}

# A random model never writes \boxed{2}, and a step without any reward is skipped. So the test replaces the grader.
WITH_ANOTHER_REWARD = """
import runpy
loop = runpy.run_path("loop.py")
loop["main"].__globals__["get_reward"] = lambda response, answer: float(len(response) % 2)
loop["chz"].nested_entrypoint(loop["main"])
"""

pytestmark = [
    pytest.mark.system,
    pytest.mark.parametrize("imports", [ONLY_THE_CLIENT, THE_RENDERER_TOO], ids=["client", "renderer"]),
]


@pytest.fixture
def run_loop(tmp_path, monkeypatch, imports):
    for name, value in write_cookbook_project(tmp_path).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "graded.py").write_text(WITH_ANOTHER_REWARD)

    def run(recipe, program, *settings):
        source = Path(importlib.util.find_spec(f"tinker_cookbook.recipes.{recipe}").origin).read_text()
        (tmp_path / "loop.py").write_text("\n".join(imports.get(line, line) for line in source.splitlines()))
        finished = commands.run_python(program, f"model_name={MODEL}", "log_path=log", *settings, cwd=tmp_path)
        assert finished.returncode == 0, finished.stderr
        return read_metrics(tmp_path / "log")

    return run


def test_sl_loop_learns(run_loop):
    metrics = run_loop("sl_loop", "loop.py", "batch_size=2", "learning_rate=0.003", "save_every=5", "max_steps=30")
    assert metrics[-1]["train_mean_nll"] < metrics[0]["train_mean_nll"] / 2


def test_rl_loop_takes_its_steps(run_loop):
    metrics = run_loop("rl_loop", "graded.py", "batch_size=4", "group_size=8", "max_tokens=8", "loss_fn=gspo")
    assert [line["grad_norm"] > 0 for line in metrics] == [True, True]
