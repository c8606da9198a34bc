"""Follows the manual as a reader would, with a tiny model and fewer steps.

A code block is saved as a file if the sentence before it ends with "as `NAME`:". In a block with no language, each line
that starts with `asyncrl` is a command to run.
"""

import asyncio
import contextlib
import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

from asyncrl.config import Config
from asyncrl.config.stages import STAGES
from asyncrl.config.validation import validate
from benchmarks.harness.runs import Project, until
from benchmarks.harness.scraping import free_port
from tests.commands import parse, run, start
from tests.envs.judges.standin import serving

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
HUB_MODEL = re.compile(r"HuggingFaceTB/[\w-]+")
CODE_BLOCK = re.compile(r"(?:as\s`(?P<file>[\w.]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```", re.M | re.S)

# Each of these pages brings all the files that it needs.
SELF_CONTAINED = ["environments", "data", "tools", "rewards", "algorithms", "distillation", "migrating"]
# These pages are followed in order, in one folder, because the later ones use the quickstart's run.
WALKTHROUGH = [
    "quickstart",
    "config",
    "metrics",
    "formats",
    "api",
    "runbook",
    "deploying",
    "stages",
    "service",
    "steering",
]
# The commands of these pages need SGLang or a real model, or tests/cli/test_serve.py runs them. Here they are parsed.
ONLY_PARSED = ["models", "scaling", "results", "agents", "serving", "tinker"]


class Block(NamedTuple):
    file: str
    language: str
    text: str


def blocks(*pages):
    """Returns the code blocks of the named pages in order, or those of the whole manual."""
    return [Block(*found) for page in pages or PAGES for found in CODE_BLOCK.findall(PAGES[page])]


def code(language, *pages):
    return [block.text for block in blocks(*pages) if block.language == language]


def words(line):
    return shlex.split(line, comments=True)


def commands(*pages):
    """Returns the arguments of each asyncrl command."""
    lines = "".join(code("", *pages)).splitlines()
    return [words(line)[1:] for line in lines if line.startswith("asyncrl ")]


def is_from_an_example(source):
    lines = set(source.splitlines())
    return any(lines <= set(file.read_text().splitlines()) for file in ROOT.glob("examples/*/*.py"))


def is_a_reward(source):
    return "def reward" in source


def is_a_script(block):
    """Tells whether a block is Python that the reader runs as it stands."""
    if block.language != "python" or block.file:
        return False
    return not is_a_reward(block.text) and not is_from_an_example(block.text)


def test_every_command_parses_and_has_an_example():
    shown = {parse(arguments) for arguments in commands()}
    listed = re.findall(r"^\| `asyncrl ([\w-]+)", PAGES["api"], re.MULTILINE)
    assert shown == set(listed)


def test_every_command_is_on_a_page_that_a_test_follows():
    covered = commands(*SELF_CONTAINED, *WALKTHROUGH, *ONLY_PARSED)
    assert [arguments for arguments in commands() if arguments not in covered] == []


def test_every_script_is_on_a_page_that_a_test_follows():
    covered = blocks(*SELF_CONTAINED, *WALKTHROUGH, "loop")
    assert [block for block in blocks() if is_a_script(block) and block not in covered] == []


def test_every_saved_python_file_is_run_by_a_test():
    saved = [block for block in blocks() if block.language == "python" and block.file]
    others = [block.file for block in saved if not is_a_reward(block.text) and not is_from_an_example(block.text)]
    assert others == ["trl_rewards.py", "verl_reward.py", "mine.py"]


@pytest.mark.parametrize("block", [block for block in blocks() if block.language == "toml"], ids=lambda b: b.file)
def test_every_config_is_valid(block):
    tree = tomllib.loads(block.text)
    if tree.keys() >= {"model", "data"}:
        stage_of_file = {"dpo.toml": "dpo", "reward.toml": "reward-model", "offline.toml": "offline"}
        stage = tree.get("stage") or stage_of_file.get(block.file, "sft")
        assert validate(STAGES[stage], tree | {"run_dir": "any"}).data
        return

    has_a_config_table = any(isinstance(value, dict) and key in Config.model_fields for key, value in tree.items())
    if not has_a_config_table:  # The block shows keys of an environment's table.
        tree = {"env": {"mine": {"kind": "math", **tree}}}
    required = {"model": "any", "run_dir": "any", "env": {"mine": {"kind": "math"}}}
    assert validate(Config, required | tree).env


# What the manual's rewards take for granted: a secret, a client for a grading service, and a judge.
REWARD_PRELUDE = """
import os

os.environ["JUDGE_KEY"] = "any"

class GradingClient:
    def __init__(self, url, key): ...
    async def score(self, text): return 1
    def close(self): ...

def zero(completion): return 0
"""


@pytest.mark.system
@pytest.mark.parametrize("source", list(filter(is_a_reward, code("python"))), ids=lambda source: source[:30])
def test_reward_in_the_manual_grades(tmp_path, source):
    (tmp_path / "reward.py").write_text(REWARD_PRELUDE + source)
    (tmp_path / "rows.jsonl").write_text('{"completion": "It is 42.", "answer": "42"}')
    settings = []
    if "url: str" in source:
        settings.append("url=any")
    if "judge)" in source:
        settings.append("judge.function=reward.py:zero")

    _, output, _ = run("grade", "reward.py:reward", "rows.jsonl", *settings, cwd=tmp_path)

    assert json.loads(output)["reward"] == 1


async def test_manuals_own_data_set_is_trained_on(stage_project):
    (source,) = code("python", "stages")
    file = stage_project.folder / "mine.py"
    file.write_text(source)
    metrics = await stage_project.run("sft", "data=", f"builder={file}:Builder")
    assert len(metrics) == 10


def test_manuals_own_loop_learns_its_sentence(files, capsys):
    source, _imports = code("python", "loop")
    source = HUB_MODEL.sub(files.name, source).replace("1e-3", "2e-2").replace("rank=16", "rank=16, seed=0")
    names = {}
    exec(source, names)  # noqa: S102
    names["service"].close()
    assert capsys.readouterr().out == " pas\n"


class Reader:
    """Saves a page's files, runs its scripts and types its commands, in the order of the page.

    A learner or a worker is left running until a later command needs the run folder to itself.
    """

    def __init__(self, folder, model, judge_url):
        self.folder = folder
        self._model = str(model)
        self._learner_address = f"tcp://127.0.0.1:{free_port()}"
        self._services = []
        larger_model = shutil.copytree(model, folder.with_name(f"{folder.name}-larger-model"))
        self._replacements = {
            "HuggingFaceTB/SmolLM2-360M-Instruct": str(larger_model),  # A run's own model is refused as its teacher.
            "http://127.0.0.1:8000/v1": judge_url,
            "tcp://LEARNER:5555": self._learner_address,
            "0.0.0.0": "127.0.0.1",
            "--key worker.key": "--key runs/first/worker.key",
            "steps = 20": "steps = 2",
            "steps = 5": "steps = 1",
            "steps=100": "steps=3",
            "rollback runs/first 500": "rollback runs/first 2",
            "ops/kubernetes/": "k8s/",
        }

    async def follow(self, page):
        for block in blocks(page):
            text = self._adapt(block.text)
            if block.file:
                self._save(block.file, text)
            elif is_a_script(block):
                with contextlib.chdir(self.folder):
                    exec(text, {})  # noqa: S102
            elif not block.language:
                for line in text.splitlines():
                    await self._type(line)

    def stop_services(self):
        while self._services:
            process = self._services.pop()
            process.terminate()
            process.join()

    async def run_command(self, name, arguments):
        status, output, errors = await asyncio.to_thread(run, name, *arguments, cwd=self.folder)
        assert status == 0, f"asyncrl {name} {shlex.join(arguments)}\n{output}{errors}"

    def _adapt(self, text):
        """Returns the text with the tiny model, this test's addresses and fewer steps in place of the manual's."""
        for old, new in self._replacements.items():
            text = text.replace(old, new)
        return HUB_MODEL.sub(self._model, text)

    def _save(self, name, text):
        if name == "offline.toml":
            # The tiny model never answers right, so its stored groups have no signal until they are scored anew.
            (self.folder / "longer.py").write_text("async def reward(completion): return len(completion.encode())")
            text += "[rescore]\nkind = 'longer.py:reward'\n"
        (self.folder / name).write_text(text)

    async def _type(self, line):
        if line.startswith("cd "):
            self.folder /= words(line)[1]
        if not line.startswith("asyncrl "):
            return

        _, name, *arguments = words(line)
        if name in ("learner", "train", "rollback"):
            self.stop_services()
        if name in ("learner", "rollout"):
            await self._start_service(name, arguments)
        else:
            await self.run_command(name, arguments)
        if name == "init":
            config = self.folder / arguments[0] / "config.toml"
            config.write_text(self._adapt(config.read_text()) + "[eval]\nlimit = 4\n")

    async def _start_service(self, name, arguments):
        if name == "learner":
            endless = ["steps=", "optimizer.schedule=constant", "keep.checkpoints=all"]
            arguments = [*arguments, *endless, f"learner.listen={self._learner_address}"]
        log = self.folder / f"{name}.log"
        log.write_text("")
        process = start([name, *arguments], self.folder, log)
        self._services.append(process)
        await until(lambda: re.search("Workers join|Joined run", log.read_text()) or not process.is_alive(), 120)
        assert process.is_alive(), Path(f"{log}.err").read_text()


class InProcessReader(Reader):
    """Trains in this process, which spares the start-up of `asyncrl train`. The walkthrough runs the real command."""

    async def run_command(self, name, arguments):
        if name != "train":
            await super().run_command(name, arguments)
            return
        config, *overrides = arguments
        project = Project(self.folder)
        project.config = self.folder / config
        metrics = await project.train(*overrides, f"run_dir={project.run}", "learner.listen=tcp://127.0.0.1:*")
        assert metrics[-1]["error"] == 0
        assert metrics[-1]["failed"] == 0


def judge_reply(request):
    return "Verdict: A" if "Verdict" in str(request) else "Score: 5"


@pytest.mark.system
@pytest.mark.parametrize("page", SELF_CONTAINED)
async def test_page_works_from_an_empty_folder(tmp_path, long_context_model, page):
    async with serving(judge_reply) as judge:
        await InProcessReader(tmp_path, long_context_model, judge.url).follow(page)


@pytest.mark.system
async def test_quickstart_and_the_pages_that_build_on_it_work_in_order(tmp_path, long_context_model):
    async with serving(judge_reply) as judge:
        reader = Reader(tmp_path, long_context_model, judge.url)
        try:
            for page in WALKTHROUGH:
                await reader.follow(page)
        finally:
            reader.stop_services()
