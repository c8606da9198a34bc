"""What the adapter covers, and the memory and precision that families are trained with."""

import random

import numpy as np
import peft
import pytest
import torch
import transformers

from asyncrl.cli.check import check
from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.models.memory import sizes
from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import write_peft_folder
from benchmarks.harness.families import published_model, save_family_model
from benchmarks.harness.groups import make_datum
from benchmarks.harness.runs import Project
from benchmarks.harness.tiny import make_tokenizer, make_trainer
from tests.families.test_conformance import peft_gradients, with_peft
from tests.training.batch import DATA, LOSS, gradient, relative_error
from tests.training.test_trainer import bytes_saved_for_backward


@pytest.mark.parametrize(
    ("model_type", "parameters", "cache_bytes"),
    [("gpt_oss", 117e9, 36 * 2 * 8 * 64 * 2), ("qwen3_next", 80e9, 12 * 2 * 2 * 256 * 2)],
)
def test_nearly_all_of_a_full_size_mixture_is_adapted(model_type, parameters, cache_bytes, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)  # gpt-oss-120b, or Qwen3-Next-80B-A3B
    make_tokenizer().save_pretrained(tmp_path)
    files = ModelFiles(str(tmp_path))
    spec = AdapterSpec(files, Lora())
    assert spec.layout.parameters == pytest.approx(parameters, rel=0.01)
    assert spec.adapted_share > 0.97
    assert sizes(files, Lora(), "bfloat16").cache == cache_bytes


async def test_check_prints_the_share_of_the_weights_that_is_adapted(family_files, tmp_path, capsys):
    files = family_files("qwen2_moe")
    weights = dict(published_model(files.name).named_parameters())
    adapted = sum(weight.numel() for name, weight in weights.items() if "proj" in name and "bias" not in name)
    await check(Project(tmp_path, files.name).load())
    output = " ".join(capsys.readouterr().out.split())
    assert f"adapts {adapted / sum(weight.numel() for weight in weights.values()):.0%} of the model's weights" in output
    assert "Not adapted: shared_expert_gate" in output


@pytest.mark.parametrize(
    "settings",
    [
        {"targets": ["experts"]},
        {"targets": ["q_proj", "up_proj"]},
        {"expert_rank": 4},
        {"expert_rank": {"gate_up_proj": 3}},
    ],
    ids=str,
)
def test_chosen_targets_and_expert_ranks_mean_the_same_to_peft(settings, family_files, tmp_path):
    files = family_files("qwen2_moe")
    trainer = make_trainer(files, lora=Lora(rank=4, alpha=6, **settings))
    write_peft_folder(tmp_path, trainer.snapshot(), trainer.peft_config)
    trainer.forward_backward(DATA, LOSS, 1)
    assert relative_error(gradient(trainer.parameters), gradient(peft_gradients(with_peft(files, tmp_path)))) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings", "setting"),
    [
        ("qwen3", {"targets": ["experts"]}, "lora.targets"),
        ("nemotron_h", {"targets": ["out_proj"]}, "lora.targets"),
        ("llama4", {"targets": ["router"]}, "lora.targets"),
        ("qwen3", {"expert_rank": 2}, "lora.expert_rank"),
        ("mixtral", {"expert_rank": 2, "targets": ["q_proj"]}, "lora.expert_rank"),
        ("mixtral", {"expert_rank": {"w1": 2}}, "lora.expert_rank"),
    ],
)
def test_adapter_that_the_model_cannot_have_is_refused(family, settings, setting, family_files):
    with pytest.raises(UserError, match=setting):
        AdapterSpec(family_files(family), Lora(**settings))


@pytest.mark.parametrize("replies", [1, 2])
@pytest.mark.parametrize("family", ["gpt_oss", "gemma3", "llama4"])
def test_memory_with_a_window_grows_linearly(family, replies, tmp_path):
    files = ModelFiles(str(save_family_model(tmp_path, family, max_position_embeddings=4096)))
    trainer = make_trainer(files, pack_tokens=8192)
    rng = random.Random(0)

    def memory(length):
        data = [make_datum([5, 6], rng.choices(range(2, 250), k=length)) for _ in range(replies)]
        return bytes_saved_for_backward(trainer, data)

    assert memory(2048) < 4.1 * memory(512)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h", "gpt_oss", "llama4"])
def test_bfloat16_keeps_every_fast_path_and_is_near_float32(family, family_files, device, caplog):
    files = family_files(family)
    exact = make_trainer(files).forward(DATA)
    trainer = make_trainer(files, dtype="bfloat16", device=device)
    result = trainer.forward_backward(DATA, LOSS, 1)
    errors = np.abs(np.concatenate(result.logprobs_D) - np.concatenate(exact))
    assert np.median(errors[errors > 0]) < 0.1
    assert torch.isfinite(gradient(trainer.parameters)).all()
    assert "trial" not in caplog.text


async def test_dense_models_list_of_targets_is_warned_of_on_a_mixture(family_files, tmp_path, caplog):
    project = Project(tmp_path, family_files("qwen2_moe").name)
    await project.train("steps=1", 'lora.targets=["q_proj", "gate_proj", "up_proj", "down_proj"]')
    assert 'add "experts" to lora.targets' in caplog.text


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "llama4"])
def test_peft_refuses_the_adapter_on_the_text_only_class_instead_of_loading_nothing(family, family_files, tmp_path):
    trainer = make_trainer(family_files(family))
    write_peft_folder(tmp_path, trainer.snapshot(), trainer.peft_config)
    with pytest.raises(ValueError, match="target"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
