import json
import shutil

import peft
import pytest
import torch
import transformers

from tests.commands import run


def evaluate(project, *arguments):
    status, output, errors = run("eval", *arguments, "--json", cwd=project.folder)
    assert status == 0, errors
    return json.loads(output)["envs"]["letters"]


async def test_eval_gives_what_the_run_measured_of_each_of_its_weights(project):
    lines = await project.train(
        project.with_eval, "eval.every=1", "learner.checkpoint_every=1", "optimizer.learning_rate=0.05"
    )
    rewards = [line["eval_reward"] for line in lines]
    assert len(set(rewards)) > 2
    found = evaluate(project, "run", "--against", "start")
    assert [each["reward"]["mean"] for each in found["results"]] == pytest.approx([rewards[3], rewards[0]])
    assert found["comparison"]["difference"]["mean"] == pytest.approx(rewards[3] - rewards[0])
    base = found["results"][1]["reward"]
    found = evaluate(project, "run", "--adapter", "1", "--against", "best")
    assert [each["reward"]["mean"] for each in found["results"]] == pytest.approx([rewards[1], max(rewards)])
    found = evaluate(
        project, "config.toml", project.with_eval, "--adapter", "run", "--against", "run/adapter", "-n", "3"
    )
    assert (found["temperature"], found["comparison"]["equal"]) == (1, 5)  # the same random numbers
    assert evaluate(project, "run", "sampling.max_tokens=2")["results"][0]["reply_tokens"] == 2
    assert lines[0]["eval_env/letters/reward_error"] * 2.7764 == pytest.approx(base["high"] - base["mean"], 1e-3)


async def test_start_is_the_adapter_that_a_run_began_from_also_once_that_is_gone(project):
    lines = await project.train(project.with_eval, "optimizer.learning_rate=0.05")
    first = project.run.rename(project.folder / "first")
    await project.train(project.with_eval, f"adapter={first}", "steps=1")
    shutil.rmtree(first)
    found = evaluate(project, "run", "--adapter", "start", "--against", "base")
    rewards = [lines[-1]["eval_reward"], lines[0]["eval_reward"]]
    assert rewards[0] != rewards[1]
    assert [each["reward"]["mean"] for each in found["results"]] == pytest.approx(rewards)


def test_samples_differ_and_a_failure_is_no_zero(project):
    project.write_code(
        "def reward(completion, problem):\n print('noise')\n return (len(completion) % 2) / (problem['n'] != -1)"
    )
    (result,) = evaluate(project, "config.toml", project.with_eval, "-n", "8", "-o", "samples.jsonl")["results"]
    samples = [json.loads(line) for line in (project.folder / "samples.jsonl").read_text().splitlines()]
    rewards = [[each["rewards"][0] for each in samples if each["index"] == index] for index in range(1, 5)]
    assert len({each["text"][0] for each in samples if each["text"]}) == 32
    assert (result["problems"], result["failed"], "ZeroDivisionError" in result["first_failure"]) == (4, 8, True)
    assert (
        result["reward"]["mean"] == pytest.approx(result["pass_at"]["1"]) == pytest.approx(sum(map(sum, rewards)) / 32)
    )
    assert (list(result["pass_at"]), result["pass_at"]["8"]) == (["1", "2", "4", "8"], sum(map(max, rewards)) / 4)


def test_adapter_that_peft_made_gives_pefts_replies(project, files):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=r".*\.(q|up)_proj", use_rslora=True, init_lora_weights=False
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(files.name), config).eval()
    model.save_pretrained(project.folder / "theirs")
    evaluate(project, "config.toml", project.with_eval, "--adapter", "theirs", "-o", "samples.jsonl")
    for sample in map(json.loads, (project.folder / "samples.jsonl").read_text().splitlines()):
        messages = [{"role": "user", "content": sample["problem"]["prompt"]}]
        inputs = files.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert sample["text"] == [files.reply_text(tokens.tolist())]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "has no held-out problems"),
        (["--adapter", "gone"], "neither a PEFT folder nor a run's"),
        (["--env", "leters"], 'Did you mean "letters"?'),
        (["env.letters.eval_data=test.jsonl", "-o", "test.jsonl"], "File exists"),
    ],
)
def test_fault_is_named(project, arguments, message):
    status, output, errors = run("eval", "config.toml", *arguments, cwd=project.folder)
    assert (status, output, message in errors) == (1, "", True)
