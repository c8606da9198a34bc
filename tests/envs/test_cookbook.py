"""The Tinker Cookbook's own environments, with its own functions as the oracle."""

import numpy as np
import pytest

from asyncrl.algorithms.advantages import advantages
from asyncrl.algorithms.sequences import traces
from asyncrl.config.env import Sampling
from asyncrl.config.schema import Advantage
from asyncrl.envs.budget import Budget
from asyncrl.envs.sources import open_sources
from asyncrl.rollout.serialization import record
from asyncrl.runtime.errors import UserError
from asyncrl.types import Completion
from tests.envs.scripted import by_episode, play, table
from tests.tiny import END

ARITHMETIC = "tinker_cookbook.recipes.math_rl.arithmetic_env:ArithmeticDatasetBuilder"
GUESSING = "tinker_cookbook.recipes.multiplayer_rl.guess_number.env:GuessNumberDatasetBuilder"
TICTACTOE = "tinker_cookbook.recipes.multiplayer_rl.text_arena.env:TwoPlayerTextArenaDatasetBuilder"


def settings(builder, *args):
    keys = "kind=cookbook", "data=", f"builder={builder}", "args.renderer_name=qwen3_instruct", *args
    return [f"env.letters.{key}" for key in keys]


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("builder", [(ARITHMETIC, "args.n_batches=1"), (GUESSING,)], ids=["arithmetic", "guessing"])
async def test_advantages_and_data_equal_the_cookbooks(project, files, monkeypatch, builder, masks):
    from tinker_cookbook.rl import data_processing

    from asyncrl.envs import cookbook_group

    source = (await open_sources(project.load(*settings(*builder)), files)).train["letters"]
    group, chance, theirs = source.env.builder(0, "", False), np.random.default_rng(0), []
    row, convert = source.problems.row(0), cookbook_group.converted
    right = f"Guess: {row['answer']}" if "answer" in row else str(row["argument 0"] + row["argument 1"])

    async def policy(episode, turn, *rest):
        text = right if episode == turn else ["Guess: 2000", "a b"][episode % 2]
        tokens = files.tokenizer.encode(text) + [END] * (episode != 3)
        return Completion(tokens, (-chance.random(len(tokens))).tolist(), [1] * len(tokens), "stop")

    def keep(played):
        played.trajectories_G[1].transitions[0].metrics["parse_error_masked"] = float(masks)
        theirs.append(played)
        return convert(played)

    monkeypatch.setattr(cookbook_group, "converted", keep)
    ours = record(*await group.play(policy, Budget(Sampling(), files.context)), [], 1.0, files.reply_text)
    expected_G = data_processing.compute_advantages(theirs)
    expected_D = data_processing.assemble_training_data(theirs, expected_G)[0]
    expected_D = [datum for datum in expected_D if datum.loss_fn_inputs["mask"].to_numpy().any()]
    found_D = [trace.datum for trace in traces(ours, advantages(ours, Advantage()))]
    assert expected_G[0].any()
    for found, expected in zip(found_D, expected_D, strict=True):
        assert found.model_input.to_ints() == expected.model_input.to_ints()
        for name, values in found.loss_fn_inputs.items():
            mask = found.loss_fn_inputs["mask"] if name == "logprobs" else 1  # they keep those of a masked turn
            np.testing.assert_allclose(values, expected.loss_fn_inputs[name].to_numpy() * mask, atol=1e-6)


async def test_cookbook_builder_is_trained_on(project):
    lines = await project.train(*settings(ARITHMETIC, "args.n_batches=4"))
    assert [len(each["rewards"]) for each in project.rollouts()] == [4] * 6
    assert {"env/letters/metrics/correct", "env/letters/tag/problems/reward"} <= lines[0].keys()


@pytest.mark.parametrize(
    ("args", "message"), [([], 'needs "n_batches"'), (["args.n_batchs=1"], 'Did you mean "n_batches"')]
)
async def test_builders_missing_or_misspelt_argument_is_named(project, files, args, message):
    with pytest.raises(UserError, match=message):
        await open_sources(project.load(*settings(ARITHMETIC, *args)), files)


GAME = "game_name=TicTacToe-v0", "num_train_datapoints=8", "num_test_datapoints=2", "test_opponent=random"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [("012", "34", [("", 1, 1), ("", -1, -1)]), ("01", "33", [("", 0, 1), ("", -2, -1)])],
    ids=["a win", "an illegal move"],
)
async def test_cookbooks_tictactoe_has_its_rewards_and_its_one_baseline_for_both_seats(roomy, first, second, expected):
    say = by_episode(*([f"[{square}]" for square in moves] for moves in (first, second)))
    assert table(await play(roomy, say, *settings(TICTACTOE, *(f"args.{each}" for each in GAME)))) == expected


async def test_cookbooks_tictactoe_is_trained_on(roomy):
    last = (await roomy.train("steps=1", *settings(TICTACTOE, *(f"args.{each}" for each in GAME))))[-1]
    assert (last["trained"], last["failed"], last["eval_failed"]) == (2, 0, 0)
