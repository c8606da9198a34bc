"""Tests what is refused before a server starts, and which flags a server needs. test_families.py has the evidence."""

import pytest

from asyncrl.config.schema import Lora
from asyncrl.engines.sglang.flags import command_line
from asyncrl.engines.sglang.inspection import _lora_faults
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.engines.sglang.targets import require_servable
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from benchmarks.harness.families import save_family_model
from benchmarks.harness.tiny import LORA, make_trainer


def flags(project, files, *overrides):
    config = project.load("dtype=float32", *overrides)
    return " ".join(command_line(config, files, ServedAdapter(files, config.lora, config.dtype)))


@pytest.mark.parametrize(
    ("family", "targets", "message"),
    [
        ("gemma4", [], r"any layer of a gemma4.*rollout\.engine"),
        ("llama4", [], r'experts.*lora\.targets = \["k_proj", "o_proj", "q_proj", "v_proj"\]'),
        ("lfm2", [], r'in_proj, out_proj, w1, w2, w3.*lora\.targets = \["k_proj", "q_proj", "v_proj"\]'),
        ("qwen3_5", ["in_proj_a", "o_proj"], r'in_proj_a in.*lora\.targets = \["o_proj"\]'),
        ("qwen3_5", ["in_proj_qkv"], r"in_proj_qkv without in_proj_z.*lora\.targets"),
        ("qwen2_moe", ["shared_expert_gate"], r"shared_expert_gate in.*lora\.targets"),
    ],
)
def test_refusal_names_the_layers_and_what_to_set(family_files, family, targets, message):
    with pytest.raises(UserError, match=message):
        require_servable(family_files(family), Lora(targets=targets))


def test_layer_whose_partner_the_model_lacks_is_refused(tmp_path):
    files = ModelFiles(str(save_family_model(tmp_path, "deepseek_v3", q_lora_rank=None)))
    with pytest.raises(UserError, match=r"kv_a_proj_with_mqa, q_proj in.*lora\.targets"):
        require_servable(files, LORA)


def test_model_that_it_cannot_adapt_is_still_served_without_an_adapter(project, family_files):
    files = family_files("gemma4")
    require_servable(files, None)
    assert "--enable-lora" not in command_line(project.load("dtype=float32"), files, None)


def test_dense_adapter_is_uploaded_unchanged(files):
    adapter = make_trainer(files).snapshot()
    served = ServedAdapter(files, LORA, "bfloat16")
    assert served.translate(adapter) is adapter
    assert served.peft_config() == {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": served.spec.targets}


def test_server_is_asked_for_routes_unless_replay_is_off(project, family_files):
    files = family_files("qwen2_moe")
    assert "--enable-return-routed-experts" in flags(project, files)
    assert "--enable-return-routed-experts" not in flags(project, files, "rollout.routing_replay=false")


def test_server_keeps_adapted_shared_experts_apart(project, family_files):
    assert "--disable-shared-experts-fusion" in flags(project, family_files("qwen2_moe"))


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        ({"disable_shared_experts_fusion": False}, "--disable-shared-experts-fusion"),
        ({"max_lora_rank": 4}, "--max-lora-rank 8"),
        ({"lora_target_modules": ["qkv_proj", "o_proj", "down_proj"]}, "--lora-target-modules down_proj gate_proj"),
        ({"experts_shared_outer_loras": True}, "--experts-shared-outer-loras"),
    ],
)
def test_attached_server_that_would_mishandle_the_experts_is_refused(project, family_files, change, flag):
    config = project.load("lora.expert_rank=8")
    served = ServedAdapter(family_files("qwen2_moe"), config.lora, "float32")
    fitting = {
        "enable_lora": True,
        "max_lora_rank": 8,
        "lora_target_modules": ["all"],
        "disable_shared_experts_fusion": True,
    }
    (fault,) = _lora_faults(fitting | change, config, served)
    assert flag in fault
