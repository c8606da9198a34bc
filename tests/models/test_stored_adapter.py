"""An adapter that plain peft wrote is either read as what it computes, or refused."""

import json

import peft
import pytest
import transformers

from asyncrl.config.schema import Lora
from asyncrl.runtime.errors import UserError
from asyncrl.session.start import load_matching_adapter
from asyncrl.training.trainer import Trainer
from benchmarks.harness.tiny import CPU
from tests.stored_runs import logprobs_of, randomize, trained_logprobs

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def save_with_peft(files, folder, **settings):
    """Saves a random adapter for the class that `AutoModelForCausalLM` gives, and returns peft's model."""
    base = transformers.AutoModelForCausalLM.from_pretrained(files.name)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings}))
    randomize(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


READABLE = {
    "widened": (
        "deepseek_v3",
        {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]},
        {"gate_up_proj": 8, "down_proj": 4},
    ),
    "one matrix with a scale of its own": (
        "gpt_oss",
        {"target_modules": [], "target_parameters": EXPERTS[:1], "rank_pattern": {"gate_up_proj": 1}},
        {"gate_up_proj": 1},
    ),
    "text-only class": (
        "qwen3_5_moe",
        {"target_modules": ["in_proj_a", "q_proj"], "target_parameters": EXPERTS, "use_rslora": True},
        {"gate_up_proj": 4, "down_proj": 4},
    ),
    "text-only Llama 4": ("llama4", {"target_modules": ["q_proj"], "init_lora_weights": "gaussian"}, None),
}


@pytest.mark.parametrize(("family", "settings", "expert_rank"), READABLE.values(), ids=READABLE)
def test_pefts_adapter_gives_pefts_logprobs(family_files, tmp_path, family, settings, expert_rank):
    files = family_files(family)
    model = save_with_peft(files, tmp_path, **settings)
    stored = load_matching_adapter(str(tmp_path), files)
    assert stored.lora(files).expert_rank == expert_rank
    trainer = Trainer(files, stored.lora(files), "float32", CPU, 0)
    base_logprobs = trained_logprobs(trainer)
    trainer.start_from(stored.adapter)
    assert trained_logprobs(trainer) == pytest.approx(logprobs_of(model), abs=1e-3)
    assert trained_logprobs(trainer) != pytest.approx(base_logprobs, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 1}}, "alpha_pattern scale"),
        ({"alpha_pattern": {"v_proj": 12}}, "alpha_pattern scale"),
        ({"rank_pattern": {"v_proj": 8}, "alpha_pattern": {"v_proj": 12}}, "rank_pattern gives"),
        ({"target_parameters": ["mlp.gate.weight"]}, "adapts model.layers.0.mlp.gate,"),
        ({"target_parameters": ["layers.1.mlp.experts.down_proj"]}, "layers.0.mlp.experts.* is absent"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "adapts model.embed_tokens"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights = "pissa"'),
        ({"init_lora_weights": "olora"}, 'init_lora_weights = "olora"'),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
    ],
)
def test_adapter_that_would_compute_something_else_is_refused(family_files, tmp_path, settings, cause):
    files = family_files("qwen3_moe")
    save_with_peft(files, tmp_path, **{"target_modules": ["q_proj", "v_proj"], **settings})
    with pytest.raises(UserError, match=cause):
        load_matching_adapter(str(tmp_path), files)


def test_only_fields_that_are_known_to_be_plain_are_accepted(files, tmp_path):
    save_with_peft(files, tmp_path, target_modules=["q_proj"], lora_dropout=0.1)
    assert load_matching_adapter(str(tmp_path), files).lora(files) == Lora(rank=4, alpha=6, targets=["q_proj"])
    file = tmp_path / "adapter_config.json"
    plain = json.loads(file.read_text())
    variants = [("init_lora_weights", name) for name in ("pissa_niter_4", "corda", "astra", "loftq", "lora_ga", "new")]
    variants += [("bias", "all"), ("use_dora", True), ("use_qalora", True), ("kasa_config", {"beta": 1})]
    variants += [("layers_to_transform", 0), ("peft_type", "ADALORA"), ("use_a_later_variant", True)]
    for field, value in variants:
        file.write_text(json.dumps(plain | {field: value}))
        with pytest.raises(UserError, match=f"no plain LoRA: it has {field}"):
            load_matching_adapter(str(tmp_path), files)
