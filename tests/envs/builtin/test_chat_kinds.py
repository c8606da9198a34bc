"""The built-in kinds `guess` and `debug`."""

import re

import pytest

from asyncrl.runtime.errors import ProblemError
from tests.envs.scripted import by_episode, env_keys, play, table, texts, tool_call

BUGGY_ROW = {
    "prompt": "double(x) doubles it.",
    "buggy_code": "def double(x):\n    return x + 2",
    "tests": ["assert double(2) == 4", "assert double(3) == 6"],
    "hidden": ["assert double(5) == 10"],
}


async def test_guessing_pays_less_for_each_miss(long_context_project, files):
    long_context_project.write_rows([{"secret": 6}])
    script = by_episode(["6"], ["4", "hm", "I say 7, no: 6"], ["8", "7", "5", "1"])
    group = await play(long_context_project, script, "group_size=3", *env_keys("kind=guess", "highest=8"))
    assert [episode.reward for episode in group.episodes] == [1, 0.75, 0]
    assert re.findall(r"Higher|Lower", texts(group, files)[-1]) == ["Lower", "Lower", "Higher"]


async def test_guesser_that_runs_out_of_turns_counts_as_wrong(long_context_project):
    long_context_project.write_rows([{"Secret": 6.0}])
    script = by_episode(["6"], ["1", "2"])
    group = await play(long_context_project, script, "group_size=2", *env_keys("kind=guess", "sampling.max_turns=2"))
    assert [episode.metrics["correct"] for episode in group.episodes] == [1, 0]


async def test_program_without_a_bug_is_the_rows_fault(long_context_project):
    long_context_project.write_rows([BUGGY_ROW | {"buggy_code": "def double(x): return 2 * x"}])
    with pytest.raises(ProblemError, match="passes the tests"):
        await play(long_context_project, lambda *_: "Done.", *env_keys("kind=debug"))


async def test_debugging_is_graded_on_the_program_as_it_was_left(long_context_project, files):
    long_context_project.write_rows([BUGGY_ROW])
    run_tests = tool_call("run_tests")
    fix = tool_call("replace", old="+", new="*")
    fixed = [run_tests, fix + run_tests, "Done."]
    overfitted = [tool_call("write", code="double = {2: 4, 3: 6}.get") + run_tests, "Done."]
    broken = [
        tool_call("replace", old="x", new="y"),
        tool_call("write", code="def double(:") + run_tests,
        "All tests pass.",
    ]
    out_of_turns = [fix, run_tests, run_tests]
    keys = env_keys("kind=debug", "hidden_tests_field=hidden", "sampling.max_turns=3")
    group = await play(long_context_project, by_episode(fixed, overfitted, broken, out_of_turns), *keys)
    assert table(group) == [("", 1, 0.5), ("", 0, -0.5), ("", 0, -0.5), ("", 1, 0.5)]
    turns = texts(group, files)
    assert "1 of 2 tests pass.\nassert double(3) == 6\nAssertionError" in turns[1]
    assert "All 2 tests pass." in turns[2]
    assert "All 2 tests pass." in turns[4]
    assert "stands 2 times" in turns[6]
    assert "SyntaxError" in turns[7]
    assert "double(5)" not in "".join(turns)
