"""The built-in games. Each reward and advantage is worked out by hand."""

import random
import re
from collections import Counter

import pytest

from asyncrl import Reply
from asyncrl.envs.builtin.tictactoe import TicTacToe, perfect_move, random_move
from asyncrl.envs.games.seats import FixedSeat
from asyncrl.runtime.errors import UserError
from tests.envs.scripted import by_episode, env_keys, play, table, texts

DEBATE = env_keys("kind=debate", "judge.function=reward.py:judge")
TEXTARENA = env_keys("kind=textarena", "data=", "game=TicTacToe-v0")


@pytest.mark.parametrize("perfect_role", ["X", "O"])
async def test_perfect_play_never_loses_and_beats_random_play_as_a_rule(perfect_role):
    reward_counts = Counter()
    for seed in range(200):
        game = TicTacToe({})
        game.random = random.Random(seed)

        async def move(messages, game=game):
            if messages[-1]["content"].startswith(f"You are {perfect_role}"):
                return Reply(perfect_move(game, perfect_role))
            return Reply(random_move(game))

        rewards = await game.play({"X": FixedSeat(move), "O": FixedSeat(move)})
        reward_counts[rewards[perfect_role]] += 1
    assert reward_counts.keys() == {0, 1}
    assert reward_counts[1] > 140


async def test_debate_is_zero_sum_and_the_judges_position_bias_cancels(long_context_project, files):
    long_context_project.write_code("def judge(a, b): return 0.6 + 0.1 * (a.count('!') - b.count('!'))")
    script = by_episode(["a!", "b!"], ["c", "<think>!!!</think>d"], ["e", "f"], ["g", "h!"])
    group = await play(long_context_project, script, "group_size=2", *DEBATE)
    # In the first debate, pro is preferred by 0.8 when it is shown first and by 0.6 when second, so its reward is
    # 2 * 0.7 - 1. In the other debate, the mean of the two is 0.4.
    assert table(group) == [("pro", 0.4, 0.3), ("con", -0.4, -0.3), ("pro", -0.2, -0.3), ("con", 0.2, 0.3)]
    assert [episode.metrics["position_bias"] for episode in group.episodes] == pytest.approx([0.2] * 4)
    assert "Your opponent says:\nb!" in texts(group, files)[3]


async def test_debaters_are_given_all_of_a_rows_messages(long_context_project, files):
    long_context_project.write_code("def judge(a, b): return 0.5")
    messages = [{"role": "system", "content": "Bob took it."}, {"role": "user", "content": "Who?"}]
    long_context_project.write_rows([{"messages": messages, "Positions": ["Bob", "Ann"]}])
    group = await play(long_context_project, lambda *_: "x", *DEBATE)
    assert "Bob took it.\n\nWho?\nYour position: Bob" in texts(group, files)[0]


async def test_taboo_partners_share_their_reward_and_cannot_cheat(long_context_project):
    long_context_project.write_rows([{"word": "moon", "choices": ["moon", "drum"]}])
    right = (["at night"], ["Moon."])
    wrong = (["loud"], ["drum"])
    spelt_out = (["M-o-o-n"], [])
    names_both = (["?"], ["moon drum"])
    group = await play(
        long_context_project, by_episode(*right, *wrong, *spelt_out, *names_both), *env_keys("kind=taboo")
    )
    assert table(group) == [
        ("describer", 1, 0.75),
        ("guesser", 1, 0.666667),
        ("describer", 0, -0.25),
        ("guesser", 0, -0.333333),
        ("describer", 0, -0.25),
        ("guesser", 0, 0),  # It had no turn.
        ("describer", 0, -0.25),
        ("guesser", 0, -0.333333),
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
async def test_taboo_clues_and_guesses_are_read_as_words(long_context_project, word, clue, guess, reward):
    long_context_project.write_rows([{"word": word, "choices": ["train", "car", "carpet", "犬"]}])
    group = await play(
        long_context_project, lambda episode, *_: clue if episode % 2 == 0 else guess, *env_keys("kind=taboo")
    )
    assert group.episodes[0].reward == reward


async def test_textarena_player_whose_budget_is_spent_forfeits(long_context_project):
    group = await play(
        long_context_project, lambda episode, *_: f"[{episode % 2}]", *TEXTARENA, *env_keys("sampling.max_turns=1")
    )
    assert table(group)[:2] == [("player0", -1, 0), ("player1", 0, 0)]


async def test_textarena_game_has_its_own_rewards_and_each_player_is_one_sequence(long_context_project):
    won = (["[0]", "[1]", "[2]"], ["[3]", "[4]"])
    illegal = (["[0]", "pass", "pass"], ["[3]"])
    random.seed(1)
    group = await play(long_context_project, by_episode(*won, *illegal), "group_size=2", *TEXTARENA)
    assert table(group) == [("player0", 1, 1), ("player1", -1, -1), ("player0", -1, -1), ("player1", 1, 1)]
    assert [sum(episode.ends_sequence) for episode in group.episodes] == [1, 1, 1, 1]
    assert [episode.metrics["illegal"] for episode in group.episodes] == [0, 0, 1, 0]
    assert random.random() == random.Random(1).random()  # TextArena has not reseeded the global generator.


@pytest.mark.parametrize(("key", "named"), [("game=TicTacTo-v0", "TicTacToe-v0"), ("player_count=3", "player_count")])
async def test_textarena_game_that_cannot_begin_is_named(long_context_project, key, named):
    with pytest.raises(UserError, match=re.escape(named)):
        await play(long_context_project, None, *TEXTARENA, *env_keys(key))
