"""reasoning-gym's data sets and scorers, in the sandbox."""

import psutil
import pytest

from asyncrl.envs.builtin import reasoning_gym as kind
from asyncrl.runtime.errors import UserError
from benchmarks.harness.runs import wait_until
from tests.envs.scripted import by_episode, env_keys, play

GYM = env_keys("kind=reasoning_gym", "data=")


async def test_problems_and_scores_are_the_librarys_own(long_context_project):
    import reasoning_gym

    dataset = reasoning_gym.create_dataset("chain_sum", seed=0, max_terms=2)
    entry = dataset[100]  # The first hundred are held out.
    answers = [entry["answer"], f"It is {entry['answer']}", "none"]
    replies = [[f"<answer>x</answer> No: <answer> {answer} </answer>"] for answer in answers]
    settings = "group_size=3", *GYM, *env_keys("dataset=chain_sum", "args.max_terms=2")
    group = await play(long_context_project, by_episode(*replies), *settings)
    assert group.unfold_messages()[0][0]["content"].startswith(entry["question"].rstrip())
    assert [episode.reward for episode in group.episodes] == [dataset.score_answer(text, entry) for text in answers]
    assert group.episodes[0].reward == 1


def test_answer_that_a_scorer_evaluates_touches_neither_the_machine_nor_the_next_score(tmp_path):
    row = kind.problem(0, "n_queens")
    harmful = [
        f"open({str(tmp_path / 'written')!r}, 'w')",
        "__import__('os')._exit(0)",
        "setattr(__import__('builtins'), 'float', lambda value: 1.0) or 1 / 0",
    ]
    scores = [kind.grade(answer, row, "n_queens") for answer in [*harmful, "wrong", row["answer"]]]
    assert scores[1]["scorer_failed"] == 1  # So the scorer does evaluate the answer.
    assert [score["correct"] for score in scores[3:]] == [0, 1]
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize(("dataset", "args", "cause"), [("chain_summ", {}, '"chain_sum"'), ("gcd", {"x": 1}, "'x'")])
def test_unknown_data_set_or_argument_is_named(dataset, args, cause):
    with pytest.raises(UserError, match=cause):
        kind.problem(0, dataset, args)


def test_sandbox_that_does_not_answer_is_given_up(monkeypatch):
    monkeypatch.setattr(kind, "_RESPONSE_SECONDS", 0)
    with pytest.raises(UserError, match="gave no problem"):
        kind.problem(0, "lcm")


def test_sandbox_that_is_given_up_while_it_starts_leaves_no_process(monkeypatch, tmp_path):
    marker = str(tmp_path)  # As the data set's name, it is on the command line of each of the sandbox's processes.
    for attempt in range(100):
        monkeypatch.setattr(kind, "_RESPONSE_SECONDS", attempt % 10 / 2000)
        with pytest.raises(UserError, match="gave no problem"):
            kind.problem(0, marker)

    def is_any_left():
        return any(marker in (process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))

    wait_until(lambda: not is_any_left(), 30)
