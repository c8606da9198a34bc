import asyncio
import errno
import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from asyncrl.cli.export.command import export
from asyncrl.cli.report.page import write_report
from asyncrl.cli.rollback import roll_back
from asyncrl.cli.sample import sample
from asyncrl.cli.status import of_folder
from asyncrl.config.env import JudgeConfig
from asyncrl.models.classifier import Classifier
from asyncrl.runtime.errors import UserError
from asyncrl.session.monitor import RunMonitor
from asyncrl.stages import offline
from asyncrl.store.result_cache import ResultCache
from asyncrl.weights.adapter import read_peft_folder
from benchmarks.harness.runs import loaded_as_its_card_says, wait_until
from benchmarks.harness.tiny import reference_model, save_model
from tests import commands
from tests.stage_project import CHATS, PAIRS

SCORED = [
    {"prompt": f"Say {n}.", "completion": text, "reward": r} for n in range(6) for text, r in (("yes", 1), ("no", 0))
]
ROWS = {"sft": CHATS, "dpo": PAIRS, "reward-model": PAIRS, "offline": SCORED}
LN2 = pytest.approx(math.log(2), abs=1e-6)
SCORER = """
async def reward(completion, problem):
    open(__file__ + ".calls", "a").write("x")
    assert problem["prompt"] != "Say 0."
    return completion == "no"
"""
BUILDER = """
import random
from asyncrl import Datum, ModelInput, SupervisedDataset, SupervisedDatasetBuilder

class Counting(SupervisedDataset):
    def __init__(self, starts): self.starts = starts
    def __len__(self): return len(self.starts)
    def set_epoch(self, seed=0): random.Random(seed).shuffle(self.starts)
    def get_batch(self, index):
        tokens = list(range(self.starts[index], self.starts[index] + 6))
        return [Datum(ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:], "weights": [0, 0, 1, 1, 0.5]})]

class Builder(SupervisedDatasetBuilder):
    def __init__(self, renderer, count: int = 1): self.count = count
    def __call__(self): return Counting(list(range(10, 10 + self.count))), Counting([11])
"""


def stopping_after(step, monkeypatch):
    """Returns an event that is set once this step has been reported."""
    stop = asyncio.Event()
    report = RunMonitor.record_step

    def report_and_stop(self, line):
        report(self, line)
        if line["step"] == step:
            stop.set()

    monkeypatch.setattr(RunMonitor, "record_step", report_and_stop)
    return stop


def served(run, **settings):
    """Returns a function that scores a prompt and a reply with the run's reward model, as a judge would."""
    classifier = Classifier(JudgeConfig(classifier=str(run), **settings))
    classifier.load()
    return lambda prompt, reply: classifier.score([{"role": "user", "content": prompt}], reply)


@pytest.mark.parametrize("stage", ["sft", "dpo", "reward-model"])
async def test_stage_learns(stage_project, stage):
    stage_project.write(ROWS[stage][:8])
    eval_data = stage_project.write(ROWS[stage][8:], "test.jsonl")
    first, *_, last = await stage_project.run(stage, f"eval_data={eval_data}", "epochs=6")
    assert last["step"] == 12
    assert last["epoch"] == 6
    assert last["eval_problems"] == 4
    assert last["eval_loss"] < 0.8 * first["eval_loss"]
    if stage != "sft":
        assert first["eval_loss"] == LN2
        assert first["eval_accuracy"] == 0.5
        assert last["eval_accuracy"] == 1
        assert last["eval_margin"] > 0


@pytest.mark.parametrize("stage", ROWS)
async def test_stopped_and_crashed_run_ends_with_the_weights_of_a_whole_one(stage_project, stage, monkeypatch):
    stage_project.write(ROWS[stage])
    settings = "steps=7", "optimizer.schedule=linear", "learner.checkpoint_every=2", "batch_size=5"
    whole = await stage_project.run(stage, *settings, run="whole")
    assert len(await stage_project.run(stage, *settings, stop=stopping_after(5, monkeypatch))) == 5
    next((stage_project.folder / stage / "checkpoints").glob("step-00000005*")).write_bytes(b"torn")
    resumed = await stage_project.run(stage, *settings)
    assert [(line["step"], line["loss"]) for line in resumed] == [(line["step"], line["loss"]) for line in whole]
    assert stage_project.weights(stage) == stage_project.weights("whole")


async def test_each_row_is_trained_once_an_epoch_though_the_batch_size_changes(stage_project, monkeypatch):
    stage_project.write(CHATS)
    await stage_project.run("sft", "epochs=2", "batch_size=5", stop=stopping_after(1, monkeypatch))
    assert [line["rows"] for line in await stage_project.run("sft", "epochs=2", "batch_size=4")] == [5, 4, 3, 4, 4, 4]


async def test_killed_command_resumes_to_the_same_weights(stage_project):
    stage_project.write(CHATS)
    arguments = "sft", stage_project.config_file("sft"), "run_dir=killed", "steps=60", "learner.checkpoint_every=3"
    process = commands.start(arguments, stage_project.folder, stage_project.folder / "log")
    wait_until(lambda: list((stage_project.folder / "killed").glob("checkpoints/step*")))
    process.kill()
    process.join()
    status, output, _ = commands.run(*arguments, cwd=stage_project.folder)
    assert status == 0
    assert "Resuming after step" in output
    await stage_project.run("sft", "steps=60")
    assert stage_project.weights("killed") == stage_project.weights("sft")


async def test_dpo_starts_at_ln_2_from_an_adapter_and_keeps_that_reference(stage_project):
    stage_project.write(PAIRS)
    await stage_project.run("sft", "steps=4")
    start = f"adapter={stage_project.folder / 'sft'}"
    moved = await stage_project.run("dpo", start, "steps=4", run="whole")
    assert moved[0]["loss"] == LN2 != moved[-1]["loss"]
    await stage_project.run("dpo", start, "steps=1", "optimizer.learning_rate=0", run="still")
    await stage_project.run("dpo", start, "steps=2")
    shutil.rmtree(stage_project.folder / "sft")
    assert (await stage_project.run("dpo", start, "steps=2", run="still"))[-1]["loss"] == LN2
    await stage_project.run("dpo", start, "steps=4")
    assert stage_project.weights("dpo") == stage_project.weights("whole")
    with pytest.raises(UserError, match="began from the weights"):
        await stage_project.run("dpo", "steps=5")


async def test_rl_starts_from_an_adapter_with_no_kl_and_is_judged_by_a_reward_model(stage_project, project):
    stage_project.write(PAIRS)
    await stage_project.run("reward-model", "steps=3")
    await stage_project.run("sft", "steps=3", "lora.rank=2", "lora.alpha=3", "lora.targets=['q_proj']")
    start = f"adapter={stage_project.folder / 'sft'}"
    with pytest.raises(UserError, match=r"lora\.rank = 2"):
        await project.train(start)
    judged = "env.letters.kind=judged", f"env.letters.judge.classifier={stage_project.folder / 'reward-model'}"
    lines = await project.train(start, "lora.rank=", "loss.kl_coef=0.1", "max_lag=0", "steps=2", *judged)
    assert abs(lines[0]["kl"]) < 1e-5 < abs(lines[1]["kl"])
    assert read_peft_folder(project.run / "start").data == stage_project.weights("sft") != project.weights()
    group = project.rollouts()[0]
    score = served(stage_project.folder / "reward-model")
    assert group["rewards"] == pytest.approx(
        [score(group["problem"]["prompt"], text) for text in group["text"]], abs=1e-5
    )


async def test_stage_starts_from_a_reward_models_adapter(stage_project):
    stage_project.write(PAIRS)
    trained = await stage_project.run("reward-model", "steps=4", "held_out=0.3")
    start = f"adapter={stage_project.folder / 'reward-model' / 'adapter'}"
    assert (await stage_project.run("dpo", start, "steps=1"))[0]["loss"] == LN2
    again = await stage_project.run("reward-model", start, "steps=1", "held_out=0.3", run="again")
    assert again[0]["eval_loss"] == trained[-1]["eval_loss"]


async def test_adapter_of_another_model_of_the_same_shape_is_refused(stage_project, tmp_path):
    stage_project.write(CHATS)
    await stage_project.run("sft", "steps=1", f"model={save_model(tmp_path / 'other', seed=1)}", run="theirs")
    for _ in ("ours", "without our notes"):
        with pytest.raises(UserError, match="trained on another base model"):
            await stage_project.run("sft", f"adapter={tmp_path / 'theirs'}")
        file = tmp_path / "theirs/adapter/adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_mapping": None}))
    assert not (tmp_path / "sft").exists()


async def test_folder_of_another_stage_is_refused(stage_project):
    stage_project.write(PAIRS)
    await stage_project.run("sft", "steps=1")
    with pytest.raises(UserError, match="is a run of `asyncrl sft`"):
        await stage_project.run("dpo", run="sft")


async def test_reward_model_scores_the_same_in_training_served_and_merged(stage_project, tmp_path):
    stage_project.write(PAIRS)
    eval_data = stage_project.write(PAIRS[:3], "test.jsonl")
    *_, last = await stage_project.run("reward-model", f"eval_data={eval_data}")
    export(tmp_path / "reward-model", tmp_path / "merged", "latest", True, "float32")
    for score in (served(tmp_path / "reward-model"), served(tmp_path / "merged")):
        margins = [score(row["prompt"], row["chosen"]) - score(row["prompt"], row["rejected"]) for row in PAIRS[:3]]
        assert sum(margins) / 3 == pytest.approx(last["eval_margin"], abs=1e-4)
    export(tmp_path / "reward-model", tmp_path / "peft", "latest", False, "float32")
    model = loaded_as_its_card_says(tmp_path / "peft")
    text = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
    tokens = transformers.AutoTokenizer.from_pretrained(stage_project.model)(text, return_tensors="pt").input_ids
    assert model(tokens).logits.item() == pytest.approx(score("a", "b"), abs=1e-4)


async def test_ratings_of_several_attributes_are_served_in_their_own_scales(stage_project, tmp_path):
    kinds = {"aaaa": (90, "good"), "zzzz": (10, "bad"), "mmmm": (50, None)}
    rows = []
    for n in range(4):
        for text, (helpfulness, safety) in kinds.items():
            rows.append({"prompt": f"{n}", "response": text, "Help": helpfulness, "safe": safety})
    data = stage_project.write(rows)
    settings = "attributes=['Help', 'safe']", "batch_size=12", "epochs=80", "optimizer.schedule=linear"
    *_, last = await stage_project.run("reward-model", f"eval_data={data}", *settings)
    assert last["eval_accuracy/help"] == 1
    assert last["eval_accuracy/safe"] == 1
    score = served(tmp_path / "reward-model", label="help")
    errors = [score(row["prompt"], row["response"]) - row["Help"] for row in rows]
    assert math.sqrt(sum(error**2 for error in errors) / 12) == pytest.approx(last["eval_error/help"], abs=1e-2)
    assert last["eval_error/help"] < 5
    with pytest.raises(UserError, match="has the labels help, safe"):
        served(tmp_path / "reward-model")


async def test_builders_batches_are_trained_on_and_resume_in_order(stage_project, files, monkeypatch):
    (stage_project.folder / "mine.py").write_text(BUILDER)
    settings = "data=", f"builder={stage_project.folder / 'mine.py'}:Builder", "options.count=4", "epochs=3"
    first, *_, last = await stage_project.run("sft", *settings, run="whole")
    logits = reference_model(files)(torch.arange(11, 16)[None]).logits[0].log_softmax(1)
    assert first["eval_loss"] == pytest.approx(
        -(logits[2, 14] + logits[3, 15] + logits[4, 16] / 2).item() / 2.5, abs=1e-5
    )
    assert last["step"] == 12
    assert last["eval_loss"] < first["eval_loss"] / 2
    await stage_project.run("sft", *settings, stop=stopping_after(9, monkeypatch))
    await stage_project.run("sft", *settings)
    assert stage_project.weights("sft") == stage_project.weights("whole")


async def test_steps_before_a_builders_fault_are_kept(stage_project):
    file = stage_project.folder / "mine.py"
    file.write_text(BUILDER.replace("tokens = list", "assert index < 2; tokens = list"))
    with pytest.raises(UserError, match="builder, batch 2"):
        await stage_project.run("sft", "data=", f"builder={file}:Builder", "options.count=4")
    assert of_folder(stage_project.folder / "sft").checkpoint_step == 2


async def test_offline_on_a_runs_rollouts_takes_the_steps_that_the_run_took(stage_project, project):
    await project.train("steps=1", "loss.name=dro")
    await stage_project.run("offline", f"data={project.run}", "batch_size=2")
    ours = torch.frombuffer(bytearray(stage_project.weights("offline")[-8000:]), dtype=torch.float32)
    theirs = torch.frombuffer(bytearray(project.weights()[-8000:]), dtype=torch.float32)
    assert theirs.any()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    other_model = save_model(stage_project.folder / "other-model", seed=1)
    with pytest.raises(UserError, match="another model"):
        await stage_project.run("offline", f"data={project.run}", f"model={other_model}", run="refused")
    stage_project.write(project.rollouts())
    assert (await stage_project.run("offline", run="from-text"))[0]["rows"] == 2


async def test_offline_warns_of_an_online_loss_on_a_runs_rollouts(stage_project, project, files, caplog):
    await project.train("steps=1")
    for loss, is_online in [("dro", False), ("cql", False), ("cispo", True), ("ppo", True)]:
        caplog.clear()
        await offline.plan(stage_project.load("offline", f"data={project.run}", f"loss.name={loss}"), files, None)
        assert ("loss.name" in caplog.text) == is_online


@pytest.mark.parametrize("rescored", [False, True])
async def test_offline_raises_the_better_reply_by_the_scores_that_count(stage_project, files, rescored):
    stage_project.write(SCORED)
    (stage_project.folder / "score.py").write_text(SCORER)
    settings = [f"rescore.kind={stage_project.folder / 'score.py'}:reward"] if rescored else []
    lines = await stage_project.run("offline", *settings, "steps=2")
    assert [line["rows"] for line in lines] == [4, 1 if rescored else 2]
    assert lines[0]["sampler_kl"] == pytest.approx(0, abs=1e-6)
    await stage_project.run("offline", *settings, "steps=6")
    if rescored:
        assert len((stage_project.folder / "score.py.calls").read_text()) == 10 + 2  # the one that fails is tried again

    def lead(model):
        prompt = files.tokenizer.encode("<|im_start|>user\nSay 1.<|im_end|>\n<|im_start|>assistant\n")
        logits = model(input_ids=torch.tensor([prompt])).logits[0, -1]
        return (logits[files.tokenizer.encode("y")] - logits[files.tokenizer.encode("n")]).item()

    trained = peft.AutoPeftModelForCausalLM.from_pretrained(stage_project.folder / "offline/adapter")
    gain = lead(trained) - lead(reference_model(files))
    if rescored:
        assert gain < -1
    else:
        assert gain > 1


async def test_full_disk_while_rescoring_skips_no_group(stage_project, files):
    class FullCache(ResultCache):
        def add(self, key, result):
            raise OSError(errno.ENOSPC, "No space left on device")

    stage_project.write(SCORED)
    scorer = stage_project.folder / "score.py"
    scorer.write_text(SCORER)
    config = stage_project.load("offline", f"rescore.kind={scorer}:reward")
    with pytest.raises(OSError, match="No space"):
        await offline.plan(config, files, FullCache(stage_project.folder / "scores.jsonl"))


async def test_commands_for_a_run_read_a_stages(stage_project, tmp_path):
    stage_project.write(CHATS)
    lines = await stage_project.run("sft", "steps=4", "held_out=0.3", "learner.checkpoint_every=2", "eval.every=2")
    run = tmp_path / "sft"
    status = of_folder(run)
    assert status.state == "finished"
    assert status.step == 4
    assert status.eval_loss == lines[-1]["eval_loss"]
    assert status.facts().keys() == {"State", "Progress", "Loss", "Checkpoint"}
    lowest = min((line for line in lines if "eval_loss" in line), key=lambda line: line["eval_loss"])
    assert json.loads((run / "best/evaluation.json").read_text())["step"] == lowest["step"]
    write_report(run, None, None, None)
    assert '"title":"Loss"' in (run / "report.html").read_text()
    export(run, tmp_path / "out", "latest", False, "float32")
    assert "supervised fine-tuning" in (tmp_path / "out/README.md").read_text()
    assert len(await sample(run, "Hi", [], env=None, count=2, temperature=0, max_tokens=3, base=False)) == 2
    weights = stage_project.weights("sft")
    roll_back(run, 2)
    assert stage_project.weights("sft") != weights
    await stage_project.run("sft", "steps=4", "held_out=0.3")
    assert stage_project.weights("sft") == weights


async def test_every_field_of_a_stages_line_is_documented(stage_project):
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    names = set()
    for stage, rows in ROWS.items():
        stage_project.write(rows)
        settings = [] if stage == "offline" else ["held_out=0.3"]
        for line in await stage_project.run(stage, "steps=1", *settings):
            names.update(line)
    for name in names:
        assert f"`{name}`" in page or f"`{name.removeprefix('eval_')}`" in page


@pytest.mark.parametrize(
    ("stage", "shown"), [("sft", "«It is 0<|im_end|>»"), ("dpo", "«no<|im_end|>»"), ("offline", "«yes")]
)
def test_check_finds_the_stage_and_shows_what_is_trained_on(stage_project, stage, shown):
    stage_project.write(ROWS[stage])
    status, output, _ = commands.run("check", stage_project.config_file(stage), cwd=stage_project.folder)
    assert status == 0
    assert f"`asyncrl {stage}`" in output
    assert shown in output
    assert not (stage_project.folder / "runs").exists()
