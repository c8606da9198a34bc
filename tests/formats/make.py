"""Writes format-N.tar.gz with today's code: python -m tests.formats.make

Run it once for each format. An archive that a release has had is never made again.
"""

import asyncio
import json
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import asyncrl
from asyncrl.protocol import codec
from asyncrl.protocol import messages as m
from asyncrl.store.checkpoints import Checkpoints
from asyncrl.store.schema import FORMAT_VERSION
from asyncrl.weights import delta, quantised
from asyncrl.weights.adapter import adapter_of_checkpoint
from benchmarks.harness.runs import Project, until
from benchmarks.harness.tiny import save_model
from tests.stage_project import CHATS, PAIRS, StageProject
from tests.tiny_vision import noise_image, save_vision_model

HOME = Path("/tmp/asyncrl-format")
CONFIG = """model = "./seeing"
run_dir = "run"
epochs = 1
groups_per_step = 2
group_size = 4
lora.rank = 2
optimizer = { learning_rate = 0.01, eps = 1e-3 }
loss.kl_coef = 0.1
sampling.max_tokens = 6
eval.every = 2
learner = { listen = "tcp://127.0.0.1:*", metrics_port = 0, checkpoint_every = 2 }
env.letters = { kind = "reward.py:reward", data = "train.jsonl", eval_data = "test.jsonl" }
"""
STAGES = {"sft": CHATS, "dpo": PAIRS, "reward-model": PAIRS}


def stage_settings(folder, stage):
    start = [] if stage == "sft" else [f"adapter={folder / 'sft-start'}"]
    return f"data={folder / stage}.jsonl", "optimizer.eps=1e-3", "learner.checkpoint_every=2", *start


async def reinforcement_learning():
    """As if killed after its last step and before that step's checkpoint, with problems in every state."""
    project = Project(HOME, save_vision_model(HOME / "seeing"))
    frames = {}
    encode = codec.encode
    project.config.write_text(CONFIG)
    (HOME / "a.png").write_bytes(noise_image(0))
    rows = [{"prompt": f"Say {n}.", "n": n} | {"image": "a.png"} for n in range(40)]
    project.write_rows([row if row["n"] % 2 else row | {"image": None} for row in rows])

    def noting(message):
        frame = encode(message)
        kind = type(message).__name__
        frames[kind] = max(frames.get(kind, b""), frame, key=len)
        return frame

    with patch.object(codec, "encode", noting):
        async with project.learner() as learner:
            learner.add_worker()
            await until(lambda: len(project.metrics()) > 5)
        clock = m.Clock(running=2, idle=1)
        failure = m.Failure(reason="any", retry=True)
        for message in (m.StatusQuery(), m.StatusReport(status="{}"), m.Rejoin(), m.Gone(version=1)):
            noting(message)
        noting(m.Paused(reason="any"))
        noting(m.Dismissed(reason="any", at_fault=True))
        frames["Result.failure"] = encode(m.Result(lease="any", attempt=1, outcome=failure, clock=clock))
    (HOME / "messages").mkdir()
    for kind, frame in frames.items():
        (HOME / "messages" / kind).write_bytes(frame)
    checkpoints = Checkpoints(project.run / "checkpoints")
    before, last = (adapter_of_checkpoint(checkpoints.read(step)) for step in checkpoints.steps()[-2:])
    checkpoints.remove(checkpoints.steps()[-1])
    return project, before, last


async def main():
    project, before, last = await reinforcement_learning()
    step, stepped = quantised.toward(last, before)
    payloads = {"base": before.data, "snapshot": delta.encode(last), "delta": delta.encode(last, before), "step": step}
    for name, data in payloads.items():
        (HOME / f"{name}.weights").write_bytes(data)
    expected = {"checksums": {"snapshot": last.checksum, "delta": last.checksum, "step": stepped.checksum}}
    (HOME / "expected.json").write_text(json.dumps(expected | {"rollouts": project.rollouts()}))

    stage_project = StageProject(HOME, save_model(HOME / "model"))
    for stage, rows in STAGES.items():
        stage_project.write(rows, f"{stage}.jsonl")
        await stage_project.run(stage, *stage_settings(HOME, stage), "steps=2")
        await stage_project.run(stage, *stage_settings(HOME, stage), "steps=4", run="unbroken")
        (HOME / f"{stage}.weights").write_bytes(stage_project.weights("unbroken"))
        shutil.rmtree(HOME / "unbroken")
        if stage == "sft":
            shutil.copytree(HOME / "sft/adapter", HOME / "sft-start")

    with asyncrl.ServiceClient(run_dir=HOME / "loop") as service:
        trainer = service.create_lora_training_client(str(HOME / "model"), rank=4)
        trainer.load_state(str(HOME / "sft"))
        own_step(trainer)
        shutil.move(trainer.save_state("state").result().path, HOME / "state")
        (HOME / "state.weights").write_bytes(own_step(trainer))
    shutil.rmtree(HOME / "loop")


def own_step(trainer):
    datum = asyncrl.Datum(asyncrl.ModelInput.from_ints([5, 6]), {"target_tokens": [6, 7], "weights": [1, 1]})
    trainer.forward_backward([datum], "cross_entropy")
    trainer.optim_step(asyncrl.AdamParams(learning_rate=0.01, eps=1e-3))
    return Path(trainer.save_weights_for_sampler("now").result().path, "adapter_model.safetensors").read_bytes()


if __name__ == "__main__":
    archive = Path(__file__).absolute().with_name(f"format-{FORMAT_VERSION}.tar.gz")
    HOME.mkdir()
    try:
        with chdir(HOME), patch("socket.gethostname", lambda: "worker"):
            asyncio.run(main())
        with tarfile.open(archive, "x:gz") as packed:
            for path in sorted(HOME.iterdir()):
                packed.add(path, path.name)
    finally:
        shutil.rmtree(HOME)
