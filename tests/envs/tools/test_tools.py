import json
import re
import socket
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import Field

from asyncrl.algorithms.sequences import traces
from asyncrl.envs.tools.calculator import calculator
from asyncrl.envs.tools.python import python
from asyncrl.envs.tools.tool import Misuse, Tool
from asyncrl.runtime.errors import UserError
from tests.envs.scripted import by_episode, env_keys, play, table, texts


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def search(query: str, schema: list[int], order: Literal["new", "old"] = "new", *, problem, depth: int = 1):
    """Finds pages.

    Args:
        query: What to look for.
    """
    return {"query": query, "schema": schema, "order": order, "row": problem, "depth": depth}


def test_signature_and_docstring_become_the_schema():
    properties = {
        "query": {"type": "string", "description": "What to look for."},
        "schema": {"type": "array", "items": {"type": "integer"}},
        "order": {"type": "string", "enum": ["new", "old"], "default": "new"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["query", "schema"]}
    assert Tool(search, {}).schema["function"] == {
        "name": "search",
        "description": "Finds pages.",
        "parameters": parameters,
    }


async def test_arguments_are_converted_and_the_model_cannot_give_what_stands_after_the_star():
    tool = Tool(search, {"problem": "ours", "other": 1})
    expected = {"query": "[1]", "schema": [2], "order": "new", "row": "ours", "depth": 1}
    assert json.loads(await tool({"query": "[1]", "schema": "[2]"})) == expected
    with pytest.raises(Misuse, match="depth"):
        await tool({"query": "", "schema": [], "depth": 9})


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("123*456", "56088"),
        ("2^10 - (1+1)", "1022"),
        ("0.1+0.2", "0.3"),
        ("round(10/3, 2)", "3.33"),
        ("sqrt(16) × -2", "-8"),
    ],
)
def test_calculator(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        "1/0",
        "__import__('os')",
        "(1).real",
        "'a'*9",
        "",
        "-" * 999 + "1",
        "1e999",
        "round(5, -10**9)",
        "(-8)**.5",
        "1\0",
        "x",
    ],
)
async def test_calculator_answers_anything_else_with_an_error(expression):
    with pytest.raises(Misuse):
        await Tool(calculator, {})({"expression": expression})


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("print('a')\n6 * 7", "a\n42"),
        ("x = 1", "It printed nothing."),
        ("print(1)\n1 / 0", r'1\n  File "main.py", line 2.*ZeroDivisionError: division by zero'),
        ("def f(:", ".*SyntaxError.*"),
        ("print(1)\nwhile True: pass", "1\n\nIt was stopped after 1 s."),
        ("print('x' * 10**6)", r"x{2000}\n\[...\]\nx{2000}"),
        ("import os; os._exit(3)", "\nIt ended with status 3."),
    ],
)
async def test_python_gives_what_a_prompt_would_show(code, output):
    assert re.fullmatch(output, await python(code, time_limit=1), re.DOTALL)


async def test_python_reaches_no_file_and_no_server(tmp_path):
    (tmp_path / "mine").write_text("secret")
    assert "FileNotFoundError" in await python(f"open({str(tmp_path / 'mine')!r}).read()")
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "Error" in await python(f"import socket; socket.create_connection({server.getsockname()})")


TOOLS = """
def reward(completion, truncated):
    return {"correct": completion == "5", "cut": 0 * truncated}
def add(a: int, b: int, *, problem, padding: int = 0):
    if a < 0:
        raise ValueError("only positive numbers")
    return f"{a + b + problem['n']}" + " " * padding
def broken(a: int):
    raise ConnectionError("the service is down")
"""
ADD = call("add", a=2, b=3)


@pytest.fixture
def tooled(roomy):
    roomy.write_code(TOOLS)
    return lambda scripts, *keys: play(
        roomy, by_episode(*scripts), f"group_size={len(scripts)}", *env_keys('tools=["reward.py:add"]', *keys)
    )


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<tool_call>{add: 2}</tool_call>", "not valid JSON"),
        ('<tool_call>{"arguments": {}}</tool_call>', 'no "name"'),
        (call("sum", a=1), 'no tool "sum". There are: add'),
        (call("\ud800"), 'no tool "?"'),
        (call("add", a=2), "b: Field required"),
        (call("add", a="two", b=3), "a: Input should be a valid integer"),
        (call("add", a=-2, b=3), "only positive numbers"),
    ],
)
async def test_malformed_call_is_answered_and_the_episode_goes_on(tooled, files, reply, answer):
    group = await tooled([[reply, ADD, "5"], ["4"]])
    assert table(group) == [("", 1, 0.5), ("", 0, -0.5)]
    assert answer in texts(group, files)[1].rpartition("<tool_response>Error: ")[2]
    assert [(each.metrics["tool_calls"], each.metrics["tool_errors"]) for each in group.episodes] == [(2, 1), (0, 0)]


async def test_tool_that_breaks_fails_the_attempt_and_is_not_learnt_from(tooled):
    with pytest.raises(ConnectionError):
        await tooled([[call("broken", a=1), "5"]] * 2, 'tools=["reward.py:broken"]')


async def test_tools_output_is_neither_trained_on_nor_counted(tooled, files):
    short, long = [await tooled([[ADD, "5"], ["4"]], f"padding={n}", "rewards.length=1") for n in (10, 100)]
    assert table(short) == table(long)
    assert long.turns[1].length - short.turns[1].length == 90
    for group in (short, long):
        inputs = traces(group, [1, 1])[0].datum.loss_fn_inputs
        assert files.tokenizer.decode(inputs["target_tokens"][inputs["mask"] > 0]) == f"{ADD}<|im_end|>5<|im_end|>"


@pytest.mark.parametrize(
    ("budget", "lengths"),
    [("max_turns=2", [70, 70]), ("episode_tokens=140", [70, 70]), ("episode_tokens=160", [70, 70, 20])],
)
async def test_episode_that_spends_its_budget_on_calls_is_graded_as_unanswered(tooled, budget, lengths):
    group = await tooled([[ADD] * 9, [ADD, "5"]], f"sampling.{budget}")
    spent, done = group.episodes
    assert [len(turn.tokens) for turn in spent.turns] == lengths
    assert (spent.out_of_budget, spent.metrics["correct"], done.out_of_budget, done.reward) == (True, 0, False, 1)


async def test_episode_out_of_budget_can_be_excluded(tooled):
    group = await tooled([[ADD] * 9, ["5"], ["4"]], "sampling.max_turns=2", "truncation=exclude")
    assert table(group) == [("", 0, 0), ("", 1, 0.5), ("", 0, -0.5)]


@pytest.mark.parametrize(
    ("code", "keys", "message"),
    [
        ("", ['tools=["calculater"]'], 'Did you mean "calculator"?'),
        ("", ['tools=["calculator", "calculator"]'], "two tools have the same name"),
        ("def f(x): ...", ['tools=["reward.py:f"]'], 'does not say what "x" is'),
        ("def f(x: type(iter([]))): ...", ['tools=["reward.py:f"]'], "JSON cannot hold"),
        ("def f(*, depth: int): ...", ['tools=["reward.py:f"]'], "env.letters.depth is not set"),
        ("", ['tools=["python"]', "time_limit=0"], "greater than 0"),
        ("", ['tools=["python"]', "kind=tictactoe"], "tools is for a reward function or a ChatEnv"),
    ],
)
async def test_fault_in_a_tool_is_named_before_anything_runs(roomy, code, keys, message):
    roomy.write_code(f"{TOOLS}\n{code}")
    with pytest.raises(UserError, match=re.escape(message)):
        await play(roomy, None, *env_keys(*keys))


async def test_guessing_pays_less_for_each_miss(roomy, files):
    roomy.write_rows([{"secret": 6}])
    scripts = ["6"], ["4", "hm", "I say 7, no: 6"], ["8", "7", "5", "1"]
    group = await play(roomy, by_episode(*scripts), "group_size=3", *env_keys("kind=guess", "highest=8"))
    assert [each.reward for each in group.episodes] == [1, 0.75, 0]
    assert re.findall(r"Higher|Lower", texts(group, files)[-1]) == ["Lower", "Lower", "Higher"]


async def test_guesser_that_runs_out_of_turns_counts_as_wrong(roomy):
    roomy.write_rows([{"Secret": 6.0}])
    group = await play(roomy, by_episode("6", "12"), "group_size=2", *env_keys("kind=guess", "sampling.max_turns=2"))
    assert [each.metrics["correct"] for each in group.episodes] == [1, 0]


async def test_pydantics_own_defaults_and_results_work_and_nan_is_no_number():
    @dataclass
    class Found:
        pages: int

    def find(share: float = 0.5, n: int = Field(5, description="How many.")):
        return [Found(n)]

    tool = Tool(find, {})
    assert tool.schema["function"]["parameters"]["properties"]["n"]["description"] == "How many."
    assert await tool({}) == '[{"pages": 5}]'
    with pytest.raises(Misuse, match="finite"):
        await tool({"share": "NaN"})


async def test_services_error_page_is_not_taken_for_the_models_fault():
    def fetch():
        return json.loads("<html>502</html>")

    with pytest.raises(json.JSONDecodeError):
        await Tool(fetch, {})({})


async def test_tools_that_a_chat_sets_as_it_starts_are_offered(roomy):
    roomy.write_code(f"""{TOOLS}
import asyncrl
class reward(asyncrl.ChatEnv):
    async def start(self):
        self.tools = [add]
        return "2 + 3?"
    async def respond(self, reply):
        return asyncrl.ChatStep(reply.text == "5")
""")
    assert (await play(roomy, lambda episode, turn, _: [ADD, "5"][turn])).episodes[0].reward == 1


async def test_program_that_has_no_fault_is_no_problem(roomy):
    roomy.write_rows([FAULT | {"buggy_code": "def double(x): return 2 * x"}])
    with pytest.raises(UserError, match="passes the tests as it is"):
        await play(roomy, lambda *_: "Done.", *env_keys("kind=debug"))


FAULT = {
    "prompt": "double(x) doubles it.",
    "buggy_code": "def double(x):\n    return x + 2",
    "tests": ["assert double(2) == 4", "assert double(3) == 6"],
    "hidden": ["assert double(5) == 10"],
}


async def test_debugging_is_graded_on_the_program_as_it_was_left(roomy, files):
    roomy.write_rows([FAULT])
    test = call("run_tests")
    mended = [test, call("replace", old="+", new="*") + test, "Done."]
    fitted = [call("write", code="double = {2: 4, 3: 6}.get") + test, "Done."]
    broken = [call("replace", old="x", new="y"), call("write", code="def double(:") + test, "All tests pass."]
    silent = [call("replace", old="+", new="*")] + [test] * 2
    keys = env_keys("kind=debug", "hidden_tests_field=hidden", "sampling.max_turns=3")
    group = await play(roomy, by_episode(mended, fitted, broken, silent), *keys)
    assert table(group) == [("", 1, 0.5), ("", 0, -0.5), ("", 0, -0.5), ("", 1, 0.5)]
    shown = texts(group, files)
    assert "1 of 2 tests pass.\nassert double(3) == 6\nAssertionError" in shown[1]
    assert all("All 2 tests pass." in shown[turn] for turn in (2, 4))
    assert "stands 2 times" in shown[6]
    assert "SyntaxError" in shown[7]
    assert "double(5)" not in "".join(shown)
