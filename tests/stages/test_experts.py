"""An adapter on experts passes from one stage to the next, to a judge and to a client."""

import pytest

import asyncrl
from asyncrl.cli.export.command import export
from asyncrl.runtime.errors import UserError
from benchmarks.harness.families import save_family_model
from tests.stage_project import PAIRS, StageProject
from tests.stages.test_runs import served


async def test_next_stage_and_client_take_the_experts_ranks_from_the_adapter(family_files, tmp_path):
    project = StageProject(tmp_path, family_files("qwen3_moe").name)
    project.write(PAIRS)
    await project.run("sft", "steps=1", "lora.expert_rank={down_proj=3}")
    start = f"adapter={tmp_path / 'sft'}"
    with pytest.raises(UserError, match=r"adapter has lora\.expert_rank"):
        await project.run("dpo", start, "lora.expert_rank=3")
    await project.run("dpo", start, "steps=1", "optimizer.learning_rate=0")
    assert project.weights("dpo") == project.weights("sft")

    with asyncrl.ServiceClient(run_dir=tmp_path) as service:
        saved = service.create_training_client_from_state(str(tmp_path / "sft")).save_state("copy").result()
    assert (tmp_path / saved.path / "adapter_model.safetensors").read_bytes() == project.weights("sft")


async def test_reward_model_scores_the_same_in_training_served_and_merged(files, tmp_path):
    (newline,) = files.tokenizer.encode("\n", add_special_tokens=False)  # A chat ends with it, and it is not scored.
    project = StageProject(tmp_path, save_family_model(tmp_path / "model", "qwen3_moe", pad_token_id=newline))
    project.write(PAIRS)
    pair = PAIRS[0]
    *_, last = await project.run("reward-model", "steps=2", f"eval_data={project.write([pair], 'test.jsonl')}")
    export(tmp_path / "reward-model", tmp_path / "merged", "latest", True, "float32")
    for score in (served(tmp_path / "reward-model"), served(tmp_path / "merged")):
        margin = score(pair["prompt"], pair["chosen"]) - score(pair["prompt"], pair["rejected"])
        assert margin == pytest.approx(last["eval_margin"], abs=1e-4)
