"""Whole runs on several ranks."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest
import safetensors.torch

from asyncrl.session.ranks import leading
from asyncrl.training.distributed import DistributedTrainer
from tests.audit import replay
from tests.runs import command, is_alive, started, wait_until
from tests.staging import PAIRS

pytestmark = pytest.mark.system

STEADY = "optimizer.eps=1e-3"  # with a tiny one, a gradient's rounding would decide the sign of a whole step


def distance(ours, theirs):
    ours, theirs = map(safetensors.torch.load, (ours, theirs))
    return max((ours[name] - theirs[name]).abs().max().item() for name in theirs)


def other_ranks(process):
    return [
        each
        for each in process.children(recursive=True)
        if is_alive(each) and "asyncrl.session.ranks" in each.cmdline()
    ]


@pytest.mark.parametrize("sharded", ["false", "true"])
async def test_killed_rank_restarts_from_the_checkpoint_and_every_group_is_trained_once(project, files, sharded):
    project.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(48)])
    settings = "steps=", "epochs=1", "learner.ranks=2", f"learner.sharded={sharded}", "loss.kl_coef=0.1", STEADY
    with started("train", project.config, *settings, log=project.folder / "log") as process:
        wait_until(lambda: len(project.metrics()) >= 13)
        (rank,) = other_ranks(process)
        rank.kill()
        assert process.wait(200) == 0
    assert "Resuming after step 10" in (project.folder / "log").read_text()
    assert sorted(each["problem"]["n"] for each in project.rollouts()) == list(range(48))
    assert [line["step"] for line in project.metrics()] == list(range(1, 25))
    config, replays = project.load(*settings), []
    async with leading(config.learner, asyncio.Event()) as team:  # one rank rounds otherwise, and steps magnify that
        for spoil in (lambda step, groups: groups, lambda step, groups: groups[1:] if step == 12 else groups):
            trainer = DistributedTrainer(
                team, files, config.lora, "float32", config.seed, None, (), config.learner.sharded
            )
            replays.append(replay(project, spoil, trainer))
    assert replays[0] == project.weights() != replays[1]


async def test_checkpoint_resumes_on_other_numbers_of_ranks_and_under_torchrun(staging):
    staging.write(PAIRS)
    await staging.run("dpo", "steps=60", STEADY, "optimizer.learning_rate=1e-3", run="one")
    line = ["dpo", staging.config_file("dpo"), "run_dir=dpo", STEADY, "optimizer.learning_rate=1e-3"]
    assert command(*line, "steps=2", cwd=staging.folder).returncode == 0
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
    ]
    isolated = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
    ]  # it listens on every address
    done = subprocess.run(
        [*isolated, *torchrun, "-m", "asyncrl", *line, "steps=4", "learner.sharded=true"],
        cwd=staging.folder,
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert (done.returncode, done.stdout.count("3 ranks, which divide")) == (0, 1), done.stdout + done.stderr
    line[2] = f"run_dir={staging.folder / 'dpo'}"
    with started(*line, "steps=60", "learner.ranks=2", log=staging.folder / "log") as process:
        wait_until(lambda: len(staging.lines("dpo/metrics.jsonl")) > 6)
        other_ranks(process)[0].kill()
        assert process.wait(200) == 0
    assert "Starting it again" in (staging.folder / "log").read_text()
    assert distance(staging.weights("dpo"), staging.weights("one")) < 1e-5


def test_frozen_rank_is_given_up(staging):
    staging.write(PAIRS)
    line = "dpo", staging.config_file("dpo"), "steps=50", "learner.ranks=2", "learner.health_timeout=10"
    with started(*line, log=(log := staging.folder / "log")) as process:
        wait_until(lambda: "step 12/" in log.read_text())
        other_ranks(process)[0].suspend()
        assert process.wait(200) == 0
    assert ("Rank 0 has lost the others" in log.read_text(), "Traceback" in log.read_text()) == (True, False)


def test_ranks_listen_only_on_loopback_and_end_with_their_command(project):
    with started("learner", project.config, "learner.ranks=2", log=project.folder / "log") as process:
        wait_until(lambda: "2 ranks" in (project.folder / "log").read_text())
        family = process.children(recursive=True)
        listening = {c.laddr.ip for each in family for c in each.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
        process.kill()
        wait_until(lambda: not any(map(is_alive, family)), 60)
