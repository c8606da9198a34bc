"""The manual's commands and examples, as they stand there, with a tiny model and fewer steps."""

import asyncio
import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from asyncrl.config import Config
from asyncrl.config.stages import STAGES
from asyncrl.config.validation import validate
from tests.commands import parse, run, start
from tests.envs.judges.standin import serving
from tests.runs import wait_until
from tests.scraping import free_port
from tests.staging import CHATS, PAIRS, Staging

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDING_SGLANG = "sglang"  # whose commands are only parsed here


def blocks(language, *pages):
    fenced = (each for page in pages or PAGES for each in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", PAGES[page]))
    return [text for found, text in fenced if found == language]


def commands(*pages):
    lines = (line for block in blocks("", *pages) for line in block.splitlines())
    return [line for line in lines if line.startswith("asyncrl ")]


def test_every_command_parses():
    shown = {parse(shlex.split(line, comments=True)[1:]) for line in commands()}
    assert shown | {"rollouts"} == set(re.findall(r"^\| `asyncrl ([\w-]+)", PAGES["commands"], re.MULTILINE))


@pytest.mark.parametrize("text", blocks("toml"), ids=lambda text: text[:16])
def test_every_config_is_valid(text):
    tree = tomllib.loads(text)
    if tree.keys() >= {"model", "data"}:
        assert validate(STAGES[tree.get("stage", "sft")], tree | {"run_dir": "any"}).data
        return
    if not any(isinstance(value, dict) and key in Config.model_fields for key, value in tree.items()):
        tree = {"env": {"mine": {"kind": "math", **tree}}}  # keys of an environment's table
    assert validate(Config, {"model": "any", "run_dir": "any", "env": {"mine": {"kind": "math"}}} | tree).env


def is_from_an_example(code):
    lines = set(code.splitlines())
    return any(lines <= set(file.read_text().splitlines()) for file in ROOT.glob("examples/*/*.py"))


@pytest.mark.system
@pytest.mark.parametrize(
    "code", [each for each in blocks("python") if "def reward" in each], ids=lambda code: code[:30]
)
def test_reward_in_the_manual_grades(tmp_path, code, monkeypatch):
    judge = "class GradingClient:\n def __init__(self, url, key): ...\n async def score(self, text): return 1"
    judge += "\n def close(self): ..."
    (tmp_path / "reward.py").write_text(
        f"import os\nos.environ['JUDGE_KEY'] = 'k'\n{judge}\ndef one(completion): return 0\n{code}"
    )
    (tmp_path / "rows.jsonl").write_text('{"completion": "It is 42.", "answer": "42"}')
    keys = ["url=any"] * ("url: str" in code) + ["judge.function=reward.py:one"] * ("judge)" in code)
    assert json.loads(run("grade", "reward.py:reward", "rows.jsonl", *keys, cwd=tmp_path)[1])["reward"] == 1


def test_every_other_piece_of_python_is_run_by_a_test():
    others = [each for each in blocks("python") if "def reward" not in each and not is_from_an_example(each)]
    assert sorted(others) == sorted(blocks("python", "using", "stages", "loop"))


async def test_manuals_own_data_set_is_trained_on(staging):
    (file := staging.folder / "mine.py").write_text(*blocks("python", "stages"))
    assert len(await staging.run("sft", "data=", f"builder={file}:Builder")) == 10


def test_manuals_own_loop_learns_its_sentence(files, capsys):
    (code,) = blocks("python", "loop")
    exec(code.replace(MODEL, files.name).replace("1e-3", "2e-2"), names := {})  # noqa: S102
    names["service"].close()
    assert capsys.readouterr().out == " pas\n"


class Reader:
    """Types a page's commands. A learner is left running until the next command that needs the run to itself."""

    def __init__(self, folder, model, replaced):
        self.folder, self._model, self._replaced, self._services, self.typed = folder, model, replaced, [], []

    def type(self, line):
        self.typed.append(line)
        for old, new in self._replaced.items():
            line = line.replace(old, new)
        name, *arguments = shlex.split(line, comments=True)[1:]
        if name in ("learner", "train", "rollback"):
            self.stop()
        if name in ("learner", "rollout"):
            return self._serve(name, arguments)
        status, output, errors = run(name, *arguments, cwd=self.folder)
        assert status == 0, line + output + errors
        if name == "init":
            config = self.folder / arguments[0] / "config.toml"
            text = re.sub(r'model = ".*?"', f'model = "{self._model}"', config.read_text())
            config.write_text(text.replace("steps = 20", "steps = 2") + "[eval]\nlimit = 4\n")

    def stop(self):
        while self._services:
            (process := self._services.pop()).terminate()
            process.join()

    def _serve(self, name, arguments):
        (log := self.folder / f"{name}.log").write_text("")
        own = ["steps=", "optimizer.schedule=constant", f"learner.listen={self._replaced['tcp://LEARNER:5555']}"]
        self._services.append(process := start([name, *arguments, *own * (name == "learner")], self.folder, log))
        wait_until(lambda: re.search("Workers join|Joined run", log.read_text()) or not process.is_alive())
        assert process.is_alive(), Path(f"{log}.err").read_text()


def prepare_stages(folder, roomy_model, model, url):
    staging, (sft,), (feedback, principles) = (
        Staging(folder, model),
        blocks("toml", "stages"),
        blocks("toml", "feedback"),
    )
    for name, rows in (("chats", CHATS), ("pairs", PAIRS), ("prompts", CHATS[:2])):
        staging.write(rows, f"{name}.jsonl")
    texts = {"sft": sft, "dpo": sft.replace("chats", "pairs"), "reward": sft.replace("chats", "pairs")}
    texts["offline"] = sft + "[rescore]\nkind = 'longer.py:reward'"
    (folder / "longer.py").write_text("async def reward(completion): return len(completion.encode())")
    for name, text in texts.items():
        (folder / f"{name}.toml").write_text(text.replace(MODEL, model))
    for name, text in (("feedback", feedback), ("principles", principles)):
        (folder / f"{name}.toml").write_text(
            text.replace(MODEL, str(roomy_model)).replace("http://127.0.0.1:8000/v1", url)
        )


@pytest.mark.system
async def test_manuals_commands_work_one_after_another(tmp_path, files, roomy_model):
    address = f"tcp://127.0.0.1:{free_port()}"
    replaced = {"tcp://LEARNER:5555": address, "0.0.0.0": "127.0.0.1", "key worker.key": "key runs/first/worker.key"}
    replaced |= {"steps=100": "steps=3", "first 500": "first 2", "ops/kubernetes/": "k8s/"}
    reader = Reader(tmp_path, files.name, replaced)

    def follow():
        for line in commands("README"):
            reader.type(line)
        (tmp_path / "my-task").rename(tmp_path / "from-the-readme")
        init, *rest = commands("quickstart")
        reader.type(init)
        reader.folder = tmp_path / "my-task"
        (reader.folder / "replies.jsonl").write_text('{"prompt": "6 x 7?", "completion": "42", "answer": 42}')
        for line in rest + commands("using", "config", "judges", "deploying"):
            reader.type(line)
        prepare_stages(reader.folder, roomy_model, files.name, replaced["http://127.0.0.1:8000/v1"])
        for line in commands("stages", "feedback"):
            reader.type(line)
        *status, learner = commands("operating")
        for line in (learner, *status):
            reader.type(line)
        (reader.folder / "reward.py").write_text(blocks("python", "environments")[0])
        for line in commands("service", "environments"):
            reader.type(line)

    async with serving(lambda body: "Verdict: A" if "Verdict" in str(body) else "Score: 5") as server:
        replaced["http://127.0.0.1:8000/v1"] = server.url
        try:
            await asyncio.to_thread(follow)
        finally:
            reader.stop()
    assert set(reader.typed) == set(commands(*PAGES.keys() - {NEEDING_SGLANG}))
    (snippet,) = blocks("python", "using")
    exec(snippet.replace("runs/arithmetic", str(reader.folder / "runs/first")), {})  # noqa: S102
