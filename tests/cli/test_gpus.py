"""`asyncrl train` starts a process that imports torch only if it needs to know the number of GPUs."""

from unittest.mock import Mock

import pytest

from asyncrl.cli import gpus, launch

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
        await launch.train(str(project.config), overrides, Mock())
    assert import_marker.exists() == imports_torch


@pytest.mark.usefixtures("import_marker")
async def test_count_is_torchs(project):
    assert await gpus.count_gpus(project.load()) == 2


async def test_hidden_gpus_are_not_counted(project, import_marker, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert await gpus.count_gpus(project.load()) == 0
    assert not import_marker.exists()
