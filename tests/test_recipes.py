"""Each shipped recipe, with a tiny model and local data in the columns of the real data."""

import pyarrow
import pyarrow.parquet
import pytest

from asyncrl.config import load_config
from asyncrl.config.loading import RECIPES
from tests.seeing import save_seeing_model
from tests.tiny import save_classifier, save_model

COLUMNS = {
    "code": {
        key: {"text": "One.", "test_list": ["assert f() == 1"], "test_setup_code": ""} for key in ("data", "eval_data")
    },
    "match": {key: {"idx": 0, "sentence": "Good.", "label": 1} for key in ("data", "eval_data")},
    "gsm8k": {key: {"question": "1 + 2?", "answer": "1+2=<<1+2=3>>3\n#### 3"} for key in ("data", "eval_data")},
    "reasoning": {
        "data": {"prompt": "1 + 2?", "solution": "3", "reward_model": {"ground_truth": "3"}},
        "eval_data": {"id": 60, "problem": "1 + 2?", "solution": "\\boxed{003}"},
    },
}


@pytest.mark.parametrize("name", [file.stem for file in RECIPES.glob("*.toml")])
async def test_recipe_runs(project, tmp_path, name):
    config, project.config = load_config(name), name
    model = save_model(tmp_path / "model", "qwen3", max_position_embeddings=160 if name in COLUMNS else 2048)
    model = save_seeing_model(tmp_path / "seeing") if name == "shapes" else model
    overrides = [
        f"model={model}",
        f"run_dir={project.run}",
        "learner.listen=tcp://127.0.0.1:*",
        "steps=1",
        "eval.limit=3",
        "group_size=2",
    ]
    if name not in COLUMNS:
        overrides.append("sampling.max_tokens=8")
    if name == "pairwise":
        overrides.append(f"env.cheer.judge.classifier={save_classifier(tmp_path / 'judge')}")
    for key, row in COLUMNS.get(name, {}).items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 40), tmp_path / f"{key}.parquet")
        overrides.append(f"env.{next(iter(config.env))}.{key}={tmp_path}/{key}.parquet")
    last = (await project.train(*overrides))[-1]
    assert (last["step"], last["failed"], last.get("eval_problems")) == (1, 0, None if name == "cookbook" else 3)
    assert (last["error"], last.get("eval_failed", 0)) == (0, 0)
    assert last["trained"] + last["no_signal"] == config.groups_per_step
