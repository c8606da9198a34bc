"""Each request to the engine is counted, and only the engine's own failures count as its errors."""

from collections import Counter
from types import SimpleNamespace

import pytest

from asyncrl.monitoring.metrics_sink import NullSink
from asyncrl.rollout.metered_engine import MeteredEngine
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Completion, ModelInput, SamplingParams


class CountingSink(NullSink):
    def __init__(self):
        self.counts = Counter()

    def add(self, name, amount, *labels):
        self.counts[name] += amount


async def test_completion_is_counted_and_holds_the_engine_only_while_it_is_sampled():
    async def sample(prompt, params, version):
        assert metered.is_saturated
        return Completion([7, 8], [-1.0, -1.0], [1, 1], "stop")

    sink = CountingSink()
    engine = SimpleNamespace(sample=sample, saturation=1)
    metered = MeteredEngine(engine, sink, on_completion=lambda: sink.add("completions", 1))
    await metered.sample(ModelInput(), SamplingParams(), None)
    assert sink.counts == {"worker_sampled_tokens_total": 2, "completions": 1}
    assert not metered.is_saturated


@pytest.mark.parametrize(("error", "engine_errors"), [(RuntimeError, 1), (ProblemError, 0)])
async def test_prompt_that_is_at_fault_is_no_engine_error(error, engine_errors):
    async def sample(prompt, params, version):
        raise error

    sink = CountingSink()
    metered = MeteredEngine(SimpleNamespace(sample=sample), sink, on_completion=lambda: None)
    with pytest.raises(error):
        await metered.sample(ModelInput(), SamplingParams(), None)
    assert sink.counts["engine_errors_total"] == engine_errors
    assert metered.requests_in_flight == 0
