"""Tournaments among a group's completions, with a user's function as the judge."""

import re
from collections import Counter

import pytest

from asyncrl.cli.check import check
from asyncrl.envs.judges.tournament import pairings
from asyncrl.runtime.errors import UserError
from asyncrl.types import Completion
from benchmarks.harness.tiny import END
from tests.envs.scripted import by_episode, env_keys, play, table


@pytest.mark.parametrize("size", range(2, 10))
def test_everyone_plays_equally_often(size):
    for matches in (None, *range(1, size + 1)):
        expected = min(matches or size, size - 1)
        if expected % 2 == 1 and size % 2 == 1:
            with pytest.raises(UserError, match="even"):
                pairings(size, matches)
            continue
        pairs = pairings(size, matches)
        assert Counter(player for pair in pairs for player in pair) == dict.fromkeys(range(size), expected)
        assert len({frozenset(pair) for pair in pairs if pair[0] != pair[1]}) == len(pairs)


@pytest.fixture
def contest(project):
    def run(code, replies, *keys, **options):
        project.write_code(code)
        keys = env_keys("kind=pairwise", "judge.function=reward.py:judge", *keys)
        say = by_episode(*([reply] for reply in replies))
        return play(project, say, f"group_size={max(2, len(replies))}", project.with_eval, *keys, **options)

    return run


LONGER = "def judge(a, b): return len(a) > len(b)"
FIVE = ["x" * n for n in range(1, 6)]


@pytest.mark.parametrize("code", [LONGER, "def judge(completion): return len(completion)"], ids=["pairs", "scores"])
async def test_round_robin_of_five_ranks_them_all(contest, code):
    assert table(await contest(code, FIVE)) == [("", n / 4, n / 4 - 0.5) for n in range(5)]


async def test_sparse_tournament_is_a_ring(contest):
    group = await contest(LONGER, FIVE, "matches=2")
    assert [each.reward for each in group.episodes] == [0, 0.5, 0.5, 0.5, 1]


async def test_equal_replies_tie(contest):
    group = await contest(LONGER, ["x", "xx", "xx"])
    assert [each.reward for each in group.episodes] == [0, 0.75, 0.75]


async def test_judge_that_always_takes_the_first_gives_no_signal_and_is_reported(contest):
    group = await contest("def judge(a, b): return 1", FIVE)
    assert table(group) == [("", 0.5, 0)] * 5
    assert group.episodes[0].metrics == {"position_bias": 1, "judge_flipped": 1, "judge_failed": 0}


async def test_all_matches_are_judged_at_once_and_in_both_orders(contest):
    code = f"import threading\nall_here = threading.Barrier(20, timeout=60)\n{LONGER} if all_here.wait() + 1 else None"
    group = await contest(code, FIVE, "judge.concurrency=20")
    assert group.episodes[4].reward == 1


async def test_reply_that_the_judge_fails_on_is_left_out_and_gains_nothing(contest):
    """It would have beaten the one rival that it could be compared with, and lost to the others."""
    group = await contest(f"{LONGER} if 'xx' != a or b == 'x' else None", FIVE[:4])
    assert table(group) == [("", 0, -0.5), ("", 0.5, 0), ("", 0.5, 0), ("", 1, 0.5)]
    assert [each.excluded for each in group.episodes] == [False, True, False, False]
    assert [each.metrics["judge_failed"] for each in group.episodes] == pytest.approx([0, 2 / 3, 1 / 3, 1 / 3])


async def test_judge_that_fails_on_most_fails_the_attempt(contest):
    with pytest.raises(UserError, match="failed in 9 of 10 matches"):
        await contest(f"{LONGER} if len(a + b) == 3 else None", FIVE)


async def test_judge_that_changes_its_row_misleads_no_other_call(contest):
    group = await contest("def judge(completion, problem): return problem.pop('n', -1)", FIVE)
    assert [each.reward for each in group.episodes] == [0.5] * 5


async def test_check_asks_the_judge(project, capsys):
    project.write_code("def judge(a, b): return 1 / 0")
    await check(project.load(*env_keys("kind=pairwise", "judge.function=reward.py:judge")))
    assert re.search(r"(?s)ZeroDivisionError.*but scoring failed here", capsys.readouterr().out)


@pytest.mark.parametrize(("reply", "win", "tie"), [("xxx", 1, 0), ("xx", 0, 1), ("x", 0, 0)])
async def test_held_out_reply_meets_the_base_models(contest, files, reply, win, tie):
    class ModelProvider:
        async def base(self, prompt, params):
            assert params.temperature == 0
            assert "Held out 1." in files.tokenizer.decode(prompt.to_ints())
            return Completion([*files.tokenizer.encode("xx"), END], [], [], "stop")

    group = await contest(LONGER, [reply], held_out=True, host=ModelProvider())
    (episode,) = group.episodes
    assert episode.reward == win + tie / 2
    assert episode.metrics["win"] == win
    assert episode.metrics["tie"] == tie


@pytest.mark.parametrize(
    ("code", "keys", "message"),
    [
        ("def judge(first, second): ...", [], "as in judge(a, b, problem)"),
        ("def judge(a, b): return -1", [], "Return 1 if a is better"),
        ("def judge(a, b): return 'A'", [], "Return a finite number"),
        (LONGER, ["kind=judged"], "this kind scores one"),
        (LONGER, ["matches=3"], "Make matches or group_size even"),
        (LONGER, ["judge="], "needs a judge"),
        (LONGER, ["kind=math"], "judge is not used"),
        (LONGER, ["judge.model=base"], "set one of"),
        (LONGER, ["judge.label=good"], "label has no effect without a classifier"),
        (LONGER, ["judge.rubrick=x"], 'Did you mean "rubric"?'),
        (f"{LONGER}\ndef reward(completion, judge): ...", ["kind=reward.py:reward"], 'with "async def"'),
    ],
)
async def test_fault_in_a_judge_is_named(contest, code, keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        await contest(code, FIVE, *keys)
