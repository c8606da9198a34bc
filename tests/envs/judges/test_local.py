"""Judges whose weights are on the worker give the same numbers as plain transformers."""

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
from benchmarks.harness.tiny import CHATML, reference_model, save_classifier
from tests.commands import run
from tests.envs.scripted import by_episode, env_keys, play

REPLIES = ["Good.", "Bad, very."]
ROW = {"prompt": "Say 0."}
PROMPT = prompts.JudgePrompt(JudgeConfig(model="any"))


async def rewards(project, kind, *judge_keys, replies=REPLIES):
    overrides = env_keys(f"kind={kind}", *(f"judge.{key}" for key in judge_keys))
    scripts = [[reply] for reply in replies]
    group = await play(project, by_episode(*scripts), "group_size=2", *overrides, host=EngineProvider(None))
    return [episode.reward for episode in group.episodes]


def reference_probs(model, messages, opening, choices):
    """Returns the probability of each character of `choices`, among them, after the reply's `opening`."""
    files = ModelFiles(str(model))
    text = files.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) + opening
    tokens = torch.tensor([files.tokenizer.encode(text)])
    logits = reference_model(files)(tokens).logits[0, -1]
    return logits[files.tokenizer.encode(choices)].softmax(0).tolist()


async def test_language_models_verdict_is_the_mean_of_its_odds_in_both_orders(long_context_project, long_context_model):
    def prob_of_first(first, second):
        messages = PROMPT.for_comparison(ROW, first, second, with_reasons=False)
        return reference_probs(long_context_model, messages, "Verdict: ", "AB")[0]

    good, bad = REPLIES
    expected = (prob_of_first(good, bad) + 1 - prob_of_first(bad, good)) / 2
    assert abs(expected - 0.5) > 1e-4
    assert await rewards(long_context_project, "pairwise", f"model={long_context_model}") == pytest.approx(
        [expected, 1 - expected], abs=1e-5
    )


async def test_language_models_score_is_its_expected_rating(long_context_project, long_context_model):
    expected = []
    for reply in REPLIES:
        messages = PROMPT.for_rating(ROW, reply, with_reasons=False)
        probs = reference_probs(long_context_model, messages, "Score: ", "12345")
        expected.append(sum(index * prob for index, prob in enumerate(probs)) / 4)
    assert await rewards(long_context_project, "judged", f"model={long_context_model}") == pytest.approx(
        expected, abs=1e-5
    )


async def test_prompt_that_does_not_fit_the_judge_is_a_failure_and_is_not_cut(project, files):
    with pytest.raises(UserError, match="cannot read this: the prompt has"):
        await rewards(project, "judged", f"model={files.name}")


def logits(folder, text):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(text, return_tensors="pt")
    return model(**inputs).logits[0].detach()


async def test_classifier_gives_its_labels_probability(project, tmp_path):
    folder = save_classifier(tmp_path / "judge")
    expected = [logits(folder, reply).softmax(0)[0].item() for reply in REPLIES]
    assert await rewards(project, "judged", f"classifier={folder}", "label=NEGATIVE") == pytest.approx(expected)
    wins = [1, 0] if expected[0] < expected[1] else [0, 1]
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
