"""The GPU command's parts at the tiny size. They run in this process, which saves importing torch for each."""

import runpy
import sys

import numpy as np
import pytest

from benchmarks.gpu.__main__ import BUILD_MODEL, plan_parts

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")


@pytest.fixture
def run_part(tmp_path, monkeypatch, capfd):
    """Builds the model, and returns a function that runs a part by name and returns its output."""
    commands = {part.name: part.command for part in plan_parts("tiny", 989, tmp_path)}

    def run(name):
        _python, _flag, *arguments = commands[name]
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_module(arguments[0], run_name="__main__")
        return capfd.readouterr().out

    run(BUILD_MODEL)
    return run


def test_both_trainers_are_timed_and_agree(run_part):
    assert run_part("trainer").count("tokens a second") == 3
    assert run_part("baseline").count("times as fast") == 3


def test_both_samplers_are_timed(run_part):
    assert "of `generate`" in run_part("sampling")


def test_logprobs_that_disagree_fail_the_comparison(run_part, tmp_path):
    run_part("trainer")
    saved = tmp_path / "short replies.npz"
    results = dict(np.load(saved))
    np.savez(saved, seconds=results["seconds"], logprobs=np.roll(results["logprobs"], 1))
    with pytest.raises(SystemExit, match="logprobs differ"):
        run_part("baseline")


@pytest.mark.system
def test_whole_loop_takes_its_steps(run_part):
    assert "took 3 steps" in run_part("loop")
