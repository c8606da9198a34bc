"""The kernels that a GPU's trainer compiles, against the plain path on a CPU. A GPU runs every family."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from asyncrl.models import compiler, flex_tree
from asyncrl.models.fast_paths import FastPath
from asyncrl.training import fused_layers, logprobs
from benchmarks.harness.families import FAMILIES
from benchmarks.harness.groups import make_datum
from benchmarks.harness.tiny import DEVICES, make_trainer
from tests.training.batch import LOSS, gradient, relative_error
from tests.training.compiling import compile_on_the_cpu


def group(prompt_length, reply_lengths):
    rng = np.random.default_rng(prompt_length)
    prompt = rng.integers(2, 250, prompt_length)
    return [make_datum(prompt, rng.integers(2, 250, length), temperature=0.8) for length in reply_lengths]


def assert_same_step(trainer, plain, data):
    """Returns the trainer's result, once it is known to equal that of the plain trainer."""
    trainer.drop_gradients()
    plain.drop_gradients()
    actual = trainer.forward_backward(data, LOSS, 1)
    expected = plain.forward_backward(data, LOSS, 1)
    assert np.concatenate(actual.logprobs_D) == pytest.approx(np.concatenate(expected.logprobs_D), abs=1e-4)
    assert actual.entropy == pytest.approx(expected.entropy, rel=1e-4)
    assert relative_error(gradient(trainer.parameters), gradient(plain.parameters)) < 1e-4
    return actual


COMPILED = [("cpu", "qwen3", "inductor"), ("cpu", "gpt_oss", "aot_eager"), ("cpu", "qwen3_5", "eager")]
if "cuda" in DEVICES:
    COMPILED += [("cuda", family, "inductor") for family in FAMILIES]


@pytest.mark.system
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("device", "family", "backend"), COMPILED)
def test_compiled_trainer_equals_the_plain_one_and_new_lengths_and_layers_compile_nothing(
    device, family, backend, family_files, monkeypatch
):
    device = DEVICES[device]
    files = family_files(family)
    plain = make_trainer(files)
    torch._dynamo.reset()
    if device.type == "cpu":
        compile_on_the_cpu(monkeypatch, backend)
    trainer = make_trainer(files, device=device, pack_tokens=400)
    assert assert_same_step(trainer, plain, group(100, [90, 80, 70])).failed_fast_paths == 0
    assert_same_step(trainer, plain, group(310, [30]))  # It does not branch.
    if family.startswith("gemma4"):  # Its layers that share keys find others in their table when they are recomputed.
        assert_same_step(trainer, plain, group(300, [150, 130]))
    graphs = counters["stats"]["unique_graphs"]
    assert graphs > 0
    assert_same_step(trainer, plain, group(300, [200, 100]))  # It is oversized, so some layers are recomputed.
    assert_same_step(trainer, plain, group(270, [5]))
    assert_same_step(trainer, plain, group(5, [3, 1]))
    make_trainer(
        files, device=device
    )  # Further layers share the code, so a deep model compiles no more than a shallow one.
    assert counters["stats"]["unique_graphs"] == graphs


def attend_without_the_mask(queries, keys, values, mask, *arguments):
    return flex_tree._attend(queries, keys, values, None, *arguments)


def softmax_without_the_temperature(outputs, form, temperatures, *arguments):
    return logprobs._softmax(outputs, form, None, *arguments)


def with_twice_the_gradient(forward):
    def faulty(*args, **kwargs):
        output = forward(*args, **kwargs)
        return 2 * output - output.detach()

    return faulty


def failing(*args, **kwargs):
    raise RuntimeError("CUDA error: no kernel image is available")


@pytest.mark.parametrize(
    ("path", "module", "name", "fault"),
    [
        (FastPath.FLEX_ATTENTION, flex_tree, "_compiled_attend", attend_without_the_mask),
        (FastPath.FLEX_ATTENTION, flex_tree, "_compiled_attend", failing),
        (FastPath.FUSED_LOGPROBS, logprobs, "_fused_softmax", softmax_without_the_temperature),
        (FastPath.FUSED_LAYERS, fused_layers, "compiled", with_twice_the_gradient),
    ],
)
def test_faulty_kernel_is_named_counted_and_left_off(files, monkeypatch, caplog, path, module, name, fault):
    plain = make_trainer(files)
    compile_on_the_cpu(monkeypatch, "eager")
    monkeypatch.setattr(compiler, "_compile", lambda function: function)
    monkeypatch.setattr(module, name, fault)
    trainer = make_trainer(files)
    assert trainer._base_model.fast_paths.failed == [path]
    assert f"`{path.name.lower()}` failed its trial" in caplog.text
    assert assert_same_step(trainer, plain, group(100, [90, 80, 70])).failed_fast_paths == 1


def test_step_in_which_the_compiler_fails_is_taken_with_the_plain_code(files, monkeypatch, caplog):
    def failing_to_compile(*args):
        raise torch._dynamo.exc.FailOnRecompileLimitHit("too many shapes")

    plain = make_trainer(files)
    compile_on_the_cpu(monkeypatch, "eager")
    monkeypatch.setattr(compiler, "_compile", lambda function: function)
    trainer = make_trainer(files)
    monkeypatch.setattr(logprobs, "_fused_softmax", failing_to_compile)
    assert assert_same_step(trainer, plain, group(100, [90, 80, 70])).failed_fast_paths == 3
    assert "too many shapes" in caplog.text
