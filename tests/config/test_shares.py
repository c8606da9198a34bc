"""How the memory of a shared GPU is divided, for models and GPUs of real sizes."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.cli.memory_needs import memory_needs
from asyncrl.config import load_config, override_rollout
from asyncrl.config.placement import Allotment, Placement, place
from asyncrl.config.shares import Footprint, MemoryNeeds, overcommitment, share_memory
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from tests.real_sizes import GPU_BYTES, save_shape

GB = 10**9


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    return functools.cache(lambda name: ModelFiles(str(save_shape(tmp_path_factory.mktemp("shape"), name))))


def divide(files, gigabytes, *overrides, sglang=True, gpus=1):
    """Returns the placement of the gsm8k recipe with this model, and the needs that it follows from."""
    config = load_config("gsm8k", ["dtype=bfloat16", *overrides])
    placement = place(config, gpus)
    needs = memory_needs(config, files, GPU_BYTES[gigabytes], len(placement.workers), sglang)
    return share_memory(placement, GPU_BYTES[gigabytes], needs, config.rollout.max_sequences), needs


@pytest.mark.parametrize(
    ("model", "gigabytes", "weights", "token_bytes", "sequences"),
    [("1.5B", 24, 3.09 * GB, 28_672, 256), ("8B", 48, 16.38 * GB, 147_456, 16), ("8B", 80, 16.38 * GB, 147_456, 128)],
)
def test_both_shares_hold_the_weights_and_fit_together(shape, model, gigabytes, weights, token_bytes, sequences):
    placement, needs = divide(shape(model), gigabytes)
    learner_bytes = placement.learner.memory_fraction * GPU_BYTES[gigabytes]
    worker_bytes = placement.workers[0].memory_fraction * GPU_BYTES[gigabytes]
    assert learner_bytes > weights + 3 * GB
    assert worker_bytes > weights + sequences * 640 * token_bytes  # A reply has 512 tokens, and part of a prompt.
    assert 5 * GB < GPU_BYTES[gigabytes] - learner_bytes - worker_bytes < 9 * GB  # For the runtimes and the driver.
    assert overcommitment(placement, GPU_BYTES[gigabytes], needs) is None


def test_model_that_cannot_fit_twice_is_refused_with_what_to_change(shape):
    with pytest.raises(UserError, match=r"GPU 0 has 25\.3 GB.*smaller model.*rollout\.gpus") as refusal:
        divide(shape("8B"), 24)
    assert "max_tokens" not in str(refusal.value)  # No length would help.


def test_replies_that_are_too_long_for_the_gpu_are_named(shape):
    with pytest.raises(UserError, match=r"17408 tokens.*sampling\.max_tokens"):
        divide(shape("8B"), 48, "sampling.max_tokens=16384")
    divide(shape("8B"), 80, "sampling.max_tokens=16384")


def test_too_many_workers_are_named(shape):
    with pytest.raises(UserError, match=r"rollout\.workers"):
        divide(shape("8B"), 80, "rollout.workers=3")


@pytest.mark.parametrize("setting", ["sampling.max_tokens=2048", "sampling.max_turns=4", "max_lag=9"])
def test_worker_that_needs_more_gets_more(shape, setting):
    modest = ["rollout.max_sequences=32", "learner.pack_tokens=8192"]
    before, _ = divide(shape("1.5B"), 24, *modest)
    after, _ = divide(shape("1.5B"), 24, *modest, setting)
    assert after.workers[0].memory_fraction > before.workers[0].memory_fraction
    assert after.learner.memory_fraction < before.learner.memory_fraction


def test_judge_on_the_gpu_is_left_room(shape):
    def total_share(*overrides):
        placement, _ = divide(shape("8B"), 80, *overrides)
        return placement.learner.memory_fraction + placement.workers[0].memory_fraction

    judge = f"env.gsm8k.judge.model={shape('1.5B').name}"
    assert (total_share() - total_share(judge)) * GPU_BYTES[80] > 3.09 * GB
    assert total_share(judge, "env.gsm8k.judge.device=cpu") == total_share()


def test_share_that_the_user_sets_is_kept_and_the_other_gets_the_rest(shape):
    planned, _ = divide(shape("8B"), 80)
    total = planned.learner.memory_fraction + planned.workers[0].memory_fraction

    placement, _ = divide(shape("8B"), 80, "learner.memory_fraction=0.3")
    assert placement.learner.memory_fraction == 0.3
    assert placement.workers[0].memory_fraction == pytest.approx(total - 0.3, abs=0.003)

    placement, _ = divide(shape("8B"), 80, "rollout.memory_fraction=0.3")
    assert placement.workers[0].memory_fraction == 0.3
    assert placement.learner.memory_fraction == pytest.approx(total - 0.3, abs=0.003)


def test_users_share_that_crowds_out_the_worker_is_warned_of(shape):
    placement, needs = divide(shape("8B"), 80, "learner.memory_fraction=0.9")
    assert placement.workers[0].memory_fraction * GPU_BYTES[80] > 16.38 * GB
    assert "learner.memory_fraction" in overcommitment(placement, GPU_BYTES[80], needs)


def test_workers_that_share_only_with_each_other_leave_the_learner_its_gpu(shape):
    placement, _ = divide(shape("8B"), 80, "rollout.workers=2", gpus=2)
    first, second = placement.workers
    assert placement.learner.memory_fraction is None
    assert 0.4 < first.memory_fraction == second.memory_fraction < 0.45


def test_tensor_parallel_server_needs_only_its_part_of_the_weights_on_each_gpu(shape):
    with pytest.raises(UserError):
        divide(shape("8B"), 48, "sampling.max_tokens=12000")
    placement, _ = divide(shape("8B"), 48, "sampling.max_tokens=12000", "rollout.sglang.tensor_parallel=2", gpus=2)
    assert placement.workers[0].gpus == [0, 1]


def test_embedded_engine_runs_only_as_many_sequences_as_its_share_holds(shape):
    placement, _ = divide(shape("8B"), 48, sglang=False)
    (worker,) = placement.workers
    settings = override_rollout(load_config("gsm8k").rollout, worker.overrides("rollout"))
    cache_bytes = settings.memory_fraction * GPU_BYTES[48] - 16.38 * GB
    assert 8 < settings.max_sequences < cache_bytes / (640 * 147_456) < 256

    placement, _ = divide(shape("1.5B"), 80, sglang=False)
    assert placement.workers[0].max_sequences is None


footprints = st.builds(Footprint, *[st.integers(1, limit * GB) for limit in (6, 20, 5, 100)])


@given(footprints, footprints, st.integers(1, 4), st.integers(8 * GB, 200 * GB))
def test_shares_are_enough_and_fit_or_else_are_refused(learner, worker, workers, gpu_bytes):
    needs = MemoryNeeds(learner, worker, 1024, 1, engine_queues=True)
    unshared = Placement(Allotment([0], None), [Allotment([0], None)] * workers)
    processes = [learner, *[worker] * workers]
    try:
        placement = share_memory(unshared, gpu_bytes, needs, 128)
    except UserError:
        assert sum(each.runtime + each.weights + each.least for each in processes) > 0.97 * gpu_bytes
        return
    shares = [allotment.memory_fraction * gpu_bytes for allotment in (placement.learner, *placement.workers)]
    assert all(share + 1 >= each.weights + each.least for share, each in zip(shares, processes, strict=True))
    assert sum(shares) + sum(each.runtime for each in processes) < gpu_bytes
