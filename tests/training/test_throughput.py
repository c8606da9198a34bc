"""The learner's own measure of its speed, and how many layers it recomputes."""

import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from asyncrl.models.files import ModelFiles
from asyncrl.training import trainer as trainer_module
from asyncrl.training.packing import pack_rows, pack_trees
from asyncrl.training.throughput import FlopCounter, peak_flops
from benchmarks.harness.groups import make_datum
from benchmarks.harness.tiny import make_trainer, reference_model, save_model
from tests.training.batch import gradient, relative_error
from tests.training.test_trainer import bytes_saved_for_backward


def count(files, packer, sequences):
    (microbatch,) = packer(sequences, sys.maxsize)
    return FlopCounter(files).count(microbatch, scored_tokens=0)


def test_operations_are_those_that_torch_counts_in_a_frozen_model(files):
    length = 40
    model = reference_model(files).requires_grad_(False)
    embeddings = torch.randn(1, length, files.config.hidden_size, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counted:
        model(inputs_embeds=embeddings).logits.sum().backward()
    by_operator = counted.get_flop_counts()["Global"]
    causal_share = (length + 1) / (2 * length)  # torch computes the hidden half of the scores too.
    expected = by_operator[torch.ops.aten.mm] + causal_share * by_operator[torch.ops.aten.bmm]
    (microbatch,) = pack_trees([[5] * length], length)
    assert FlopCounter(files).count(microbatch, scored_tokens=length) == pytest.approx(expected, rel=1e-3)


def test_shared_prefix_counts_once_and_padding_not_at_all(files):
    prompt = [5] * 30
    first = prompt + [6] * 20
    second = prompt + [7] * 3
    alone = count(files, pack_trees, [first]) + count(files, pack_trees, [second])
    assert count(files, pack_rows, [first, second]) == alone
    assert count(files, pack_trees, [first, second]) == alone - count(files, pack_trees, [prompt])


@pytest.mark.parametrize(
    ("name", "expected"),
    [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12), ("NVIDIA L40S", 362e12), ("NVIDIA A10G", None)],
)
def test_peak_follows_the_cards_name(monkeypatch, name, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda", 0), "bfloat16") == expected


async def test_step_reports_its_speed(project, files, monkeypatch):
    monkeypatch.setattr(trainer_module, "peak_flops", lambda device, dtype: 1e15)
    project.write_code("def reward(completion): return sum(map(ord, completion)) % 97 / 97")
    (line,) = await project.train("steps=1")
    flops_per_token = line["mfu"] * 1e15 / line["learner_tokens_per_second"]
    weights = reference_model(files).num_parameters()
    assert 1 < flops_per_token / weights < 5
    assert line["failed_fast_paths"] == 0


def test_sequence_a_little_over_the_budget_recomputes_only_some_layers(tmp_path):
    files = ModelFiles(str(save_model(tmp_path, hidden_size=64, intermediate_size=256, num_hidden_layers=16)))
    data = [make_datum([5] * 200, [6])]
    trainers = [make_trainer(files, pack_tokens=budget) for budget in (200, 150, 20)]
    whole, some_recomputed, all_recomputed = (bytes_saved_for_backward(trainer, data) for trainer in trainers)
    assert 2 * all_recomputed < 0.4 * whole < some_recomputed < 0.75 * whole
    assert relative_error(gradient(trainers[1].parameters), gradient(trainers[0].parameters)) < 1e-5
