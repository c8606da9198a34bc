"""Checks that the manual's tables and links agree with the code, and that the programs in examples/ run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import generate

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", *MANUAL]
EXAMPLE_CONFIGS = sorted(ROOT.glob("examples/*/config.toml"))


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_generated_tables_are_up_to_date(page):
    assert page.read_text() == generate.regenerated(page), "Run make docs."


def test_every_setting_is_in_a_table_with_its_meaning():
    page = (ROOT / "docs/config.md").read_text()
    for setting in generate.settings():
        assert setting.meaning, f"{setting.key} needs a docstring."
        assert f"| `{setting.key}` |" in page


async def test_every_metric_is_documented(project):
    page = (ROOT / "docs/metrics.md").read_text()
    for line in await project.train(project.with_eval):
        for field in line:
            name = field.replace("letters", "NAME")
            assert f"`{name}`" in page or f"`{name.removeprefix('eval_')}`" in page


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in anchors(target)


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"](docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("config", EXAMPLE_CONFIGS, ids=lambda config: config.parent.name)
async def test_example_runs(project, long_context_model, vision_files, config):
    project.config = config
    model = vision_files().name if "image_args" in config.read_text() else long_context_model

    metrics = await project.train(
        f"model={model}", f"run_dir={project.run}", "steps=1", "groups_per_step=2", "learner.listen=tcp://127.0.0.1:*"
    )

    group_sizes = [len(group["rewards"]) for group in project.rollouts()]
    assert len(group_sizes) == 2
    assert min(group_sizes) >= 8
    assert metrics[-1]["error"] == 0
    assert metrics[-1].get("eval_failed", 0) == 0


def run_script(path, *arguments, cwd):
    """Runs one of the project's scripts, which must succeed, and returns its output."""
    command = [sys.executable, ROOT / path, *arguments]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.system
def test_own_loop_example_runs(files, tmp_path):
    assert "step 2/2" in run_script("examples/rl_loop.py", files.name, "2", cwd=tmp_path)
    assert list(tmp_path.glob("runs/loop/*/sampler_weights/final/adapter_model.safetensors"))


@pytest.mark.system
def test_rlhf_example_runs_every_stage(files, tmp_path):
    output = run_script("examples/rlhf/run.py", f"model={files.name}", "steps=1", cwd=tmp_path)
    assert output.count("Finished at step 1") == 3
    assert "Win rate" in output
