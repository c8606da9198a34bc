"""The manual and the examples, held to the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import generate

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_generated_tables_are_up_to_date(page):
    assert page.read_text() == generate.regenerated(page), "Run make docs."


def test_every_setting_is_in_a_table_with_its_meaning():
    page = (ROOT / "docs/config.md").read_text()
    assert [key for _, key, _, meaning in generate.settings() if not meaning or f"| `{key}` |" not in page] == []


async def test_every_metric_is_documented(project):
    page = (ROOT / "docs/metrics.md").read_text()
    names = {name for line in await project.train(project.with_eval) for name in line}
    for name in (name.replace("letters", "NAME") for name in names):
        assert f"`{name}`" in page or f"`{name.removeprefix('eval_')}`" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("config", sorted(ROOT.glob("examples/*/config.toml")), ids=lambda config: config.parent.name)
async def test_example_runs(project, roomy_model, seeing_files, config):
    project.config, model = config, seeing_files().name if "image_args" in config.read_text() else roomy_model
    overrides = f"run_dir={project.run}", "steps=1", "learner.listen=tcp://127.0.0.1:*", "groups_per_step=2"
    last = (await project.train(f"model={model}", *overrides))[-1]
    assert [len(each["rewards"]) >= 8 for each in project.rollouts()] == [True] * 2
    assert (last["error"], last.get("eval_failed", 0)) == (0, 0)


def run_script(path, *arguments, cwd):
    done = subprocess.run(
        [sys.executable, ROOT / path, *arguments], cwd=cwd, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.system
def test_own_loop_example_runs(files, tmp_path):
    assert "step 2/2" in run_script("examples/rl_loop.py", files.name, "2", cwd=tmp_path)
    assert list(tmp_path.glob("runs/loop/*/sampler_weights/final/adapter_model.safetensors"))


@pytest.mark.system
def test_rlhf_example_runs_every_stage(files, tmp_path):
    output = run_script("examples/rlhf/run.py", f"model={files.name}", "steps=1", cwd=tmp_path)
    assert (output.count("Finished at step 1"), "Win rate" in output) == (3, True)
