"""What `dtype = "auto"` means on a CPU."""

import pytest
import torch

from asyncrl.models.device import pick_dtype
from benchmarks.harness.runs import Project
from benchmarks.harness.tiny import CPU
from tests.models.test_cpu_half_weights import published


def pretend_processor(monkeypatch, has_bfloat16):
    monkeypatch.setattr("asyncrl.models.device.cpu_has", lambda instructions: has_bfloat16)


@pytest.mark.parametrize(
    ("has_bfloat16", "stored", "expected"),
    [
        (True, torch.bfloat16, "bfloat16"),
        (False, torch.bfloat16, "float32"),
        (True, torch.float16, "float32"),
        (True, torch.float32, "float32"),
    ],
)
def test_cpu_gets_bfloat16_only_if_it_is_fast_and_rounds_no_weight(
    tmp_path, monkeypatch, has_bfloat16, stored, expected
):
    pretend_processor(monkeypatch, has_bfloat16)
    config = published(tmp_path, dtype=stored).config
    assert pick_dtype("auto", CPU, config) == expected
    assert pick_dtype("float32", CPU, config) == "float32"


@pytest.mark.parametrize(("has_bfloat16_at_first", "expected"), [(False, "float32"), (True, "bfloat16")])
async def test_resumed_run_keeps_its_dtype_on_a_cpu_with_bfloat16(
    tmp_path, monkeypatch, has_bfloat16_at_first, expected
):
    project = Project(tmp_path, published(tmp_path / "model").name)
    pretend_processor(monkeypatch, has_bfloat16_at_first)
    await project.train("steps=1", "learner.device=cpu")
    pretend_processor(monkeypatch, True)
    lines = await project.train("steps=2", "learner.device=cpu")
    assert len(lines) == 2
    assert f'dtype = "{expected}"' in (project.run / "config.toml").read_text()
