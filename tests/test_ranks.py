"""Tests whole runs on several ranks."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest
import safetensors.torch

from asyncrl.session.ranks import as_rank_zero
from asyncrl.training.distributed import DistributedTrainer
from benchmarks.harness.audit import dropping_a_group, replay
from benchmarks.harness.namespaces import in_namespaces
from benchmarks.harness.runs import is_alive, wait_until
from tests import commands
from tests.stage_project import PAIRS

pytestmark = pytest.mark.system

LARGE_EPS = "optimizer.eps=1e-3"  # With a tiny one, a gradient's rounding would decide the sign of a whole step.


def largest_difference(adapter, other):
    tensors = safetensors.torch.load(adapter)
    other_tensors = safetensors.torch.load(other)
    return max((tensors[name] - other_tensors[name]).abs().max().item() for name in other_tensors)


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def rank_1(process):
    """Returns the second rank of a command that has two."""
    (rank,) = (child for child in descendants(process) if is_alive(child) and child.name() == "ranks")
    return rank


def run_under_torchrun(arguments, ranks, cwd):
    """Runs a command in its own network namespace, because torchrun listens on every address."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command = in_namespaces([*torchrun, "-m", "asyncrl", *arguments])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("sharded", ["false", "true"])
async def test_killed_rank_restarts_from_the_checkpoint_and_every_group_is_trained_once(project, files, sharded):
    project.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(48)])
    settings = ["steps=", "epochs=1", "learner.ranks=2", f"learner.sharded={sharded}", "loss.kl_coef=0.1", LARGE_EPS]
    log = project.folder / "log"
    with commands.running("train", project.config, *settings, log=log) as process:
        wait_until(lambda: len(project.metrics()) >= 13)
        rank_1(process).kill()
        assert commands.exit_status(process) == 0
    assert "Resuming after step 10" in log.read_text()
    assert sorted(rollout["problem"]["n"] for rollout in project.rollouts()) == list(range(48))
    assert [line["step"] for line in project.metrics()] == list(range(1, 25))

    # The replay has two ranks too: one rank rounds differently, and the steps magnify that.
    config = project.load(*settings)
    async with as_rank_zero(config.learner, asyncio.Event()) as ranks:

        def new_trainer():
            is_sharded = config.learner.sharded
            return DistributedTrainer(ranks, files, config.lora, "float32", config.seed, None, (), is_sharded)

        replayed = replay(project, trainer=new_trainer())
        with_a_group_missing = replay(project, dropping_a_group(12), new_trainer())
    assert replayed == project.weights()
    assert with_a_group_missing != project.weights()


async def test_checkpoint_resumes_on_other_numbers_of_ranks_and_under_torchrun(stage_project):
    stage_project.write(PAIRS)
    settings = [LARGE_EPS, "optimizer.learning_rate=1e-3"]
    await stage_project.run("dpo", "steps=60", *settings, run="one-rank")
    dpo = ["dpo", stage_project.config_file("dpo"), f"run_dir={stage_project.folder / 'dpo'}", *settings]

    assert commands.run(*dpo, "steps=2", cwd=stage_project.folder).returncode == 0

    result = run_under_torchrun([*dpo, "steps=4", "learner.sharded=true"], ranks=3, cwd=stage_project.folder)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("3 ranks, which divide") == 1

    log = stage_project.folder / "log"
    with commands.running(*dpo, "steps=60", "learner.ranks=2", log=log) as process:
        wait_until(lambda: len(stage_project.lines("dpo/metrics.jsonl")) > 6)
        rank_1(process).kill()
        assert commands.exit_status(process) == 0
    assert "Starting it again" in log.read_text()
    assert largest_difference(stage_project.weights("dpo"), stage_project.weights("one-rank")) < 1e-5


def test_frozen_rank_is_given_up(stage_project):
    stage_project.write(PAIRS)
    settings = ["steps=50", "learner.ranks=2", "learner.health_timeout=10"]
    log = stage_project.folder / "log"
    with commands.running("dpo", stage_project.config_file("dpo"), *settings, log=log) as process:
        wait_until(lambda: "step 12/" in log.read_text())
        rank_1(process).suspend()
        assert commands.exit_status(process) == 0
    assert "Rank 0 has lost the others" in log.read_text()
    assert "Traceback" not in log.read_text()


def test_ranks_listen_only_on_loopback_and_end_with_their_command(project):
    log = project.folder / "log"
    with commands.running("learner", project.config, "learner.ranks=2", log=log) as process:
        wait_until(lambda: "2 ranks" in log.read_text())
        children = descendants(process)
        connections = [connection for child in children for connection in child.net_connections()]
        listening = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
        process.kill()
        wait_until(lambda: not any(map(is_alive, children)), 60)
