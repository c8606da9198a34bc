"""Offline RL on replies that were cut off inside reasoning that the prompt had opened."""

import numpy as np
import pytest

from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Episode, Group, Turn
from asyncrl.stages import offline
from asyncrl.stages.offline_data import StoredGroup
from asyncrl.store.entry import to_store
from asyncrl.store.result_cache import ResultCache
from benchmarks.harness.tiny import CHATML, make_tokenizer, save_model

TEXTS = ["It is 5", "Hm.</think>5"]


@pytest.fixture
def rescore(stage_project, tmp_path):
    """Returns a function that gives the one group of an offline plan, with rewards for an answer that has a 5."""
    model = save_model(tmp_path / "thinker")
    make_tokenizer(CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}").save_pretrained(model)
    scorer = stage_project.folder / "score.py"
    scorer.write_text("async def reward(completion):\n    return '5' in completion\n")
    stage_project.write([{"prompt": "2 + 3?", "completions": TEXTS, "truncated": [True, False]}])

    async def run():
        config = stage_project.load("offline", f"model={model}", f"rescore.kind={scorer}:reward")
        plan = await offline.plan(config, ModelFiles(str(model)), ResultCache(tmp_path / "scores.jsonl"))
        [group] = plan.train.take(None, 0)
        return group

    return run


async def test_cut_reasoning_in_a_file_is_not_scored_as_an_answer(rescore):
    assert [episode.reward for episode in (await rescore()).episodes] == [0, 1]


async def test_cut_reasoning_in_a_file_is_trained_on_as_it_was_sampled(rescore):
    cut, _ = (await rescore()).turns
    assert make_tokenizer().decode(cut.tokens.tolist()) == TEXTS[0]


async def test_cut_reasoning_in_a_run_is_not_scored_as_an_answer(rescore, monkeypatch):
    def episode(text):
        prompt, reply = (np.array(make_tokenizer().encode(each), np.int32) for each in ("2 + 3?<think>\n", text))
        sampled = {"logprobs": np.zeros(len(reply), np.float32), "versions": np.zeros_like(reply)}
        return Episode(
            turns=[Turn(kept=0, observed=prompt, tokens=reply, truncated=False, text=text, **sampled)], reward=0
        )

    group = Group(episodes=[episode(text) for text in TEXTS], temperature=1.0)
    monkeypatch.setattr(offline, "is_run_folder", lambda config: True)
    monkeypatch.setattr(offline, "groups_from_run", lambda *_: [StoredGroup("run", [{}, {}], to_store(group))])
    assert [episode.reward for episode in (await rescore()).episodes] == [0, 1]
