"""Seats, opponents and baselines in games. Each reward and advantage is worked out by hand."""

import asyncio
import re
from collections import Counter

import pytest

from asyncrl.runtime.errors import UserError
from asyncrl.types import BASE_VERSION
from tests.envs.judges.standin import serving
from tests.envs.scripted import by_episode, env_keys, play, table, texts

# In tic-tac-toe, an episode's script is a string with one move for each character.
TICTACTOE = env_keys("kind=tictactoe", "data=")

THREE_PLAYER_GAME = """
import asyncio
from asyncrl import Game
class reward(Game):
    roles = ("a", "b", "c")
    async def play(self, seats):
        bids = await asyncio.gather(*(seat.ask(f"Bid, {role}.") for role, seat in seats.items()))
        last = await seats["a"].ask(" ".join(bid.text for bid in bids))
        return {"a": len(last.text), "b": len(bids[1].text), "c": len(bids[2].text)}
def echo(messages, role):
    return f"{role} heard {messages[-1]['content']}"
async def stuck():
    await asyncio.Event().wait()
def broken():
    raise ConnectionError
def mute():
    pass
"""


def always_one(episode, turn, prompt):
    return "1"


def first_free_square(episode, turn, prompt):
    board = prompt.rpartition("You are")[2]
    return re.search(r"\d", board)[0]


@pytest.fixture
def play_three(long_context_project):
    """Returns a function that plays the three-player game twice, with a script and the environment's settings."""
    long_context_project.write_code(THREE_PLAYER_GAME)
    return lambda script, *keys: play(long_context_project, script, "group_size=2", *env_keys(*keys))


async def test_each_role_has_its_own_baseline_over_the_games(project):
    x_wins = ("123", "45")
    draw = ("12679", "3458")
    o_wins = ("129", "456")
    o_forfeits = ("1", "1")
    group = await play(project, by_episode(*x_wins, *draw, *o_wins, *o_forfeits), *TICTACTOE)
    # X has 1, 0, -1, 0, whose mean is 0. O has -1, 0, 1, -2, whose mean is -0.5.
    assert table(group)[::2] == [("X", 1, 1), ("X", 0, 0), ("X", -1, -1), ("X", 0, 0)]
    assert table(group)[1::2] == [("O", -1, -0.5), ("O", 0, 0.5), ("O", 1, 1.5), ("O", -2, -1.5)]
    names = ("win", "draw", "loss", "illegal")
    outcomes = [[name for name in names if episode.metrics[name]] for episode in group.episodes]
    assert outcomes == [["win"], ["loss"], ["draw"], ["draw"], ["loss"], ["win"], [], ["illegal"]]


async def test_first_movers_edge_is_no_advantage(project):
    x_always_wins = ["123", "45"] * 4
    group = await play(project, by_episode(*x_always_wins), *TICTACTOE)
    assert table(group) == [("X", 1, 0), ("O", -1, 0)] * 4


async def test_seat_that_never_had_a_turn_is_reported_and_is_in_no_baseline(project):
    group = await play(project, by_episode(["10"], [], ["1 2 3"], [], "123", "45", "1", "1"), *TICTACTOE)
    assert table(group)[::2] == [("X", -2, -1.25), ("X", -2, -1.25), ("X", 1, 1.75), ("X", 0, 0.75)]
    assert table(group)[1::2] == [("O", 0, 0), ("O", 0, 0), ("O", -1, 0.5), ("O", -2, -0.5)]


async def test_run_goes_on_when_the_opponent_always_forfeits_at_once(project):
    project.write_code("def bad(): return 'pass'")
    keys = ["learner.probe_every=1", "eval.limit=2", *TICTACTOE, *env_keys("seats.X=reward.py:bad")]
    *_, last = await project.train(*keys)
    assert (last["no_signal"], last["error"], last["eval_problems"], last["env/letters/turns"]) == (2, 0, 2, 0)


async def test_opponents_whose_functions_have_one_name_have_two_baselines(project):
    for name in ("easy", "hard"):
        (project.folder / f"{name}.py").write_text("def move(): return '9'")
    group = await play(project, always_one, *TICTACTOE, *env_keys('opponents=["easy.py:move", "hard.py:move"]'))
    roles = {episode.role for episode in group.episodes}
    assert roles == {"X vs easy.move", "O vs easy.move", "X vs hard.move", "O vs hard.move"}


async def test_held_out_games_are_against_each_opponent_from_each_seat_and_the_same_every_time(project):
    group = await play(project, first_free_square, "seed=0", *TICTACTOE, held_out=True)
    again = await play(project, first_free_square, "seed=1", *TICTACTOE, held_out=True)
    roles = [episode.role for episode in group.episodes]
    assert roles == ["X vs random", "O vs random", "X vs perfect", "O vs perfect"]
    assert [episode.metrics["vs_perfect/win"] for episode in group.episodes[2:]] == [0, 0]
    assert [turn.text for turn in group.turns] == [turn.text for turn in again.turns]


async def test_other_players_see_no_reasoning_and_are_not_trained_on(play_three, files):
    script = by_episode(["1", "x"], ["<think>psst</think>22"], ["1", "xxx"], ["2"])
    group = await play_three(script, "seats.c=reward.py:echo")
    assert table(group) == [("a", 1, -1), ("b", 2, 0.5), ("a", 3, 1), ("b", 1, -0.5)]
    assert "user\n1 22 c heard Bid, c.<|im_end|>" in texts(group, files)[1]
    assert [sum(episode.ends_sequence) for episode in group.episodes] == [1] * 4


async def test_one_players_failure_ends_the_game_and_cancels_the_rest(play_three):
    with pytest.raises(ConnectionError):
        await play_three(always_one, "seats.b=reward.py:stuck", "seats.c=reward.py:broken")
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_player_whose_budget_is_spent_gives_empty_replies(play_three):
    group = await play_three(always_one, "sampling.max_turns=1")
    assert [(episode.reward, episode.out_of_budget) for episode in group.episodes[:2]] == [(0, True), (1, False)]


async def test_endpoint_holds_a_seat(play_three, files):
    async with serving(lambda body: f"<think>psst</think>{body['model']}") as server:
        keys = [f"players.far.url={server.url}", "players.far.model=big", 'opponents=["far"]']
        group = await play_three(always_one, *keys)
    assert [episode.role for episode in group.episodes] == [f"{role} vs far" for role in "aabbcc"]
    assert "user\n1 big big<|im_end|>" in texts(group, files)[1]
    assert [message["role"] for message in server.bodies[-1]["messages"]] == ["user", "assistant", "user"]


async def test_base_model_and_another_hold_seats_in_a_real_run(long_context_project, model_files, monkeypatch):
    from asyncrl.engines.embedded import EmbeddedEngine

    requests = Counter()  # By role, type of model, and whether the base weights were asked for.
    sample = EmbeddedEngine.sample

    def counting_sample(self, prompt, params, version=None):
        text = self._files.tokenizer.decode(prompt.to_ints())
        if role := re.search(r"Bid, (.)", text):  # Any other prompt is a probe.
            requests[role[1], self._files.config.model_type, version == BASE_VERSION] += 1
        return sample(self, prompt, params, version)

    monkeypatch.setattr(EmbeddedEngine, "sample", counting_sample)
    long_context_project.write_code(THREE_PLAYER_GAME)
    keys = env_keys("seats.b=base", "seats.c=other", f"players.other.model={model_files('qwen3').name}")
    *_, last = await long_context_project.train("steps=2", *keys)
    assert "env/letters/role/a/reward" in last
    assert requests.keys() == {("a", "llama", False), ("b", "llama", True), ("c", "qwen3", True)}
    assert [rollout["roles"] for rollout in long_context_project.rollouts()] == [["a"] * 4] * 4


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (["seats.d=base"], 'seats names "d"'),
        (['opponents=["bsae"]'], '"base"'),
        (["seats.a=base", "seats.b=base", "seats.c=base"], "seats leaves none"),
        (["seats.a=base", "seats.b=base", 'opponents=["base"]'], 'opponent "base"'),
        (["seats.b=reward.py:mute"], "returned None"),
        (["players.far.secret=KEY"], "url"),
        (["truncation=zero"], "env.letters.truncation"),
        (["kind=math", "seats.a=base"], "env.letters.seats"),
    ],
)
async def test_fault_in_the_seating_is_named(play_three, keys, named):
    with pytest.raises(UserError, match=re.escape(named)):
        await play_three(always_one, *keys)
