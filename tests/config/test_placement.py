import pytest

from asyncrl.config import load_config, override_rollout
from asyncrl.config.placement import place
from asyncrl.runtime.errors import UserError

# Each case gives the machine's GPUs, the overrides, and then what the learner and the workers get.
PLACEMENTS = [
    (0, [], "no GPU", "no GPU"),
    (0, ["rollout.workers=2"], "no GPU", "no GPU, no GPU"),
    (1, [], "GPU 0", "GPU 0"),
    (1, ["learner.memory_fraction=0.3", "rollout.memory_fraction=0.6"], "30% of GPU 0", "60% of GPU 0"),
    (1, ["rollout.workers=0"], "GPU 0", ""),
    (1, ["learner.device=cpu"], "no GPU", "GPU 0"),
    (2, ["rollout.url=http://127.0.0.1:1"], "GPU 0", "no GPU"),
    (2, ["rollout.workers=2"], "GPU 0", "GPU 1, GPU 1"),
    (2, ["rollout.sglang.tensor_parallel=2"], "GPU 0", "GPU 0+1"),
    (4, [], "GPU 0", "GPU 1, GPU 2, GPU 3"),
    (4, ["learner.gpus=[2]"], "GPU 2", "GPU 0, GPU 1, GPU 3"),
    (4, ["rollout.gpus=[0, 1]"], "GPU 2", "GPU 0, GPU 1"),
    (8, ["rollout.sglang.tensor_parallel=2"], "GPU 0", "GPU 1+2, GPU 3+4, GPU 5+6"),
]


@pytest.mark.parametrize(("gpus", "overrides", "learner", "workers"), PLACEMENTS)
def test_gpus_are_divided_between_the_learner_and_the_workers(project, gpus, overrides, learner, workers):
    placement = place(project.load(*overrides), gpus)
    assert str(placement.learner) == learner
    assert ", ".join(str(seat) for seat in placement.workers) == workers


@pytest.mark.parametrize(("gpus", "overrides"), [(gpus, overrides) for gpus, overrides, _, _ in PLACEMENTS])
def test_each_process_learns_its_gpus_from_its_overrides(project, gpus, overrides):
    config = project.load(*overrides)
    placement = place(config, gpus)

    learner_config = project.load(*placement.learner.overrides("learner"))
    assert learner_config.learner.gpus == placement.learner.gpus
    for seat in placement.workers:
        worker_settings = override_rollout(config.rollout, seat.overrides("rollout"))
        assert worker_settings.gpus == seat.gpus
        assert worker_settings.memory_fraction == seat.memory_fraction


@pytest.mark.parametrize(
    ("setting", "value"),
    [("rollout.gpus", "[2]"), ("learner.gpus", "[5]"), ("rollout.sglang.tensor_parallel", "4")],
)
def test_asking_for_more_gpus_than_there_are_is_refused(project, setting, value):
    with pytest.raises(UserError, match=setting):
        place(project.load(f"{setting}={value}"), 2)


def test_ranks_take_a_gpu_each_and_the_workers_the_rest():
    config = load_config("arithmetic", ["learner.ranks=2"])
    assert str(place(config, 4)) == "The learner has GPU 0+1; the workers have GPU 2, GPU 3."


def test_more_ranks_than_gpus_are_refused():
    config = load_config("arithmetic", ["learner.ranks=2"])
    with pytest.raises(UserError, match="ranks = 2, but torch sees 1"):
        place(config, 1)
