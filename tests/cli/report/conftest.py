import asyncio
import json

import pytest

from asyncrl.store.ledger import Ledger
from asyncrl.types import Problem
from benchmarks.harness.runs import Project
from tests.envs.scripted import by_episode, env_keys, play, tool_call

REWARD = """
def reward(completion):
    bonus = 10 if completion == "42" else 0
    return len(completion) % 5 + bonus
"""


@pytest.fixture(scope="session")
def markup():
    """Text that would break the page, or run in it, if it were taken for HTML or for a placeholder."""
    return "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- {{data}} \u2028"


@pytest.fixture(scope="session")
def trained(tmp_path_factory, long_context_model, markup):
    """A project with three real steps, and then a group with tools, a game and a failure. Tests only read its run."""
    project = Project(tmp_path_factory.mktemp("report"), long_context_model)
    project.write_code(REWARD)
    asyncio.run(project.train(project.with_eval, "advantage.leave_one_out=true"))
    asyncio.run(add_scripted_groups(project, markup))
    return project


async def add_scripted_groups(project, markup):
    call = "<think>Add.</think>" + tool_call("calculator", expression="6*7")
    replies = by_episode([call, "42"], [markup])
    tools_group = await play(project, replies, "group_size=2", *env_keys('tools=["calculator"]'))
    moves = by_episode("123", "45", "1", "1")
    game_group = await play(project, moves, "group_size=2", *env_keys("kind=tictactoe", "data="))

    row = json.dumps({"prompt": markup})
    tools, game, broken = [Problem(env, 9, 0, row) for env in ("tools", "game", "broken")]
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        ledger.add_problems([tools, game, broken])
        ledger.add_group(tools.id, "worker", tools_group, "trained")
        ledger.add_group(game.id, "worker", game_group, "trained")
        ledger.set_back(broken.id, {}, markup)
