"""What every family must do. The reference is plain peft on the class that the family is published as."""

import asyncio
import random
import warnings

import peft
import pytest
import safetensors.torch
import torch

from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.costs import model_costs
from asyncrl.types import ModelInput, SamplingParams
from asyncrl.weights.adapter import read_peft_folder
from benchmarks.harness.families import FAMILIES, published_model
from benchmarks.harness.groups import make_datum
from benchmarks.harness.runs import Project
from benchmarks.harness.tiny import LORA, make_trainer, reference_logprobs
from tests.engines.test_embedded import running
from tests.training.batch import CASES, DATA, LOSS, gradient, reference_loss, relative_error

LONG_PROMPT = random.Random(0).choices(range(2, 250), k=100)
GROUP_SIZE = 8
REPLY_TOKENS = 10


def with_peft(files, folder):
    """Loads an adapter's folder with plain peft, which only warns of a tensor that it does not find."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return peft.PeftModel.from_pretrained(published_model(files.name), folder, is_trainable=True).eval()


def peft_gradients(model):
    reference_loss(model).backward()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {name.replace(".default", ""): parameter for name, parameter in trained.items()}


async def sample_group(files, adapter, device):
    """Returns the completions of one long prompt, and the number of forward passes that they took."""
    async with running(files, device) as engine:
        await engine.load(1, adapter)
        passes = []
        engine._base_model.body.register_forward_hook(lambda *_: passes.append(None))
        prompt = ModelInput.from_ints(LONG_PROMPT)
        requests = [engine.sample(prompt, SamplingParams(REPLY_TOKENS, seed=seed)) for seed in range(GROUP_SIZE)]
        return await asyncio.gather(*requests), len(passes)


@pytest.mark.parametrize("family", FAMILIES)
async def test_family_conforms(family, family_files, tmp_path, device, caplog):
    files = family_files(family)
    assert files.family.name
    assert model_costs(files, is_on_gpu=False) == []

    # It trains through the real loop, in which the sampler and the learner agree.
    project = Project(tmp_path, files.name)
    project.write_code("def reward(completion): return sum(map(ord, completion)) % 97 / 97")  # It hardly ever ties.
    settings = ["max_lag=0", "steps=2", "lora.alpha=8", "optimizer.learning_rate=0.02"]
    placement = ["dtype=float32", "rollout.engine=torch"]
    placement += [f"learner.device={device.type}", f"rollout.device={device.type}"]
    lines = await project.train(*settings, *placement)
    assert [line["trained"] for line in lines] == [2, 2]
    assert all(line["logprob_gap"] < 1e-3 for line in lines)

    # Every matrix of the adapter has moved, and those of the experts are among them.
    spec = AdapterSpec(files, LORA)
    adapter = read_peft_folder(project.run / "adapter")
    tensors = safetensors.torch.load(adapter.data)
    assert all(tensor.any() for tensor in tensors.values())
    has_experts = any("Experts" in type(module).__name__ for module in published_model(files.name).modules())
    assert any(".experts." in name for name in tensors) == has_experts
    assert ("route_mismatch" in lines[0]) == has_experts
    assert not any(name.split(".")[-3] in ("gate", "router", "proj", "shared_expert_gate") for name in tensors)
    assert spec.adapted_share > 0.2  # Most of a tiny model is its embeddings.

    # On a tree, the logprobs and gradients are those of peft on one sequence at a time.
    reference = with_peft(files, project.run / "adapter")
    trainer = make_trainer(files, device=device)
    trainer.start_from(adapter)
    result = trainer.forward_backward(DATA, LOSS, 1)
    for case, logprobs in zip(CASES, result.logprobs_D, strict=True):
        expected = reference_logprobs(reference, case.prompt, case.reply, case.temperature)
        assert logprobs[len(case.prompt) - 1 :] == pytest.approx(expected.tolist(), abs=1e-3)
    expected_gradients = peft_gradients(reference)
    assert expected_gradients.keys() == trainer.parameters.keys()
    for name, parameter in trainer.parameters.items():
        assert relative_error(gradient({name: parameter}), gradient({name: expected_gradients[name]})) < 1e-3, name

    # A group is sampled in one pass a token, as a dense model's is, and its prompt is trained once.
    completions, passes = await sample_group(files, adapter, device)
    assert passes <= REPLY_TOKENS
    with torch.no_grad():
        for completion in completions[:2]:
            expected = reference_logprobs(reference, LONG_PROMPT, completion.tokens)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    data = [make_datum(LONG_PROMPT, completion.tokens) for completion in completions]
    unpacked_tokens = sum(datum.model_input.length for datum in data)
    assert trainer.forward_backward(data, LOSS, 1).computed_tokens < 0.25 * unpacked_tokens

    assert "trial" not in caplog.text  # No fast path has fallen back.
