"""A run or a saved state from the first release keeps the adapter that it had, and a new one gets today's.

The old form is made by training with the old targets spelt out, and then storing the result as that release did.
"""

import json
import shutil
import tomllib

import peft
import pytest
import safetensors.torch
import tomli_w
import torch

import asyncrl
from asyncrl.cli.export.command import export
from asyncrl.cli.rollback import roll_back
from asyncrl.cli.sample import sample
from asyncrl.runtime.errors import UserError
from asyncrl.store.checkpoints import Checkpoints, StepFiles
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.weights.adapter import read_peft_folder
from benchmarks.harness.families import published_model
from benchmarks.harness.runs import Project
from tests.stage_project import CHATS, StageProject
from tests.stored_runs import logprobs_of, stored_tensors

ATTENTION = ["k_proj", "o_proj", "q_proj", "v_proj"]
MLP = ["down_proj", "gate_proj", "up_proj"]
DELTA_NET = ["in_proj_a", "in_proj_b", "in_proj_qkv", "in_proj_z", "out_proj"]
QWEN3_5_MOE = sorted([*ATTENTION, *MLP, *DELTA_NET, "shared_expert_gate"])
KEEP_ALL = ("learner.checkpoint_every=1", "keep.checkpoints=all")


def with_text_only_names(data):
    tensors = safetensors.torch.load(data)
    renamed = {name.replace("model.language_model.", "model."): tensor for name, tensor in tensors.items()}
    return safetensors.torch.save(renamed, {"format": "pt"})


def age_peft_folder(folder, targets):
    for file in folder.glob("*.safetensors"):
        file.write_bytes(with_text_only_names(file.read_bytes()))
    (folder / "checksum.json").unlink(missing_ok=True)  # The first release wrote none.
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": targets}))


def age_run(path, targets):
    """Rewrites a run as the first release stored one whose `lora.targets` was empty."""
    folder = RunFolder(path)
    for config_file in path.glob("*/adapter_config.json"):
        age_peft_folder(config_file.parent, targets)
    checkpoints = Checkpoints(folder.checkpoints)
    for step in checkpoints.steps():
        checkpoints.write(step, with_text_only_names(checkpoints.read(step)))
    config = tomllib.loads(folder.config.read_text())
    folder.config.write_text(tomli_w.dumps(config | {"lora": {"rank": 4, "alpha": 32.0, "targets": []}}))
    with Ledger.open(folder.ledger) as ledger:
        for name in ("lora_defaults", "lora.expert_rank", "lora.targets"):
            ledger.forget(name)
        ledger.fact("lora.targets", [])
        if start := ledger.known("adapter"):
            ledger.forget("adapter")
            ledger.fact("adapter", start | {"checksum": read_peft_folder(folder.start).checksum})


async def test_rl_run_on_the_text_only_class_opens_everywhere_and_goes_on(family_files, tmp_path):
    files = family_files("qwen3_5_moe")
    project = Project(tmp_path, files.name)
    project.write_code("def reward(completion): return sum(map(ord, completion)) % 97 / 97")
    project.write_rows([{"prompt": "Held out."}], "test.jsonl")
    settings = (*KEEP_ALL, project.with_eval, "sampling.max_tokens=3")
    await project.train(*settings, "steps=2", f"lora.targets={QWEN3_5_MOE}")
    weights = project.weights()
    expected = logprobs_of(peft.PeftModel.from_pretrained(published_model(files.name), project.run / "adapter"))
    age_run(project.run, QWEN3_5_MOE)

    await sample(project.run, "Hi.", [], env=None, count=1, temperature=1, max_tokens=1, base=False)
    export(project.run, tmp_path / "exported", "2", False, "float32")
    exported = peft.PeftModel.from_pretrained(published_model(files.name), tmp_path / "exported")
    assert logprobs_of(exported) == pytest.approx(expected, abs=1e-5)

    # It was killed while it evaluated step 2, and before that step's checkpoint was written.
    Checkpoints(project.run / "checkpoints").remove(2)
    StepFiles(project.run / "evaluating").write(1, project.weights())
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        ledger.set_evaluation(1, None)
    lines = await project.train(*settings, "steps=2")
    assert project.weights() == weights
    assert "eval_reward" in lines[1]
    await project.train(*settings, "steps=3")  # Only a start that trains on rewrites the saved config.
    assert RunFolder(project.run).read_config().lora.targets == QWEN3_5_MOE

    roll_back(project.run, 1)
    assert stored_tensors(project.run / "adapter").keys() == safetensors.torch.load(weights).keys()


async def test_stage_keeps_the_experts_that_peft_added_and_a_new_run_does_not(family_files, tmp_path):
    project = StageProject(tmp_path, family_files("qwen2_moe").name)
    project.write(CHATS)
    linear = [*ATTENTION, *MLP, "shared_expert_gate"]
    old_shape = (f"lora.targets={[*linear, 'experts']}", "lora.expert_rank={gate_up_proj=8, down_proj=4}")
    await project.run("sft", *KEEP_ALL, "steps=2", "optimizer.eps=1e-8", *old_shape)
    weights = project.weights("sft")
    age_run(tmp_path / "sft", linear)

    for key, value in (("targets", ["q_proj"]), ("expert_rank", 2), ("rank", 8)):
        with pytest.raises(UserError, match=f"began with lora.{key}"):
            await project.run("sft", f"lora.{key}={value}")
    for _ in range(2):  # The first resume must not make it pass for a new run.
        Checkpoints(tmp_path / "sft/checkpoints").remove(2)
        await project.run("sft", *KEEP_ALL, "steps=2")
        assert project.weights("sft") == weights

    for steps in (1, 2):
        await project.run("sft", f"steps={steps}", run="new")
    tensors = stored_tensors(tmp_path / "new/adapter")
    assert not any("shared_expert_gate" in name for name in tensors)
    assert {len(tensors[name]) for name in tensors if ".experts." in name and "lora_A" in name} == {8 * 2}


async def test_run_that_began_from_an_adapter_in_an_old_form_goes_on(family_files, tmp_path):
    project = StageProject(tmp_path, family_files("qwen3_5").name)
    project.write(CHATS)
    await project.run("sft", "steps=1", "lora.targets=['in_proj_a']", run="first")
    age_run(tmp_path / "first", ["in_proj_a"])
    start = f"adapter={tmp_path / 'first'}"
    await project.run("sft", "steps=1", start)
    age_run(tmp_path / "sft", ["in_proj_a"])
    shutil.rmtree(tmp_path / "first")
    start_config = tmp_path / "sft/start/adapter_config.json"  # That release also accepted what is now refused.
    start_config.write_text(json.dumps(json.loads(start_config.read_text()) | {"init_lora_weights": "pissa"}))
    lines = await project.run("sft", "steps=2", start)
    assert [line["step"] for line in lines] == [1, 2]


def test_client_with_default_targets_loads_a_state_that_had_the_old_ones(family_files, tmp_path):
    model = family_files("qwen3_5_moe").name
    with asyncrl.ServiceClient(run_dir=tmp_path) as service:
        saved = service.create_lora_training_client(model, rank=4, targets=QWEN3_5_MOE).save_state("old").result()
        folder = tmp_path / saved.path
        tensors = stored_tensors(folder)
        age_peft_folder(folder, QWEN3_5_MOE)
        client = service.create_lora_training_client(model, rank=4)
        client.load_state_with_optimizer(saved.path).result()
        saved_again = client.save_state("new").result()
    torch.testing.assert_close(stored_tensors(tmp_path / saved_again.path), tensors, atol=0, rtol=0)


async def test_run_keeps_the_first_releases_maths_unless_its_config_says_otherwise(project):
    await project.train("steps=1")
    age_run(project.run, sorted([*ATTENTION, *MLP]))
    await project.train("steps=2", "advantage.scale_eps=0.5")
    with Ledger.open(RunFolder(project.run).ledger) as ledger:
        new, old = (json.loads(ledger.step_settings(step)) for step in (1, 2))
    maths = [
        (each["optimizer"]["eps"], each["loss"]["penalize_all_groups"], each["trust_region"]["m2_threshold"])
        for each in (new, old)
    ]
    assert maths == [(1e-12, True, 0.04), (1e-8, False, 0)]
    assert old["advantage"]["scale_eps"] == 0.5
