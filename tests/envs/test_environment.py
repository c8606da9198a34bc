"""Loading an environment, and rolling out its groups."""

import re

import pytest

from asyncrl.envs.budget import Budget
from asyncrl.envs.play import play_group
from asyncrl.envs.shaping import shaped
from asyncrl.envs.sources import open_sources
from asyncrl.runtime.errors import UserError
from asyncrl.types import Completion
from benchmarks.harness.runs import only_the_cause
from benchmarks.harness.tiny import END
from tests.envs.scripted import env_keys


@pytest.fixture
def play(project, files):
    """Returns a function that rolls out the first problem with this code, and a policy that always says `text`."""

    async def run(code, *overrides, text="42", stopped=True):
        project.write_code(code)
        sources = await open_sources(project.load(*overrides), files)
        source = sources.train["letters"]
        env = source.env
        tokens = files.tokenizer.encode(text)
        if stopped:
            tokens.append(END)

        async def policy(episode, turn, observation, stop, max_tokens):
            return Completion(tokens, [-1.0] * len(tokens), [1] * len(tokens), "stop" if stopped else "length")

        async with env.running():
            with only_the_cause():
                builder = env.builder(0, source.row_json(0), held_out=False)
                group, _ = await play_group(builder, policy, Budget(env.sampling, files.context))
        return shaped(group, env.settings, env.sampling.max_tokens)

    return run


@pytest.mark.parametrize("keyword", ["def", "async def"])
async def test_function_gets_what_it_names_and_its_options(play, keyword):
    code = f"""
{keyword} reward(problem, truncated, reasoning, completion, bonus: float = 0):
    assert (problem.pop("n"), truncated, reasoning, completion) == (0, True, "hm", "42")
    return bonus
"""
    group = await play(code, "env.letters.bonus=2.5", text="<think>hm</think>42", stopped=False)
    assert group.get_total_rewards() == [2.5] * 4


@pytest.mark.parametrize("keyword", ["def", "async def"])
async def test_column_is_found_as_its_header_has_it(play, project, keyword):
    (project.folder / "rows.csv").write_text("Question,Best Answer\nWhy?,7\n")
    code = f"""
{keyword} reward(completion, problem):
    assert "Best Answer" in problem and "Worst" not in problem and problem.get("Worst", 1) == 1
    return problem["Best Answer"] + problem.get("Best Answer", 0) + problem["best answer"]
"""
    group = await play(code, "env.letters.data=rows.csv")
    assert group.get_total_rewards() == [21] * 4


@pytest.mark.parametrize("follow", ["false", "true"])
@pytest.mark.parametrize(("text_cells", "version"), [("false", 1.1), ("true", "1.10")])
async def test_cells_stay_text_if_asked(project, files, follow, text_cells, version):
    (project.folder / "rows.csv").write_text("question,version\nWhich?,1.10\n")
    keys = env_keys("data=rows.csv", f"follow={follow}", f"text_cells={text_cells}")
    sources = await open_sources(project.load(*keys), files)
    problems = sources.train["letters"].problems
    assert [problems.row(index)["version"] for index in problems.indices] == [version]


async def test_parameter_named_as_a_field_is_not_silently_left_at_its_default(play, caplog):
    await play("def reward(completion, n=0, bonus=0): return n", "env.letters.n=1")
    assert "keeps its default" not in caplog.text
    await play("def reward(completion, n=0, bonus=0): return n")
    assert re.findall(r'"(\w+)" is an option, and keeps its default', caplog.text) == ["n"]
    with pytest.raises(UserError, match=r'read problem\["n"\]'):
        await play("def reward(completion, n): return n")


CHAT = """
from asyncrl import ChatEnv, ChatStep
class reward(ChatEnv):
    def __init__(self):
        self.turns = 0
    async def respond(self, reply):
        self.turns += 1
        return ChatStep(0.5, None if self.turns == LAST else f"Not {reply.text}.")
"""


async def test_chat_sums_its_turns_rewards_and_keeps_its_history(play, files):
    group = await play(CHAT.replace("LAST", "3"))
    assert group.get_total_rewards() == [1.5] * 4
    last_prompt = group.trajectories_G[0].transitions[2].ob
    assert files.tokenizer.decode(last_prompt.to_ints()).count("Not 42.") == 2


async def test_endless_chat_ends_when_the_context_is_full(play):
    group = await play(CHAT.replace("LAST", "0"))
    episode = group.trajectories_G[0]
    assert episode.transitions[-1].episode_done
    assert episode.out_of_budget


PLAYERS = """
import asyncio, pathlib
from asyncrl import Env, EnvGroupBuilder, ModelInput, StepResult
class Player(Env):
    def __init__(self, moved, first):
        self.moved = moved
        self.first = first
    async def initial_observation(self):
        if not self.first:
            await self.moved.wait()
        return ModelInput.from_ints([5, 6]), []
    async def step(self, action, *, extra):
        MOVE
        return StepResult(1.0, True)
class reward(EnvGroupBuilder):
    async def make_envs(self):
        moved = asyncio.Event()
        return [Player(moved, False), Player(moved, True)]
    async def compute_group_rewards(self, trajectories, envs):
        return [(10.0 if env.first else 0.0, {}) for env in envs]
    async def cleanup(self):
        pathlib.Path(__file__).with_name("cleaned").touch()
"""


async def test_players_run_together_and_group_rewards_add_to_step_rewards(play):
    group = await play(PLAYERS.replace("MOVE", "self.moved.set()"))
    assert group.get_total_rewards() == [1.0, 11.0]


async def test_players_failure_frees_the_one_that_waits_and_cleans_up(play, project):
    with pytest.raises(ZeroDivisionError):
        await play(PLAYERS.replace("MOVE", "1 / 0"))
    assert (project.folder / "cleaned").exists()


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize("error", ["SystemExit", "StopIteration", "asyncio.CancelledError"])
async def test_exception_that_asyncio_treats_specially_is_an_ordinary_failure(play, keyword, error):
    with pytest.raises((RuntimeError, UserError), match=error.removeprefix("asyncio.")):
        await play(f"import asyncio\n{keyword} reward(completion): raise {error}")


@pytest.mark.parametrize("value", ["float('nan')", "float('inf')", "None", "'1.0'", "[1, 2]", "10**400"])
async def test_reward_that_is_no_finite_number_is_an_error_not_a_zero(play, value):
    with pytest.raises(UserError, match="finite"):
        await play(f"def reward(completion): return {value}")


@pytest.mark.parametrize(
    ("code", "overrides", "named"),
    [
        ("def rewards(completion): ...", [], '"rewards"'),
        ("def reward(text, row): ...", [], "(text, row)"),
        ("def reward(completion, scale=1): ...", ["env.letters.scal=2"], '"scale"'),
        ("def reward(completion, scale: int = 1): ...", ["env.letters.scale=big"], "env.letters.scale"),
        ("def reward(completion, scale): ...", [], "env.letters.scale"),
        ("\nimport nothing_of_that_name", [], 'reward.py", line 2'),
        ("def reward(:", [], "SyntaxError"),
        ("class reward: ...", [], "env.letters.kind"),
        ("import asyncrl\nclass reward(asyncrl.ChatEnv): ...", [], "respond()"),
        (CHAT.replace("async ", ""), [], 'respond() with "async def"'),
        ("", ["env.letters.kind=maths"], '"math"'),
        ("", ["env.letters.kind=gone.py:reward"], "gone.py"),
        ("", ["env.letters.kind=no_such.module:reward"], 'no module "no_such.module"'),
        ("", ["env.letters.kind=math"], 'line 1: no "answer" field (found: prompt, n). Set env.letters.answer_field.'),
        ("", ["env.letters.kind=math", "env.letters.data=gone.jsonl"], "gone.jsonl: No such file"),
        ("", ["env.letters.kind=arithmetic"], "env.letters.data"),
    ],
)
async def test_fault_in_an_environment_is_named_before_anything_runs(project, files, code, overrides, named):
    project.write_code(code)
    with pytest.raises(UserError, match=re.escape(named)):
        await open_sources(project.load(*overrides), files)


async def test_math_reads_the_fields_that_it_is_told_to(play, project):
    project.write_rows([{"task": "6 x 7?", "key": {"solution": "6 x 7 = 42\n#### 42"}}])
    keys = env_keys("kind=math", "prompt_field=task", "answer_field=key.solution")
    right = await play("", *keys, text="It is 42.")
    hedged = await play("", *keys, text="42, or 43")
    assert right.get_total_rewards() == [1.0] * 4
    assert hedged.get_total_rewards() == [0.0] * 4


def unordered_terms(source):
    """Returns the terms of every sum in the source, with the smaller first, and checks each sum's answer."""
    pairs = set()
    for index in source.indices:
        row = source.problems.row(index)
        terms = [int(digits) for digits in re.findall(r"\d+", row["question"])]
        assert row["answer"] == sum(terms)
        pairs.add(tuple(sorted(terms)))
    return pairs


async def test_held_out_sums_are_trained_on_in_neither_order(project, files):
    sources = await open_sources(project.load("env.letters.kind=arithmetic", "env.letters.data="), files)
    held_out = unordered_terms(sources.held_out["letters"])
    assert len(held_out) == 200
    assert held_out.isdisjoint(unordered_terms(sources.train["letters"]))


@pytest.mark.parametrize(
    ("settings", "text", "stopped", "reward"),
    [
        ([], "42", False, 1),
        (["truncation=zero"], "42", False, 0),
        (["truncation=zero"], "42", True, 1),
        (["truncation=penalty"], "42", False, 0),
        (["truncation=penalty"], "42" + " " * 5, True, 1),
        (["truncation=penalty"], "42" + " " * 6, True, 0.5),
        (["rewards.length=0.5"], "42 ", True, 0.8),
        (["rewards.format=0.25", "rewards.correct=2"], "#### 42", True, 2.25),
        (["rewards.format=0.25"], "<think>#### 42</think>41", True, 0),
    ],
)
async def test_length_format_and_truncation_count_as_they_are_set_to(play, settings, text, stopped, reward):
    code = "async def reward(completion): return {'correct': '42' in completion, 'format': '####' in completion}"
    keys = env_keys("sampling.max_tokens=10", *settings)
    group = await play(code, *keys, text=text, stopped=stopped)
    assert group.get_total_rewards() == pytest.approx([reward] * 4)
