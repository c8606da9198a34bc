"""The manual and the examples, held to the code."""

import json
import re
from pathlib import Path

import pytest

from asyncrl.config import Config
from asyncrl.config.schema import EnvConfig, JudgeConfig, Section

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def settings(schema, prefix=""):
    for name, field in schema.model_fields.items():
        if name == "env":
            yield from settings(EnvConfig, "env.NAME.")
        elif name == "judge":
            yield from settings(JudgeConfig, "env.NAME.judge.")
        elif isinstance(field.default, Section) and prefix != "env.NAME.":
            yield from settings(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def test_every_setting_is_documented_with_its_default():
    documented = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE))
    fields = dict(settings(Config))
    assert documented.keys() == fields.keys()
    for key, default in documented.items():
        if literal := re.fullmatch(r"`([^`]*)`", default):
            assert json.loads(literal[1]) == fields[key].default, key


async def test_every_metric_is_documented(project):
    page = (ROOT / "docs/running.md").read_text()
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
async def test_example_runs(project, roomy_model, config):
    project.config = config
    overrides = f"run_dir={project.run}", "steps=1", "learner.listen=tcp://127.0.0.1:*", "groups_per_step=2"
    last = (await project.train(f"model={roomy_model}", *overrides))[-1]
    assert [len(each["rewards"]) >= 8 for each in project.rollouts()] == [True] * 2
    assert (last["error"], last.get("eval_failed", 0)) == (0, 0)
