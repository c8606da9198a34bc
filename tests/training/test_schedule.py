"""The learning-rate schedule."""

import pytest

from asyncrl.config.schema import Optimizer
from asyncrl.training.schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [4, 8, 8, 8, 8]), ("linear", [4, 8, 8, 16 / 3, 8 / 3]), ("cosine", [4, 8, 8, 6, 2])],
)
def test_rate_warms_up_then_decays_and_no_step_is_wasted(schedule, rates):
    settings = Optimizer(learning_rate=8, schedule=schedule, warmup_steps=2)
    assert [learning_rate(settings, step, 5) for step in range(1, 6)] == pytest.approx(rates)
