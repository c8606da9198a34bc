import pytest

from asyncrl.store.best import Best
from asyncrl.store.folder import RunFolder
from asyncrl.weights.adapter import Adapter, read_peft_folder

WEIGHTS_BY_STEP = {1: b"old", 2: b"new"}


def offer(best, step, reward, problems):
    metrics = {"eval_reward": reward, "eval_problems": problems, "eval_test": 1}
    best.offer(step, metrics, Adapter(WEIGHTS_BY_STEP[step]), peft_config="{}")


@pytest.mark.parametrize(
    ("reward", "problems", "best_step"),
    [
        pytest.param(0.6, 100, 2, id="higher reward"),
        pytest.param(0.5, 100, 1, id="equal reward"),
        pytest.param(0.9, 50, 1, id="higher reward on far fewer problems"),
        pytest.param(None, 0, 1, id="every problem failed"),
        pytest.param(0.1, 200, 2, id="lower reward on far more problems"),
    ],
)
def test_higher_reward_wins_unless_many_problems_failed(tmp_path, reward, problems, best_step):
    folder = RunFolder(tmp_path)
    best = Best(folder)
    offer(best, step=1, reward=0.5, problems=100)
    offer(best, step=2, reward=reward, problems=problems)
    assert best.record()["step"] == best_step
    assert read_peft_folder(folder.best).data == WEIGHTS_BY_STEP[best_step]


def test_crash_in_the_middle_of_a_swap_loses_nothing(tmp_path):
    folder = RunFolder(tmp_path)
    offer(Best(folder), step=1, reward=1, problems=1)
    folder.best.rename(tmp_path / ".best.old")  # This is the first of a swap's two renames.
    assert Best(folder).record()["step"] == 1
