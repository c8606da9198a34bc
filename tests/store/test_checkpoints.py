import pytest

from asyncrl.config.services import Keep
from asyncrl.store.checkpoints import Checkpoints


def test_newest_intact_checkpoint_is_chosen(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (9, 10, 11):
        checkpoints.save(step, f"state {step}".encode(), Keep())
    truncated_file = next(tmp_path.glob("step-*11-*"))
    truncated_file.write_bytes(b"state")
    half_written_file = tmp_path / ".step-00000012-abc.safetensors.partial"
    half_written_file.write_bytes(b"sta")
    assert checkpoints.newest() == (10, b"state 10")


def test_old_and_half_written_checkpoints_are_deleted(tmp_path):
    half_written_file = tmp_path / ".step-00000001-abc.safetensors.partial"
    half_written_file.touch()
    for step in range(1, 9):
        Checkpoints(tmp_path).save(step, b"state", Keep())
    assert Checkpoints(tmp_path).steps() == [6, 7, 8]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("keep", "kept_steps", "fallback_step"),
    [
        (Keep(checkpoints=2, every=3), [3, 6, 7, 8], 7),
        (Keep(checkpoints="all"), [1, 2, 3, 4, 5, 6, 7, 8], 0),
    ],
)
def test_keep_settings_decide_which_checkpoints_stay(tmp_path, keep, kept_steps, fallback_step):
    checkpoints = Checkpoints(tmp_path)
    for step in range(1, 9):
        checkpoints.save(step, b"state", keep)
    assert checkpoints.steps() == kept_steps
    assert checkpoints.fallback(keep) == fallback_step
