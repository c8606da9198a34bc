"""A pass gives the same bits every time, and torch's switch for that is on only during a pass."""

import pytest
import torch

from asyncrl.models.files import ModelFiles
from asyncrl.training.determinism import Determinism
from benchmarks.harness.tiny import make_trainer, save_model
from tests.training.batch import LOSS, gradient
from tests.training.test_compiled_kernels import group

GPU = torch.device("cuda", 0)  # `Determinism` only reads its type.


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("reply_lengths", [[30] * 16, [1200]], ids=["tree", "chain"])
def test_gradient_is_the_same_bit_for_bit(tmp_path, device, dtype, reply_lengths):
    files = ModelFiles(str(save_model(tmp_path, max_position_embeddings=2048)))
    trainer = make_trainer(files, device=device, dtype=dtype)
    gradients = []
    for _ in range(3):
        trainer.forward_backward(group(100, reply_lengths), LOSS, 1)
        gradients.append(gradient(trainer.parameters))
        trainer.drop_gradients()
    assert all(torch.equal(each, gradients[0]) for each in gradients)


def test_switch_stays_on_until_the_last_pass_ends():
    def outer_pass():
        assert Determinism(GPU).run(torch.are_deterministic_algorithms_enabled)
        return torch.are_deterministic_algorithms_enabled()

    assert Determinism(GPU).run(outer_pass)
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_operator_that_torch_refuses_is_named_once_and_still_computed(caplog):
    def put():
        return torch.zeros(2).put_(torch.tensor([1]), torch.tensor([3.0])).tolist()

    determinism = Determinism(GPU)
    assert determinism.run(put) == determinism.run(put) == [0, 3]
    assert caplog.text.count("put_") == 1


def test_sharded_rank_never_starts_a_pass_again():
    calls = []

    def put():
        calls.append(None)
        torch.zeros(2).put_(torch.tensor([1]), torch.tensor([3.0]))

    with pytest.warns(UserWarning, match="put_"):
        Determinism(GPU, is_sharded=True).run(put)
    assert len(calls) == 1


def test_other_errors_are_raised():
    with pytest.raises(RuntimeError, match="size"):
        Determinism(GPU).run(lambda: torch.zeros(2) + torch.zeros(3))
