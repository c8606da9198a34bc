"""Policy versions, as workers fetch them."""

import safetensors.torch
import torch

from asyncrl.learner.publisher import in_dtype
from asyncrl.learner.versions import PolicyVersion, VersionStore
from asyncrl.learner.weight_server import WeightServer
from asyncrl.monitoring.metrics_sink import NullSink
from asyncrl.protocol.messages import Fetch
from asyncrl.weights import delta
from asyncrl.weights.adapter import Adapter
from benchmarks.harness.tiny import make_trainer

LAST_FAILS_LATE = """
import asyncio, pathlib
async def reward(completion, problem):
    if problem["n"] == 4:
        while '"step": 2' not in pathlib.Path({metrics!r}).read_text():
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.3)
        raise ValueError
    return len(completion.encode()) + hash(completion) % 97
"""


def exact_version(number):
    tensor = torch.randn(301, 70, generator=torch.Generator().manual_seed(number))
    return PolicyVersion.exact(number, number, Adapter(safetensors.torch.save({"a": tensor})))


async def test_quantised_version_is_the_same_weights_however_it_is_fetched():
    versions = VersionStore()
    server = WeightServer(versions, NullSink())
    versions.add(exact_version(1))
    for number in (2, 3):
        versions.add(await exact_version(number).quantise(versions.latest, NullSink()))
    published = await versions.get(3).adapter()

    sizes = {}
    for base in (None, 1, 2):
        chunk = await server.answer(Fetch(version=3, base=base, offset=0))
        base_adapter = await versions.get(base).adapter() if base else None
        assert delta.decode(chunk.data, chunk.checksum, base_adapter) == published
        sizes[base] = chunk.size

    assert published != await exact_version(3).adapter()
    assert sizes[2] < sizes[1] / 4


async def test_old_versions_are_dropped_unless_they_are_pinned():
    versions = VersionStore()
    versions.pinned.add(2)
    for number in range(1, 9):
        versions.add(exact_version(number))
    assert [number for number in range(1, 9) if versions.get(number)] == [2, 5, 6, 7, 8]


def test_snapshot_that_is_cast_later_equals_one_taken_in_that_dtype(files):
    trainer = make_trainer(files)
    assert in_dtype(trainer.snapshot(), "bfloat16") == trainer.snapshot("bfloat16")


async def test_run_with_quantised_deltas_passes_its_probes(project):
    lines = await project.train("learner.deltas=quantised", "learner.probe_every=1", "steps=8", "max_lag=0", workers=2)
    gaps = [line["logprob_gap"] for line in lines if line["logprob_gap"] is not None]
    assert len(gaps) > 3
    assert max(gaps) < 1e-4
    assert max(line["sampler_kl"] for line in lines) > 1e-6


async def test_evaluation_samples_the_exact_weights_also_with_quantised_deltas(project):
    lines = await project.train("learner.deltas=quantised", "steps=4", "eval.every=2", project.with_eval, "max_lag=0")
    # A step's tokens have the learner's own logprobs only if the version before it was exact.
    assert lines[3]["sampler_kl"] < 1e-9 < lines[4]["sampler_kl"]
    assert lines[2]["eval_version"] == lines[2]["version"]


async def test_run_that_turns_out_late_to_have_ended_evaluates_its_exact_weights(project):
    project.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(5)])
    project.write_code(LAST_FAILS_LATE.format(metrics=str(project.run / "metrics.jsonl")))
    lines = await project.train("learner.deltas=quantised", "steps=", "epochs=1", project.with_eval)
    assert lines[-1]["step"] == 2
    assert lines[-1]["eval_version"] == lines[-1]["version"] + 1
