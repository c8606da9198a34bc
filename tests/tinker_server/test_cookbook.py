"""The Cookbook's recipes, unedited, as programs of their own. Only their settings and their data differ."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest

from asyncrl.weights.adapter import read_peft_folder
from benchmarks.harness.runs import wait_until
from benchmarks.harness.tinker_server import TinkerServer
from tests.cookbook_project import MODEL, read_metrics, write_cookbook_project

pytestmark = pytest.mark.system

RENDERER = "renderer_name=qwen3_instruct"
RESUME = "behavior_if_log_dir_exists=resume"
CHAT_SL = ["recipes.chat_sl.train", RENDERER, RESUME, "dataset=chats.jsonl", "batch_size=4", "learning_rate=0.003"]
MATH_RL = ["recipes.math_rl.train", RENDERER, RESUME, "groups_per_batch=8", "group_size=8", "learning_rate=0.003"]

OFF_POLICY_DISTILLATION = """
import asyncio, sys
from tinker_cookbook.distillation import train_off_policy
from tinker_cookbook.distillation.datasets import TeacherConfig
from tinker_cookbook.recipes.chat_sl.train import get_dataset_builder

model, teacher = sys.argv[1:]
data = get_dataset_builder("chats.jsonl", model, "qwen3_instruct", 100, 4)
taught = train_off_policy.DatasetWithTeacher(
    dataset_builder=data, teacher_config=TeacherConfig(base_model=model, load_checkpoint_path=teacher)
)
config = train_off_policy.Config(
    model_name=model, recipe_name="test", dataset_configs=[taught], learning_rate=0.003, batch_size=4, max_steps=12,
    log_path="student",
)
asyncio.run(train_off_policy.main(config))
"""


class Cookbook:
    """Runs recipes against a server of their own."""

    def __init__(self, server, environment):
        self.server = server
        self._environment = os.environ | environment | server.environment | {"OMP_NUM_THREADS": "1"}

    def start(self, *arguments):
        command = [sys.executable, *arguments]
        options = {"cwd": self.server.folder, "env": self._environment, "text": True}
        with (self.server.folder / "recipe.log").open("w") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, **options)

    def start_recipe(self, name, module, *settings):
        return self.start("-m", f"tinker_cookbook.{module}", f"model_name={MODEL}", f"log_path={name}", *settings)

    def wait(self, process, status=0):
        try:
            process.wait(300)
        finally:
            process.kill()
        output = (self.server.folder / "recipe.log").read_text()
        assert process.returncode == status, output[-5000:]
        return output

    def run(self, name, *recipe):
        self.wait(self.start_recipe(name, *recipe))
        return self.metrics(name)

    def metrics(self, name):
        return read_metrics(self.server.folder / name)


@pytest.fixture
def cookbook(tmp_path):
    environment = write_cookbook_project(tmp_path)
    with TinkerServer(tmp_path, MODEL) as server:
        yield Cookbook(server, environment)


def series(metrics, name):
    return [line[name] for line in metrics if name in line]


def last_path(cookbook, name, kind):
    last_line = (cookbook.server.folder / name / "checkpoints.jsonl").read_text().splitlines()[-1]
    return json.loads(last_line)[kind]


def test_supervised_recipe_learns_and_its_result_teaches_a_student(cookbook):
    losses = series(cookbook.run("teacher", *CHAT_SL, "max_steps=12", "rolling_save_every=2"), "train_mean_nll")
    assert len(losses) == 12
    assert losses[-1] < losses[0] / 2
    kept = [path.name for path in cookbook.server.checkpoints.glob("*/weights/*")]
    assert kept == ["final"]

    cookbook.wait(cookbook.start("-c", OFF_POLICY_DISTILLATION, MODEL, last_path(cookbook, "teacher", "sampler_path")))
    losses = series(cookbook.metrics("student"), "train/loss:sum")
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("mode", [["loss_fn=cispo"], ["loss_fn=ppo", "max_steps_off_policy=2"]], ids=["sync", "async"])
def test_rl_recipe_raises_the_reward(cookbook, mode):
    # A random model gets no sum right. What it can learn is to end its reply in time, for which it gets 0.1.
    metrics = cookbook.run("rl", *MATH_RL, "max_tokens=30", "max_steps=30", *mode)
    formats = series(metrics, "env/all/format")
    assert len(formats) == 30
    assert sum(formats[-5:]) / 5 > sum(formats[:3]) / 3 + 0.2
    assert abs(series(metrics, "optim/kl_sample_train_v1")[0]) < 1e-4


def test_rl_recipe_with_its_default_loss_is_told_what_to_set(cookbook):
    output = cookbook.wait(cookbook.start_recipe("rl", *MATH_RL, "max_tokens=30", "max_steps=1"), status=1)
    assert 'Set loss_fn to "ppo"' in output


def test_dpo_recipe_starts_at_log_2_and_learns(cookbook):
    settings = [RENDERER, RESUME, "batch_size=4", "learning_rate=0.001", "max_steps=6"]
    losses = series(cookbook.run("dpo", "recipes.preference.dpo.train", *settings), "dpo_loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert losses[-1] < losses[0] / 2


def test_recipe_fails_clearly_when_the_server_is_killed_and_resumes_as_if_it_had_not_been(cookbook):
    recipe = ["recipes.sl_loop", "batch_size=4", "learning_rate=0.003", "save_every=5"]
    process = cookbook.start_recipe("killed", *recipe)
    wait_until(lambda: len(cookbook.metrics("killed")) > 12 or process.poll() is not None)
    cookbook.server.kill()
    cookbook.server.start()
    assert "create_training_client_from_state_with_optimizer" in cookbook.wait(process, status=1)

    # A copy resumes from the first checkpoint, and so repeats without a kill the steps that follow it.
    folder = cookbook.server.folder
    shutil.copytree(folder / "killed", folder / "calm")
    checkpoints = folder / "calm/checkpoints.jsonl"
    checkpoints.write_text(checkpoints.read_text().splitlines(keepends=True)[0])
    finals = []
    for name in ("killed", "calm"):
        cookbook.run(name, *recipe)
        finals.append(read_peft_folder(cookbook.server.folder_of(last_path(cookbook, name, "state_path"))))
    assert finals[0] == finals[1]
