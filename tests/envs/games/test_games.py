"""Rewards and advantages, each worked out by hand."""

import asyncio
import random
import re
from collections import Counter

import pytest

from asyncrl import Reply
from asyncrl.envs.builtin.tictactoe import TicTacToe, perfect_move
from asyncrl.envs.games.seats import OtherSeat
from asyncrl.runtime.errors import UserError
from asyncrl.types import BASE_VERSION
from tests.envs.judges.standin import serving
from tests.envs.scripted import by_episode, env_keys, play, table, texts

TICTACTOE = env_keys("kind=tictactoe", "data=")


async def test_each_role_has_its_own_baseline_over_the_games(project):
    won, drawn, lost, forfeit = ("123", "45"), ("12679", "3458"), ("129", "456"), ("1", "1")
    group = await play(project, by_episode(*won, *drawn, *lost, *forfeit), *TICTACTOE)
    # X has 1, 0, -1, 0, whose mean is 0. O has -1, 0, 1, -2, whose mean is -0.5.
    assert table(group)[::2] == [("X", 1, 1), ("X", 0, 0), ("X", -1, -1), ("X", 0, 0)]
    assert table(group)[1::2] == [("O", -1, -0.5), ("O", 0, 0.5), ("O", 1, 1.5), ("O", -2, -1.5)]
    outcomes = [[name for name in ("win", "draw", "loss", "illegal") if each.metrics[name]] for each in group.episodes]
    assert outcomes == [["win"], ["loss"], ["draw"], ["draw"], ["loss"], ["win"], [], ["illegal"]]


async def test_first_movers_edge_is_no_advantage(project):
    group = await play(project, by_episode(*("123", "45") * 4), *TICTACTOE)
    assert table(group) == [("X", 1, 0), ("O", -1, 0)] * 4


async def test_seat_that_never_had_a_turn_is_reported_and_is_in_no_baseline(project):
    group = await play(project, by_episode(["10"], [], ["1 2 3"], [], "123", "45", "1", "1"), *TICTACTOE)
    assert table(group)[::2] == [("X", -2, -1.25), ("X", -2, -1.25), ("X", 1, 1.75), ("X", 0, 0.75)]
    assert table(group)[1::2] == [("O", 0, 0), ("O", 0, 0), ("O", -1, 0.5), ("O", -2, -0.5)]


async def test_run_goes_on_when_the_opponent_always_forfeits_at_once(project):
    project.write_code("def bad(): return 'pass'")
    keys = "learner.probe_every=1", "eval.limit=2", *TICTACTOE, *env_keys("seats.X=reward.py:bad")
    last = (await project.train(*keys))[-1]
    assert (last["no_signal"], last["error"], last["eval_problems"], last["env/letters/turns"]) == (2, 0, 2, 0)


async def test_opponents_whose_functions_have_one_name_have_two_baselines(project):
    for name in ("easy", "hard"):
        (project.folder / f"{name}.py").write_text("def move(): return '9'")
    group = await play(project, lambda *_: "1", *TICTACTOE, *env_keys('opponents=["easy.py:move", "hard.py:move"]'))
    assert {each.role for each in group.episodes} == {f"{r} vs {name}.move" for r in "XO" for name in ("easy", "hard")}


def first_free(episode, turn, prompt):
    return re.search(r"\d", prompt.rpartition("You are")[2])[0]


async def test_held_out_games_are_against_each_opponent_from_each_seat_and_the_same_every_time(project):
    first, again = [await play(project, first_free, f"seed={n}", *TICTACTOE, held_out=True) for n in (0, 1)]
    assert [each.role for each in first.episodes] == ["X vs random", "O vs random", "X vs perfect", "O vs perfect"]
    assert [each.metrics["vs_perfect/win"] for each in first.episodes[2:]] == [0, 0]
    assert [turn.text for turn in first.turns] == [turn.text for turn in again.turns]


@pytest.mark.parametrize("role", "XO")
async def test_perfect_play_never_loses_and_beats_random_play_as_a_rule(role):
    rewards = Counter()
    for seed in range(200):
        game = TicTacToe({})
        game.random = random.Random(seed)

        async def move(messages, game=game):
            mover = messages[-1]["content"][8]
            return Reply(perfect_move(game, role) if mover == role else game.scripts["random"](game))

        rewards[(await game.play({each: OtherSeat(move) for each in "XO"}))[role]] += 1
    assert rewards.keys() == {0, 1}
    assert rewards[1] > 140


TRIO = """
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


@pytest.fixture
def trio(roomy):
    roomy.write_code(TRIO)
    return lambda say, *keys, **options: play(roomy, say, "group_size=2", *env_keys(*keys), **options)


async def test_others_see_only_a_replys_answer_and_are_not_trained_on(trio, files):
    say = by_episode(["1", "x"], ["<think>psst</think>22"], ["1", "xxx"], ["2"])
    group = await trio(say, "seats.c=reward.py:echo")
    assert table(group) == [("a", 1, -1), ("b", 2, 0.5), ("a", 3, 1), ("b", 1, -0.5)]
    assert "user\n1 22 c heard Bid, c.<|im_end|>" in texts(group, files)[1]
    assert [sum(each.ends) for each in group.episodes] == [1] * 4


async def test_one_players_failure_ends_the_game_and_frees_the_rest(trio):
    with pytest.raises(ConnectionError):
        await trio(lambda *_: "1", "seats.b=reward.py:stuck", "seats.c=reward.py:broken")
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_player_whose_budget_is_spent_is_silent(trio):
    group = await trio(lambda *_: "1", "sampling.max_turns=1")
    assert [(each.reward, each.out_of_budget) for each in group.episodes[:2]] == [(0, True), (1, False)]


async def test_endpoint_holds_a_seat(trio, files):
    async with serving(lambda body: f"<think>psst</think>{body['model']}") as server:
        keys = f"players.far.url={server.url}", "players.far.model=big", 'opponents=["far"]'
        group = await trio(lambda *_: "1", *keys)
    assert [each.role for each in group.episodes] == [f"{role} vs far" for role in "aabbcc"]
    assert "user\n1 big big<|im_end|>" in texts(group, files)[1]
    assert [each["role"] for each in server.bodies[-1]["messages"]] == ["user", "assistant", "user"]


async def test_base_model_and_another_hold_seats_in_a_real_run(roomy, model_files, monkeypatch):
    from asyncrl.engines.embedded import EmbeddedEngine

    asked, sample = Counter(), EmbeddedEngine.sample

    def noting(self, prompt, params, version=None):
        if role := re.search(r"Bid, (.)", self._files.tokenizer.decode(prompt.to_ints())):  # or else a probe
            asked[role[1], self._files.config.model_type, version == BASE_VERSION] += 1
        return sample(self, prompt, params, version)

    monkeypatch.setattr(EmbeddedEngine, "sample", noting)
    roomy.write_code(TRIO)
    keys = env_keys("seats.b=base", "seats.c=other", f"players.other.model={model_files('qwen3').name}")
    assert "env/letters/role/a/reward" in (await roomy.train("steps=2", *keys))[-1]
    assert asked.keys() == {("a", "llama", False), ("b", "llama", True), ("c", "qwen3", True)}
    assert [each["roles"] for each in roomy.rollouts()] == [["a"] * 4] * 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["seats.d=base"], 'seats names "d", which is no role'),
        (['opponents=["bsae"]'], 'Did you mean "base"?'),
        ([f"seats.{role}=base" for role in "abc"], "leaves none for the policy"),
        (["seats.a=base", "seats.b=base", 'opponents=["base"]'], "no free seat"),
        (["seats.b=reward.py:mute"], "returned None. Return text."),
        (["players.far.secret=KEY"], "Set model, or url"),
        (["truncation=zero"], "escape a loss"),
        (["kind=math", "seats.a=base"], "seats is for a Game"),
    ],
)
async def test_fault_in_the_seating_is_named(trio, keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        await trio(lambda *_: "1", *keys)


async def test_debate_is_zero_sum_and_the_judges_taste_for_the_first_cancels(roomy, files):
    roomy.write_code("def judge(a, b): return 0.6 + 0.1 * (a.count('!') - b.count('!'))")
    say = by_episode(["a!", "b!"], ["c", "<think>!!!</think>d"], ["e", "f"], ["g", "h!"])
    group = await play(roomy, say, "group_size=2", *env_keys("kind=debate", "judge.function=reward.py:judge"))
    # In the first, pro is preferred by 0.8 when shown first and 0.6 when second: 2 * 0.7 - 1. In the other, by 0.4.
    assert table(group) == [("pro", 0.4, 0.3), ("con", -0.4, -0.3), ("pro", -0.2, -0.3), ("con", 0.2, 0.3)]
    assert [each.metrics["position_bias"] for each in group.episodes] == pytest.approx([0.2] * 4)
    assert "Your opponent says:\nb!" in texts(group, files)[3]


async def test_partners_share_their_reward_and_cannot_cheat(roomy):
    roomy.write_rows([{"word": "moon", "choices": ["moon", "drum"]}])
    good, wrong, spelt, both = (
        (["at night"], ["Moon."]),
        (["loud"], ["drum"]),
        (["M-o-o-n"], []),
        (["?"], ["moon drum"]),
    )
    say = by_episode(*good, *wrong, *spelt, *both)
    found = table(await play(roomy, say, *env_keys("kind=taboo")))
    assert [each[1:] for each in found if each[0] == "describer"] == [(1, 0.75), *[(0, -0.25)] * 3]
    assert [each[1:] for each in found if each[0] == "guesser"] == [
        (1, 0.666667),
        (0, -0.333333),
        (0, 0),
        (0, -0.333333),
    ]


@pytest.mark.parametrize(
    ("word", "clue", "guess", "reward"),
    [
        ("train", "trai", "train", 0),
        ("train", "niart", "train", 0),
        ("train", "It runs when it rains", "Trains!", 1),
        ("carpet", "on the floor", "carpet", 1),
        ("car", "on the road", "careful, no idea", 0),
        ("犬", "bow-wow", "答えは犬です", 1),
    ],
)
async def test_clues_and_guesses_are_read_as_words(roomy, word, clue, guess, reward):
    roomy.write_rows([{"word": word, "choices": ["train", "car", "carpet", "犬"]}])
    group = await play(roomy, lambda episode, *_: [clue, guess][episode % 2], *env_keys("kind=taboo"))
    assert group.episodes[0].reward == reward


async def test_textarena_player_whose_budget_is_spent_forfeits(roomy):
    keys = env_keys("kind=textarena", "data=", "game=TicTacToe-v0", "sampling.max_turns=1")
    group = await play(roomy, lambda episode, *_: f"[{episode % 2}]", *keys)
    assert table(group)[:2] == [("player0", -1, 0), ("player1", 0, 0)]


async def test_debaters_are_given_all_of_a_rows_messages(roomy, files):
    roomy.write_code("def judge(a, b): return 0.5")
    messages = [{"role": "system", "content": "Bob took it."}, {"role": "user", "content": "Who?"}]
    roomy.write_rows([{"messages": messages, "Positions": ["Bob", "Ann"]}])
    group = await play(roomy, lambda *_: "x", *env_keys("kind=debate", "judge.function=reward.py:judge"))
    assert "Bob took it.\n\nWho?\nYour position: Bob" in texts(group, files)[0]


async def test_textarena_game_has_its_own_rewards_and_each_player_is_one_sequence(roomy):
    games = ["[0]", "[1]", "[2]"], ["[3]", "[4]"], ["[0]", "pass", "pass"], ["[3]"]
    random.seed(1)
    group = await play(
        roomy, by_episode(*games), "group_size=2", *env_keys("kind=textarena", "data=", "game=TicTacToe-v0")
    )
    assert table(group) == [("player0", 1, 1), ("player1", -1, -1), ("player0", -1, -1), ("player1", 1, 1)]
    assert [(sum(each.ends), each.metrics["illegal"]) for each in group.episodes] == [(1, 0), (1, 0), (1, 1), (1, 0)]
    assert random.random() == random.Random(1).random()  # it has not reseeded the global generator


@pytest.mark.parametrize(("key", "message"), [("game=TicTacTo-v0", "Did you mean"), ("player_count=3", "has to be 2")])
async def test_textarena_game_that_cannot_begin_is_named(roomy, key, message):
    with pytest.raises(UserError, match=message):
        await play(roomy, None, *env_keys("kind=textarena", "data=", "game=TicTacToe-v0", key))
