"""What each format's release wrote still opens, and goes on as it would have."""

import json
import tarfile
from pathlib import Path

import msgpack
import pytest
import safetensors.torch
import torch

import asyncrl
from asyncrl.cli.export.command import export
from asyncrl.cli.report.page import write_report
from asyncrl.cli.status import of_folder
from asyncrl.protocol import codec, messages
from asyncrl.store.schema import FORMAT_VERSION
from asyncrl.weights import delta
from asyncrl.weights.adapter import Adapter
from benchmarks.harness.runs import Project
from tests.formats.make import STAGES, own_step, stage_settings
from tests.stage_project import StageProject


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def old(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(*map(safetensors.torch.load, (ours, theirs)), atol=1e-4, rtol=0)


def holds(now, then):
    """A later release may add fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then


async def test_killed_run_is_read_redone_and_finished(old):
    project = Project(old)
    weights = project.weights()
    lines = project.metrics()
    key = (project.run / "worker.key").read_bytes()
    rollouts = json.loads((old / "expected.json").read_text())["rollouts"]
    last = of_folder(project.run).step
    assert holds(project.rollouts(), rollouts)
    write_report(project.run, None, None, None)
    assert "data:image/jpeg" in (project.run / "report.html").read_text()

    (project.run / "adapter/adapter_model.safetensors").unlink()
    async with project.learner(f"steps={last}") as learner:
        learner.add_worker()
        await learner.finished
    assert_same_weights(project.weights(), weights)
    assert [line.get("loss") for line in project.metrics()[: len(lines)]] == pytest.approx(
        [line.get("loss") for line in lines], abs=1e-4
    )

    lines = await project.train()
    assert [line["step"] for line in lines] == list(range(21))
    assert sorted(each["problem"]["n"] for each in project.rollouts()) == list(range(40))
    assert lines[-1]["eval_test"] == lines[0]["eval_test"]
    assert (project.run / "worker.key").read_bytes() == key
    assert "from step 20" in export(project.run, old / "merged", "latest", True, "float32")


@pytest.mark.parametrize("stage", STAGES)
async def test_stage_resumes_to_the_weights_of_an_unbroken_run(old, stage):
    stage_project = StageProject(old, old / "model")
    assert [line["step"] for line in await stage_project.run(stage, *stage_settings(old, stage), "steps=4")] == [
        1,
        2,
        3,
        4,
    ]
    assert_same_weights(stage_project.weights(stage), (old / f"{stage}.weights").read_bytes())


def test_saved_state_takes_the_same_next_step(old):
    with asyncrl.ServiceClient(run_dir=old / "loop") as service:
        trainer = service.create_lora_training_client(str(old / "model"), rank=4)
        trainer.load_state_with_optimizer(str(old / "state")).result()
        assert_same_weights(own_step(trainer), (old / "state.weights").read_bytes())


def test_every_message_is_decoded_with_nothing_lost(old):
    kinds = (*messages.FROM_WORKER, *messages.FROM_LEARNER)
    frames = [file.read_bytes() for file in (old / "messages").iterdir()]
    assert len({msgpack.unpackb(frame)[1] for frame in frames}) == 18
    for frame in frames:
        assert holds(msgpack.unpackb(codec.encode(codec.decode(frame, kinds)))[1:], msgpack.unpackb(frame)[1:])


def test_every_kind_of_delta_leads_to_its_checksum(old):
    base = Adapter((old / "base.weights").read_bytes())
    for name, checksum in json.loads((old / "expected.json").read_text())["checksums"].items():
        payload = (old / f"{name}.weights").read_bytes()
        assert delta.decode(payload, checksum, None if name == "snapshot" else base).checksum == checksum
