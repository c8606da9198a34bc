"""Writes a run folder with a random adapter, without training, and compares what is read from it."""

import pytest
import safetensors.torch
import torch

from asyncrl.config.schema import Lora
from asyncrl.config.stages import SftConfig
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.training.trainer import Trainer
from asyncrl.weights.adapter import write_peft_folder
from benchmarks.harness.groups import make_datum
from benchmarks.harness.tiny import CPU, reference_logprobs

PROMPT = [0, *range(40, 50)]
REPLY = list(range(60, 70))
LORA = Lora(rank=4, alpha=6)


def randomize(parameters):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in parameters:
            parameter.normal_(0, 0.1, generator=generator)


def write_run(path, files, lora=LORA):
    """Writes a run folder, and returns the trainer whose adapter it has."""
    trainer = Trainer(files, lora, "float32", CPU, 0)
    base_logprobs = trained_logprobs(trainer)
    randomize(trainer.parameters.values())
    assert trained_logprobs(trainer) != pytest.approx(base_logprobs, abs=0.05)  # Or a lost adapter would go unseen.
    folder = RunFolder(path)
    path.mkdir()
    folder.write_config(SftConfig(model=files.name, data="rows.jsonl", lora=lora, dtype="float32", run_dir=str(path)))
    with Ledger.open(folder.ledger) as ledger:
        ledger.fact("model", {"fingerprint": files.fingerprint})
    write_peft_folder(folder.adapter, trainer.snapshot(), trainer.peft_config)
    return trainer


def trained_logprobs(trainer):
    (logprobs,) = trainer.forward([make_datum(PROMPT, REPLY)])
    return logprobs[-len(REPLY) :].tolist()


@torch.no_grad()
def logprobs_of(model):
    """Returns the logprobs of `REPLY` under a model of transformers or peft."""
    return reference_logprobs(model, PROMPT, REPLY).tolist()


def stored_tensors(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors.update(safetensors.torch.load(file.read_bytes()))
    return tensors
