import pytest

from asyncrl.config.services import Keep
from asyncrl.store.checkpoints import Checkpoints


def test_newest_whole_checkpoint_is_chosen(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (9, 10, 11):
        checkpoints.save(step, f"state {step}".encode(), Keep())
    next(tmp_path.glob("step-*11-*")).write_bytes(b"state")
    (tmp_path / ".step-00000012-abc.safetensors.partial").write_bytes(b"sta")
    assert checkpoints.newest() == (10, b"state 10")


def test_old_and_half_written_checkpoints_do_not_pile_up(tmp_path):
    (tmp_path / ".step-00000001-abc.safetensors.partial").touch()
    for step in range(1, 9):
        Checkpoints(tmp_path).save(step, b"state", Keep())
    assert Checkpoints(tmp_path).steps() == [6, 7, 8]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("keep", "steps", "fallback"),
    [(Keep(checkpoints=2, every=3), [3, 6, 7, 8], 7), (Keep(checkpoints="all"), [*range(1, 9)], 0)],
)
def test_chosen_checkpoints_stay_for_good(tmp_path, keep, steps, fallback):
    checkpoints = Checkpoints(tmp_path)
    for step in range(1, 9):
        checkpoints.save(step, b"state", keep)
    assert (checkpoints.steps(), checkpoints.fallback(keep)) == (steps, fallback)
