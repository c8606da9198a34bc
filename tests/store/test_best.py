import pytest

from asyncrl.store.best import Best
from asyncrl.store.folder import RunFolder
from asyncrl.weights.adapter import Adapter, read_peft_folder


@pytest.mark.parametrize(
    ("reward", "problems", "wins"),
    [(0.6, 100, True), (0.5, 100, False), (0.9, 50, False), (None, 0, False), (0.1, 200, True)],
)
def test_higher_reward_wins_unless_many_problems_failed(tmp_path, reward, problems, wins):
    best = Best(folder := RunFolder(tmp_path))
    best.offer(1, {"eval_reward": 0.5, "eval_problems": 100, "eval_test": 1}, Adapter(b"old"), "{}")
    best.offer(2, {"eval_reward": reward, "eval_problems": problems, "eval_test": 1}, Adapter(b"new"), "{}")
    assert (best.record()["step"], read_peft_folder(folder.best).data) == ((2, b"new") if wins else (1, b"old"))


def test_crash_in_the_middle_of_a_swap_loses_nothing(tmp_path):
    Best(folder := RunFolder(tmp_path)).offer(
        1, {"eval_reward": 1, "eval_problems": 1, "eval_test": 1}, Adapter(b"old"), "{}"
    )
    folder.best.rename(tmp_path / ".best.old")
    assert Best(folder).record()["step"] == 1
