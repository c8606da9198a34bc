"""Runs each shipped recipe, with a tiny model and local data that has the columns of the real data."""

import pyarrow
import pyarrow.parquet
import pytest

from asyncrl.config import load_config
from asyncrl.config.loading import RECIPES
from benchmarks.harness.tiny import save_classifier, save_model

CODE_ROW = {"text": "One.", "test_list": ["assert f() == 1"], "test_setup_code": ""}
MATCH_ROW = {"idx": 0, "sentence": "Good.", "label": 1}
GSM8K_ROW = {"question": "1 + 2?", "answer": "1+2=<<1+2=3>>3\n#### 3"}
HUB_ROWS = {  # for the recipes whose data is on the hub: a row of each file
    "code": {"data": CODE_ROW, "eval_data": CODE_ROW},
    "match": {"data": MATCH_ROW, "eval_data": MATCH_ROW},
    "gsm8k": {"data": GSM8K_ROW, "eval_data": GSM8K_ROW},
    "reasoning": {
        "data": {"prompt": "1 + 2?", "solution": "3", "reward_model": {"ground_truth": "3"}},
        "eval_data": {"id": 60, "problem": "1 + 2?", "solution": "\\boxed{003}"},
    },
}


def local_data(name, folder):
    """Writes Parquet files in place of a recipe's data on the hub, and returns the overrides that name them."""
    (env,) = load_config(name).env
    overrides = []
    for key, row in HUB_ROWS[name].items():
        file = folder / f"{key}.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 40), file)
        overrides.append(f"env.{env}.{key}={file}")
    return overrides


@pytest.mark.parametrize("name", sorted(file.stem for file in RECIPES.glob("*.toml")))
async def test_recipe_runs(project, tmp_path, vision_files, name):
    project.config = name
    overrides = [
        f"run_dir={project.run}",
        "learner.listen=tcp://127.0.0.1:*",
        "steps=1",
        "eval.limit=3",
        "group_size=2",
    ]
    if name in HUB_ROWS:  # The recipe keeps its own max_tokens, and a short context ends the replies.
        model = save_model(tmp_path / "model", "qwen3", max_position_embeddings=160)
        overrides += local_data(name, tmp_path)
    elif name == "shapes":
        model = vision_files().name
        overrides.append("sampling.max_tokens=8")
    else:
        model = save_model(tmp_path / "model", "qwen3", max_position_embeddings=2048)
        overrides.append("sampling.max_tokens=8")
    if name == "pairwise":
        overrides.append(f"env.cheer.judge.classifier={save_classifier(tmp_path / 'judge')}")

    lines = await project.train(f"model={model}", *overrides)

    last = lines[-1]
    assert last["step"] == 1
    assert last["failed"] == last["error"] == last.get("eval_failed", 0) == 0
    assert last.get("eval_problems") == (None if name == "cookbook" else 3)
    assert last["trained"] + last["no_signal"] == load_config(name).groups_per_step
