"""What `asyncrl train` finds out about the GPUs, when it imports torch for that, and what its children are told."""

import asyncio
import os
import re
from pathlib import Path
from unittest.mock import Mock

import pytest

from asyncrl.cli import gpus, launch
from asyncrl.cli.check_resources import show_memory
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from tests.real_sizes import GPU_BYTES, pretend_gpus, save_shape

# This stands in for a CUDA build that sees two GPUs. It leaves a file behind when it is imported.
TORCH = """
import pathlib, types
pathlib.Path(__file__).with_name("imported").touch()
cuda = types.SimpleNamespace(device_count=lambda: 2)
"""


class LearnerWouldStart(Exception):
    """Ends `train` at the point where it has placed its processes."""


@pytest.fixture
def import_marker(tmp_path, monkeypatch):
    """The file that exists once a child process has imported torch."""
    site = tmp_path / "site"
    metadata = site / "torch-2.0.0.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: torch\nVersion: 2.0.0\n")
    (site / "torch.py").write_text(TORCH)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return site / "imported"


@pytest.mark.parametrize(
    ("overrides", "imports_torch"),
    [
        (["learner.device=cpu", "rollout.device=cpu"], False),
        (["learner.device=cpu", "rollout.workers=0"], False),
        (["learner.device=cpu"], True),
        (["rollout.device=cpu"], True),
        ([], True),
    ],
)
async def test_train_imports_torch_only_if_a_process_may_use_a_gpu(
    project, import_marker, monkeypatch, overrides, imports_torch
):
    monkeypatch.setattr(launch, "SupervisedProcess", Mock(side_effect=LearnerWouldStart))
    with pytest.raises(LearnerWouldStart):
        await launch.train(str(project.config), overrides, Mock(requested=asyncio.Event()))
    assert import_marker.exists() == imports_torch


@pytest.mark.usefixtures("import_marker")
async def test_count_is_torchs(project):
    assert await gpus.count_gpus(project.load()) == 2


async def test_hidden_gpus_are_not_counted(project, import_marker, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert await gpus.count_gpus(project.load()) == 0
    assert not import_marker.exists()


# Python runs this as it starts, so the process that estimates the memory sees a GPU too.
SITECUSTOMIZE = """
import gc, pytest
gc.disable()
from tests.real_sizes import pretend_gpus
pretend_gpus(pytest.MonkeyPatch(), {gpu_bytes})
"""


@pytest.fixture
def one_gpu(tmp_path, monkeypatch):
    """A function that gives this process and its children one pretend GPU of so many gigabytes."""

    async def count_one(config):
        return 1

    def install(gigabytes):
        (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE.format(gpu_bytes=GPU_BYTES[gigabytes]))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[2]), str(tmp_path)]), os.pathsep)
        monkeypatch.setattr(gpus, "count_gpus", count_one)
        pretend_gpus(monkeypatch, GPU_BYTES[gigabytes])

    return install


async def children_of_train(project, monkeypatch, *overrides):
    """Returns the command line and the environment with which `train` would start its learner, and its worker."""
    started = []

    def record(command, env, **options):
        started.append((" ".join(command), env))
        return Mock(stop=lambda seconds: asyncio.sleep(0, 0), receive=lambda: asyncio.sleep(0, ""), wait_async=exited)

    async def exited():
        return 0

    monkeypatch.setattr(launch, "ChildProcess", record)
    await launch.train(str(project.config), overrides, Mock(requested=asyncio.Event()))
    return started


async def test_train_gives_its_children_the_shares_that_check_shows(project, one_gpu, tmp_path, monkeypatch, capsys):
    one_gpu(48)
    model = save_shape(tmp_path / "model", "8B")
    overrides = [f"model={model}", "dtype=auto", "rollout.sglang.command=serve"]
    (learner, _), (worker, _) = await children_of_train(project, monkeypatch, *overrides)
    learner_share = float(re.search(r"learner.memory_fraction=(\S+)", learner)[1])
    worker_share = float(re.search(r"rollout.memory_fraction=(\S+)", worker)[1])
    assert min(learner_share, worker_share) * GPU_BYTES[48] > 16.4e9

    show_memory(project.load(*overrides), ModelFiles(str(model)), 100)
    output = " ".join(capsys.readouterr().out.split())
    assert f"The learner has {learner_share:.0%} of GPU 0; the workers have {worker_share:.0%} of GPU 0." in output
    assert "Shares of a GPU of 47.8 GB" in output


async def test_train_refuses_what_cannot_fit_and_check_warns_of_it(project, one_gpu, tmp_path, monkeypatch, capsys):
    one_gpu(24)
    model = save_shape(tmp_path / "model", "8B")
    overrides = [f"model={model}", "dtype=auto"]
    with pytest.raises(UserError, match="smaller model") as refusal:
        await children_of_train(project, monkeypatch, *overrides)
    show_memory(project.load(*overrides), ModelFiles(str(model)), 100)
    assert str(refusal.value) in " ".join(capsys.readouterr().out.split())


SHARES = ("learner.memory_fraction=0.5", "rollout.memory_fraction=0.3")


async def test_nothing_is_estimated_if_the_user_sets_both_shares(project, one_gpu, monkeypatch):
    one_gpu(24)
    monkeypatch.setattr(gpus, "ChildProcess", Mock(side_effect=AssertionError))
    (learner, _), (worker, _) = await children_of_train(project, monkeypatch, *SHARES)
    assert learner.endswith(SHARES[0])
    assert worker.endswith(SHARES[1])


@pytest.mark.parametrize("users_variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
async def test_only_the_learner_gets_expandable_segments_and_only_by_default(
    project, one_gpu, monkeypatch, users_variable
):
    one_gpu(24)
    users = {users_variable: "max_split_size_mb:64"} if users_variable else {}
    others = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    monkeypatch.setattr(os, "environ", others | users)
    children = await children_of_train(project, monkeypatch, *SHARES)
    learner, worker = ({name: env[name] for name in env if name.endswith("ALLOC_CONF")} for _, env in children)
    assert learner == (users or {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})
    assert worker == users
