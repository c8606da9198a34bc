"""The Tinker Cookbook's own environments, with its own functions as the oracle."""

import numpy as np
import pytest

from asyncrl.algorithms.advantages import advantages
from asyncrl.algorithms.sequences import build_sequences
from asyncrl.config.env import Sampling
from asyncrl.config.schema import Advantage
from asyncrl.envs.budget import Budget
from asyncrl.envs.sources import open_sources
from asyncrl.rollout.serialization import to_group
from asyncrl.runtime.errors import UserError
from asyncrl.types import Completion
from benchmarks.harness.tiny import END
from tests.envs.scripted import by_episode, env_keys, play, table


def cookbook_keys(builder, *args):
    """Returns the overrides that select a Cookbook builder, with its arguments."""
    arg_keys = [f"args.{arg}" for arg in ("renderer_name=qwen3_instruct", *args)]
    return env_keys("kind=cookbook", "data=", f"builder={builder}", *arg_keys)


ARITHMETIC = "tinker_cookbook.recipes.math_rl.arithmetic_env:ArithmeticDatasetBuilder"
GUESSING = "tinker_cookbook.recipes.multiplayer_rl.guess_number.env:GuessNumberDatasetBuilder"
TICTACTOE_KEYS = cookbook_keys(
    "tinker_cookbook.recipes.multiplayer_rl.text_arena.env:TwoPlayerTextArenaDatasetBuilder",
    "game_name=TicTacToe-v0",
    "num_train_datapoints=8",
    "num_test_datapoints=2",
    "test_opponent=random",
)


@pytest.mark.parametrize("masks_a_turn", [False, True])
@pytest.mark.parametrize(
    "keys", [cookbook_keys(ARITHMETIC, "n_batches=1"), cookbook_keys(GUESSING)], ids=["arithmetic", "guessing"]
)
async def test_advantages_and_data_equal_the_cookbooks(project, files, monkeypatch, keys, masks_a_turn):
    from tinker_cookbook.rl import data_processing

    from asyncrl.envs import cookbook_group

    sources = await open_sources(project.load(*keys), files)
    source = sources.train["letters"]
    row = source.problems.row(0)
    right_reply = f"Guess: {row['answer']}" if "answer" in row else str(row["argument 0"] + row["argument 1"])
    wrong_replies = ["Guess: 2000", "a b"]
    rng = np.random.default_rng(0)

    async def policy(episode, turn, *rest):
        reply = right_reply if episode == turn else wrong_replies[episode % 2]
        tokens = files.tokenizer.encode(reply)
        if episode != 3:
            tokens.append(END)
        logprobs = -rng.random(len(tokens))
        return Completion(tokens, logprobs.tolist(), [1] * len(tokens), "stop")

    cookbook_groups = []
    convert_group = cookbook_group.convert_group

    def keep_and_convert(group):
        group.trajectories_G[1].transitions[0].metrics["parse_error_masked"] = float(masks_a_turn)
        cookbook_groups.append(group)
        return convert_group(group)

    monkeypatch.setattr(cookbook_group, "convert_group", keep_and_convert)
    builder = source.env.builder(0, "", held_out=False)
    group, roles = await builder.play(policy, Budget(Sampling(), files.context))
    recorded = to_group(group, roles, [], 1.0, files.reply_text)
    found_D = [sequence.datum for sequence in build_sequences(recorded, advantages(recorded, Advantage()))]

    expected_advantages = data_processing.compute_advantages(cookbook_groups)
    expected_D, _ = data_processing.assemble_training_data(cookbook_groups, expected_advantages)
    expected_D = [datum for datum in expected_D if datum.loss_fn_inputs["mask"].to_numpy().any()]
    assert expected_advantages[0].any()
    for found, expected in zip(found_D, expected_D, strict=True):
        assert found.model_input.to_ints() == expected.model_input.to_ints()
        for name, values in found.loss_fn_inputs.items():
            expected_values = expected.loss_fn_inputs[name].to_numpy()
            if name == "logprobs":  # The Cookbook keeps those of a masked turn.
                expected_values = expected_values * found.loss_fn_inputs["mask"]
            np.testing.assert_allclose(values, expected_values, atol=1e-6)


async def test_cookbook_builder_is_trained_on(project):
    metrics = await project.train(*cookbook_keys(ARITHMETIC, "n_batches=4"))
    assert [len(rollout["rewards"]) for rollout in project.rollouts()] == [4] * 6
    assert {"env/letters/metrics/correct", "env/letters/tag/problems/reward"} <= metrics[0].keys()


@pytest.mark.parametrize("args", [[], ["n_batchs=1"]], ids=["missing", "misspelt"])
async def test_builders_missing_or_misspelt_argument_is_named(project, files, args):
    with pytest.raises(UserError, match='"n_batches"') as raised:
        await open_sources(project.load(*cookbook_keys(ARITHMETIC, *args)), files)
    assert ("n_batchs" in str(raised.value)) == bool(args)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [("012", "34", [("", 1, 1), ("", -1, -1)]), ("01", "33", [("", 0, 1), ("", -2, -1)])],
    ids=["a win", "an illegal move"],
)
async def test_cookbooks_tictactoe_has_its_rewards_and_its_one_baseline_for_both_seats(
    long_context_project, first, second, expected
):
    script = by_episode([f"[{square}]" for square in first], [f"[{square}]" for square in second])
    group = await play(long_context_project, script, *TICTACTOE_KEYS)
    assert table(group) == expected


async def test_cookbooks_tictactoe_is_trained_on(long_context_project):
    *_, last = await long_context_project.train("steps=1", *TICTACTOE_KEYS)
    assert (last["trained"], last["failed"], last["eval_failed"]) == (2, 0, 0)
