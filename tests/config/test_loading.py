import re
from pathlib import Path

import pytest

from asyncrl.config import Config, load_config, override_rollout
from asyncrl.config.services import Rollout
from asyncrl.config.validation import validate
from asyncrl.runtime.errors import UserError


def test_paths_in_a_file_are_relative_to_it_and_overrides_to_the_current_folder(project, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(here := tmp_path_factory.mktemp("elsewhere"))
    config = project.load("env.letters.eval_data=held.jsonl")
    assert Path(config.run_dir) == project.run
    assert Path(config.env["letters"].data) == project.folder / "train.jsonl"
    assert Path(config.env["letters"].eval_data) == here / "held.jsonl"
    assert project.load("rollout.sglang.command=env/python -m x").rollout.sglang.command == f"{here}/env/python -m x"
    assert Path(load_config("arithmetic").run_dir) == here / "runs/arithmetic"


def test_overrides_are_toml_or_else_text_and_an_empty_one_unsets(project):
    config = project.load(
        "steps=", "optimizer.learning_rate=1e-4", "loss.name=ppo", 'sampling.stop=["x"]', "run_dir=01"
    )
    assert (config.steps, config.optimizer.learning_rate, config.loss.name) == (None, 1e-4, "ppo")
    assert (config.sampling.stop, Path(config.run_dir).name) == (["x"], "01")


def test_environment_overrides_only_the_sampling_keys_that_it_sets(project):
    config = project.load("env.letters.sampling.temperature=0.5")
    for each in (config, validate(Config, config.resolved())):
        assert (each.sampling_for("letters").temperature, each.sampling_for("letters").max_tokens) == (0.5, 6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_by_a_windows_editor_reads_the_same(project, encoding):
    expected = project.load()
    project.config.write_bytes(project.config.read_text().replace("\n", "\r\n").encode(encoding))
    assert project.load() == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stepz=3", 'Unknown key "stepz". Did you mean "steps"?'),
        ("optimizer.lr=1", 'Did you mean "learning_rate"?'),
        ("learning_rate=1", 'Did you mean "optimizer.learning_rate"?'),
        ("lora.steps=1", 'Did you mean "steps", above the first [table]?'),
        ("steps=many", 'steps = "many": it should be a valid integer'),
        ("steps=true", "does not take true or false"),
        ("optimizer.learning_rate=nan", "finite"),
        ("group_size=1", "greater than or equal to 2"),
        ("sampling.top_p=0.9", "biases the gradient"),
        ("env.letters.sampling.top_k=5", "biases the gradient"),
        ("sampling.temperature=0", "greater than 0"),
        ("learner.listen=localhost:80", "tcp://HOST:PORT"),
        ("optimizer.minibatches=3", "more than groups_per_step"),
        ("lora.use_rslora=true", "multiply lora.alpha by the square root"),
        ("lora.alpha_pattern={q_proj = 1}", "SGLang scales every layer by alpha / rank"),
        ("rollout.url=127.0.0.1:30000", "http://HOST:PORT"),
        ("rollout.sglang.args=--api-key=secret", "sets --api-key itself"),
        ("rollout.sglang.args=--x 'open", "No closing quotation"),
        ("rollout.sglang.segment=4", 'Did you mean "segment_tokens"?'),
        ("lora=4", "lora must be a table"),
        ("steps", "key=value"),
        ("model=", "model is not set"),
        ("env=", "There is no environment"),
    ],
)
def test_fault_is_named_with_its_fix(project, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        project.load(override)


def test_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"no config file or recipe .*arithmetic"):
        load_config("nowhere.toml")
    (tmp_path / "bad.toml").write_text("steps = = 3")
    with pytest.raises(UserError, match=r"not valid TOML.*line 1"):
        load_config(str(tmp_path / "bad.toml"))


def test_worker_may_override_only_its_own_table():
    assert override_rollout(Rollout(max_groups=3), ["rollout.patience=5"]) == Rollout(max_groups=3, patience=5)
    with pytest.raises(UserError, match=r"Give .* to the learner"):
        override_rollout(Rollout(), ["sampling.temperature=2"])
