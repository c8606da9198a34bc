"""Checks each family's adapter with SGLang's own model classes, weight loaders and LoRA pool.

The reference is a checkpoint into which plain peft has merged the adapter. No forward pass of a whole model is needed,
so this also covers the families whose kernels SGLang's CPU build lacks.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import peft
import pytest
import safetensors.torch

from asyncrl.engines.sglang import upload
from asyncrl.engines.sglang.flags import command_line
from asyncrl.engines.sglang.served_adapter import ServedAdapter
from asyncrl.engines.sglang.targets import require_servable
from asyncrl.runtime.errors import UserError
from asyncrl.weights.adapter import write_peft_folder
from benchmarks.harness.families import FAMILIES, published_model
from benchmarks.harness.runs import Project
from benchmarks.harness.tiny import make_trainer
from tests.engines.sglang.servers import run_in_sglangs_environment

pytestmark = pytest.mark.sglang

MODEL_MODULES = (
    "qwen3 gemma3_mm llama olmo2 glm4 qwen2_moe qwen3_moe qwen3_next qwen3_5 mixtral granitemoe gpt_oss "
    "lfm2 gemma4_mm mllama4 deepseek_v2 glm4_moe nemotron_h"
)
# SGLang needs these keys, which the published configs have and transformers does not write.
PUBLISHED_KEYS = {
    "qwen3_next": {"full_attention_interval": 2},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_5_moe": {"full_attention_interval": 2},
    "deepseek_v3": {
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0},
    },
}
NEEDS_TRITON_ATTENTION = ("gpt_oss", "gemma4", "gemma4_moe", "llama4")


@dataclass
class Case:
    family: str
    targets: str = ""
    settings: list[str] = field(default_factory=list)

    def __str__(self):
        return " ".join([self.family, self.targets, *self.settings]).strip()


NOT_BY_DEFAULT = ("lfm2", "llama4", "gemma4", "gemma4_moe")
SERVABLE = [
    *(Case(family) for family in FAMILIES if family not in NOT_BY_DEFAULT),
    Case("lfm2", "q_proj k_proj v_proj"),
    Case("llama4", "q_proj k_proj v_proj o_proj"),
    Case("qwen3_5_moe", settings=["lora.expert_rank={gate_up_proj = 8, down_proj = 4}"]),
    Case("gpt_oss", "experts", ["lora.expert_rank={gate_up_proj = 3}"]),
]
UNSERVABLE = [
    Case("gemma4", "o_proj"),
    Case("gemma4", "down_proj"),
    Case("gemma4_moe", "experts"),
    Case("llama4", "experts"),
    Case("llama4", "down_proj"),
    Case("lfm2", "in_proj"),
    Case("lfm2", "w1 w2 w3"),
    Case("qwen3_next", "q_proj k_proj v_proj"),
    Case("qwen3_next", "in_proj_qkvz"),
    Case("nemotron_h", "in_proj"),
    Case("qwen3_5", "in_proj_z"),
    Case("deepseek_v3", "q_a_proj"),
]


def adapt_checkpoint(folder, family):
    """Makes a checkpoint that transformers saved one that SGLang loads."""
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(PUBLISHED_KEYS.get(family, {}))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    without_tower = {name: tensor.clone() for name, tensor in tensors.items() if "vision_tower" not in name}
    safetensors.torch.save_file(without_tower, folder / "model.safetensors")


def load_config(case, files, folder):
    targets = f"lora.targets={case.targets.split()}"
    return Project(folder, files.name).load("dtype=float32", "lora.alpha=6", targets, *case.settings)


def prepare(case, files, folder):
    """Writes a case's checkpoints and uploads, and returns its entry for load_adapters.py."""
    config = load_config(case, files, folder)
    trainer = make_trainer(files, lora=config.lora, spread=0.5)
    adapter = trainer.snapshot()
    write_peft_folder(folder / "trained", adapter, trainer.peft_config)
    model = published_model(files.name)
    model.save_pretrained(folder / "base")
    peft.PeftModel.from_pretrained(model, folder / "trained").merge_and_unload().save_pretrained(folder / "merged")
    adapt_checkpoint(folder / "base", case.family)
    adapt_checkpoint(folder / "merged", case.family)

    served = ServedAdapter(files, config.lora, config.dtype)
    command = command_line(config, files, served)
    attention = "triton" if case.family in NEEDS_TRITON_ATTENTION else "torch_native"
    flags = [
        *command[command.index("--dtype") :],
        "--model-path",
        str(folder / "base"),
        "--attention-backend",
        attention,
    ]
    uploads = [upload.as_folder("folder", adapter, served, folder), upload.as_tensors("tensors", adapter, served, 1)]
    return {
        "flags": flags,
        "merged": str(folder / "merged"),
        "uploads": [json.loads(body) for body in uploads],
        "result": str(folder / "result.json"),
    }


@pytest.fixture(scope="module")
def results(served_files, tmp_path_factory):
    """What SGLang made of each case. One program runs them all, since its imports are most of the time."""
    cases = {}
    for case in SERVABLE + UNSERVABLE:
        cases[str(case)] = prepare(case, served_files(case.family), tmp_path_factory.mktemp(case.family))
    listing = tmp_path_factory.mktemp("cases") / "cases.json"
    listing.write_text(json.dumps(list(cases.values())))
    run_in_sglangs_environment(Path(__file__).with_name("load_adapters.py"), listing, MODEL_MODULES.split())
    return {name: json.loads(Path(case["result"]).read_text()) for name, case in cases.items()}


@pytest.mark.parametrize("case", SERVABLE, ids=str)
def test_adapter_that_is_accepted_changes_sglangs_weights_as_peft_does(case, results, served_files, tmp_path):
    files = served_files(case.family)
    require_servable(files, load_config(case, files, tmp_path).lora)
    result = results[str(case)]
    assert "error" not in result, result["error"]
    assert max(result["effects"].values()) > 0.1
    for gaps in result["gaps"]:
        assert {name: gap for name, gap in gaps.items() if not gap < 1e-5} == {}


@pytest.mark.parametrize("case", UNSERVABLE, ids=str)
def test_adapter_that_is_refused_does_fail_in_sglangs_lora_code(case, results, served_files, tmp_path):
    files = served_files(case.family)
    with pytest.raises(UserError, match=r"rollout\.engine"):
        require_servable(files, load_config(case, files, tmp_path).lora)
    error = results[str(case)]["error"]
    assert "sglang/srt/lora/" in error or "LoRA memory pool" in error
