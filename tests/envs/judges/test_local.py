"""Judges whose weights are on the worker, held to plain transformers."""

import json
import re

import pytest
import torch
import transformers

from asyncrl.config.env import JudgeConfig
from asyncrl.engines.hosting import EngineProvider
from asyncrl.envs.judges import prompts
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from tests.commands import run
from tests.envs.scripted import by_episode, env_keys, play
from tests.tiny import CHATML, reference_model, save_classifier

REPLIES, ROW = ["Good.", "Bad, very."], {"prompt": "Say 0."}


async def rewards(project, kind, *judge, replies=REPLIES):
    keys = env_keys(f"kind={kind}", *(f"judge.{key}" for key in judge))
    group = await play(
        project, by_episode(*([each] for each in replies)), "group_size=2", *keys, host=EngineProvider(None)
    )
    return [each.reward for each in group.episodes]


def chances(model, brief, opening, options):
    files = ModelFiles(str(model))
    text = files.tokenizer.apply_chat_template(brief, add_generation_prompt=True, tokenize=False) + opening
    logits = reference_model(files)(torch.tensor([files.tokenizer.encode(text)])).logits[0, -1]
    return logits[files.tokenizer.encode(options)].softmax(0).tolist()


async def test_language_models_verdict_is_the_mean_of_its_odds_in_both_orders(roomy, roomy_model):
    settings = JudgeConfig(model="any")
    forward, backward = (
        chances(roomy_model, prompts.JudgePrompt(settings).comparing(ROW, *pair, False), "Verdict: ", "AB")[0]
        for pair in (REPLIES, REPLIES[::-1])
    )
    expected = (forward + 1 - backward) / 2
    assert abs(expected - 0.5) > 1e-4
    assert await rewards(roomy, "pairwise", f"model={roomy_model}") == pytest.approx([expected, 1 - expected], abs=1e-5)


async def test_language_models_score_is_its_expected_rating(roomy, roomy_model):
    found = [
        chances(roomy_model, prompts.JudgePrompt(JudgeConfig(model="any")).rating(ROW, r, False), "Score: ", "12345")
        for r in REPLIES
    ]
    expected = [sum(place * chance for place, chance in enumerate(each)) / 4 for each in found]
    assert await rewards(roomy, "judged", f"model={roomy_model}") == pytest.approx(expected, abs=1e-5)


async def test_brief_that_does_not_fit_the_judge_is_a_failure_and_is_not_cut(project, files):
    with pytest.raises(UserError, match="cannot read this: the prompt has"):
        await rewards(project, "judged", f"model={files.name}")


def logits(folder, text):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")).logits[0].detach()


async def test_classifier_gives_its_labels_probability(project, tmp_path):
    folder = save_classifier(tmp_path / "judge")
    expected = [logits(folder, reply).softmax(0)[0].item() for reply in REPLIES]
    assert await rewards(project, "judged", f"classifier={folder}", "label=NEGATIVE") == pytest.approx(expected)
    wins = [float(expected[0] < expected[1]), float(expected[0] > expected[1])]
    assert await rewards(project, "pairwise", f"classifier={folder}", "label=POSITIVE") == wins


async def test_reward_model_reads_the_chat_in_its_own_template(project, tmp_path):
    folder = save_classifier(tmp_path / "judge", ["reward"], CHATML)
    chat = "<|im_start|>user\nSay 0.<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    expected = [logits(folder, chat.format(reply)).item() for reply in REPLIES]
    assert await rewards(project, "judged", f"classifier={folder}") == pytest.approx(expected)


@pytest.mark.parametrize("template", [None, CHATML], ids=["reply", "chat"])
async def test_classifier_takes_an_empty_reply_and_one_beyond_its_context(project, tmp_path, template):
    folder = save_classifier(tmp_path / "judge", template=template)
    found = await rewards(project, "judged", f"classifier={folder}", "label=POSITIVE", replies=["", "x" * 200])
    assert all(0 < each < 1 for each in found)


@pytest.mark.parametrize(
    ("keys", "message"), [([], "has the labels NEGATIVE, POSITIVE"), (["label=good"], 'no label "good"')]
)
async def test_label_that_is_missing_is_named(project, tmp_path, keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        await rewards(project, "judged", f"classifier={save_classifier(tmp_path / 'judge')}", *keys)


async def test_language_model_is_refused_as_a_classifier(project, files):
    with pytest.raises(UserError, match="no sequence classifier"):
        await rewards(project, "judged", f"classifier={files.name}")


def test_grade_scores_a_file_with_a_judge(tmp_path):
    folder = save_classifier(tmp_path / "judge")
    (tmp_path / "rows.jsonl").write_text('{"completion": "Good."}')
    _, output, _ = run("grade", "judged", "rows.jsonl", "judge.classifier=judge", "judge.label=POSITIVE", cwd=tmp_path)
    assert json.loads(output)["reward"] == pytest.approx(logits(folder, "Good.").softmax(0)[1].item())
