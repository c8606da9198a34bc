"""Two ranks on gloo beside one. The other rank is a real process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch

from asyncrl.algorithms.losses import make_loss
from asyncrl.config import schema
from asyncrl.config.services import Learner
from asyncrl.session.ranks import leading
from asyncrl.training.distributed import DistributedTrainer
from asyncrl.training.rank_group import _meet
from asyncrl.training.supervised import CROSS_ENTROPY, preference_loss
from asyncrl.weights.adapter import HEAD, Attribute
from tests.groups import make_datum
from tests.images.test_parity import data_of
from tests.tiny import LORA, make_trainer
from tests.training.test_trainer import DATA, LOSS

ADAM = schema.Optimizer(eps=1e-3)  # with a tiny one, a gradient's rounding would decide the sign of a whole step
DEADLINE = 10


@pytest.fixture(scope="module")
def team():
    with asyncio.Runner() as runner:
        forming = leading(Learner(ranks=2, device="cpu", health_timeout=DEADLINE), asyncio.Event())
        yield runner.run(forming.__aenter__())
        runner.run(forming.__aexit__(None, None, None))


@pytest.fixture(params=["replicated", "sharded"])
def pair(request, team, files):
    def make(files=files, pack_tokens=12, attributes=()):
        one = make_trainer(files, attributes=attributes)
        if attributes:
            one.parameters[HEAD].data.fill_(0.1)
        two = DistributedTrainer(team, files, LORA, "float32", 0, pack_tokens, attributes, request.param == "sharded")
        two.load(one.save())
        return one, two

    return make


def assert_same_step(one, two, data, loss=LOSS):
    passes = [each.forward_backward(data, loss, 10) for each in (one, two)]
    assert passes[1].loss == pytest.approx(passes[0].loss, rel=1e-5, abs=1e-6, nan_ok=True)
    for ours, theirs in zip(passes[1].logprobs_D, passes[0].logprobs_D, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert two.optim_step(ADAM, 0.01) == pytest.approx(one.optim_step(ADAM, 0.01), rel=1e-4, nan_ok=True)
    states = [safetensors.torch.load(each.save()) for each in (two, one)]
    torch.testing.assert_close(*states, atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "recurrent"])
def test_update_is_that_of_one_rank_also_when_a_rank_has_no_data(pair, model_files, architecture):
    one, two = pair(model_files(architecture))
    for data in (DATA, DATA[:1], [], [DATA[0], DATA[-1]], DATA):
        assert_same_step(one, two, data, make_loss(schema.Loss(name="cispo", clip_high_threshold=1.5)))


def test_comparisons_of_a_reward_model_stay_on_one_rank(pair):
    lengths = [datum.model_input.length for datum in DATA[:6]]
    data = [
        datum.with_inputs(bundle=[n % 3] * size, rank=[n // 3] * size, target_tokens=[0] * size)
        for n, (datum, size) in enumerate(zip(DATA, lengths, strict=False))
    ]
    assert_same_step(*pair(attributes=[Attribute("any")]), data, preference_loss(None))


def test_loss_that_is_not_finite_on_one_rank_stops_the_update_on_all(pair):
    one, two = pair()
    for bad in ([0, 1], [250, 1]):  # which sort first and last
        assert_same_step(one, two, [*DATA, make_datum(bad, [3], np.nan)])
    assert_same_step(one, two, DATA)


def test_every_rank_scores_under_the_snapshot_that_is_named(pair, files):
    one, two = pair()
    snapshots = [make_trainer(files, seed=seed).snapshot() for seed in (1, 2, 3)]
    for weights in (*snapshots, snapshots[1], snapshots[0], None):
        assert np.concatenate(two.forward(DATA, weights)) == pytest.approx(
            np.concatenate(one.forward(DATA, weights)), abs=1e-4
        )


def test_sharded_rank_holds_half_of_each_layer(team, files):
    model = DistributedTrainer(team, files, LORA, "float32", 0, None, (), True)._network.model
    weight = model.model.layers[0].mlp.up_proj.base_layer.weight
    assert 2 * weight.to_local().numel() == weight.numel()


async def test_ranks_wait_for_data_past_every_deadline(team, files):
    two = DistributedTrainer(team, files, LORA, "float32", 0, None, (), False)
    await asyncio.sleep(DEADLINE + 1)
    assert len(two.forward(DATA)) == len(DATA)


def test_ranks_meet_anew_in_a_store_that_earlier_ones_have_used():
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(3) as threads:
        for order in ([0, 1, 2], [2, 1, 0]):
            first, *rest = threads.map(lambda rank: _meet(store, rank, 3), order)
            assert not first.check(["key"])
            first.set("key", "value")
            assert [each.check(["key"]) for each in rest] == [True, True]


def test_ranks_that_hold_different_numbers_of_images_take_one_ranks_step(pair, seeing_files):
    one, two = pair(files := seeing_files("qwen3_vl"))
    assert_same_step(one, two, data_of(files), CROSS_ENTROPY)
