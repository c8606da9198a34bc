"""An agent trains through the gateway on the real SGLang server."""

import pytest

from benchmarks.agents import clients
from benchmarks.harness.runs import NEVER_TIES, Project
from tests.engines.sglang.servers import SERVE
from tests.envs.scripted import env_keys


@pytest.mark.sglang
async def test_agent_on_the_agents_sdk_has_the_servers_logprobs(tmp_path, long_context_model):
    project = Project(tmp_path, long_context_model)
    project.write_code(NEVER_TIES)
    project.write_rows([{"prompt": "Any.", "n": n} for n in (2, 3, 6, 7)])  # On these rows a cut reply is no error.
    agent = env_keys("kind=agent", f"function={clients.__file__}:agents_sdk", "reward=reward.py:reward")
    engine = ["rollout.engine=sglang", f"rollout.sglang.command={SERVE}", "dtype=float32"]

    lines = await project.train(*agent, *engine, "max_lag=0", "steps=2")

    for line in lines:
        assert (line["trained"], line["env/letters/turns"], line["env/letters/sequences"]) == (2, 3, 1)
        assert line["logprob_gap"] < 1e-3
