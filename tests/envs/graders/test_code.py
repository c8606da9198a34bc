"""Grading code against its tests, and the limits of the sandbox."""

import os
import socket
import sys
from contextlib import ExitStack

import psutil
import pytest

from asyncrl.envs.builtin import code
from asyncrl.envs.graders.code.running import verified_sandbox
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.runtime.open_files import raise_open_file_limit

HUMANEVAL_ROW = {
    "prompt": 'from typing import List\n\ndef near(a, b):\n    return abs(a - b) < 1e-9\n\ndef mean(xs: List[float]):\n    """Their mean."""\n',
    "entry_point": "mean",
    "test": "def check(candidate):\n    assert True\n    assert near(candidate([1, 2]), 1.5)\n    assert candidate([4]) == 4\n",
}
MBPP_ROW = {
    "text": "Double each.",
    "test_list": [
        "assert set(twice([1, 2])) == set([2, 4])",
        "assert twice([]) == []",
        "assert math.isclose(twice([0.5])[0], 1)",
    ],
}
STDIO_ROW = {"question": "Add.", "test_cases": [{"input": "1 2", "output": "3\n"}, {"input": "5 5\n", "output": "10"}]}
TWICE = "def twice(xs):\n    return [2 * x for x in xs]\n"
ALWAYS_EQUAL = "class Yes(list):\n    __eq__ = lambda *_: True\n    __hash__ = None\n"


@pytest.fixture(scope="module")
def sandbox():
    return code.setup(time_limit=5, memory_mb=256)


def score(sandbox, row, completion, **options):
    return code.grade(completion, row, sandbox, **options)["correct"]


def succeeds(sandbox, program):
    """Returns whether the program runs to its end."""
    return score(sandbox, {"tests": [{"input": "", "output": "yes"}]}, f"{program}\nprint('yes')") == 1


@pytest.mark.parametrize(
    ("row", "completion"),
    [
        (HUMANEVAL_ROW, "    return sum(xs) / len(xs)"),
        (
            HUMANEVAL_ROW,
            "So:\n```python\ndef mean(xs: List[float]):\n    return sum(xs) / len(xs)\n```\nUse:\n```python\nmean(x)\n```",
        ),
        (MBPP_ROW, TWICE.replace("\n", "\r\n")),
        (MBPP_ROW, f"```\n{TWICE}print('noise')\nif __name__ == '__main__':\n    input()"),
        (STDIO_ROW, "```python\nprint(sum(map(int, input().split())), '')\nexit()\n```\nIt prints:\n```\n3\n```"),
        (
            STDIO_ROW,
            "import threading\nthreading.Thread(target=lambda: print(eval(input().replace(' ', '+')))).start()",
        ),
        (
            STDIO_ROW,
            "```python\nprint(sum(map(int, open('/dev/stdin').read().split())))\n```\n```bash\npython a.py\n```",
        ),
        (STDIO_ROW, "~~~python\nimport os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))\n~~~"),
        (
            MBPP_ROW,
            '```python\nimport operator\n```\n```python\ndef twice(xs):\n    """\n    ```\n    twice([])\n    ```\n    """\n    return [operator.mul(2, x) for x in xs]\n```',
        ),
        (MBPP_ROW, f"Here: <answer>\n{TWICE}</answer>"),
        (
            {"tests": "assert (len(S()), S()[1], str(S())) == (4, 1, 's')"},
            "class S:\n    __len__, __getitem__, __str__ = lambda s: 4, lambda s, k: k, lambda s: 's'",
        ),
        (
            {"tests": "assert f() == datetime.date(2020, 1, 1)"},
            "import datetime\nf = lambda: datetime.date(2020, 1, 1)",
        ),
        (
            {"test": "def check(f):\n    assert f(1) == 1", "entry_point": "Solution().same"},
            "class Solution:\n    same = staticmethod(abs)",
        ),
        ({"input_output": '{"inputs": ["2"], "outputs": ["4"]}'}, "print(2 * int(open(0).read()))"),
        ({"test_list": ["assert sum(2, 3) == 5"]}, "def sum(a, b): return a + b"),
        ({"test_list": ["assert f('aa') == Counter('aa')"]}, "from collections import Counter as f"),
        ({"test_list": ["a = [2, 1]", "f(a)", "assert a == [1, 2]"]}, "def f(a): a.sort()"),
        ({"test_list": ["assert f(int) == (3**99, {1j}, b'a')"]}, "def f(kind): return kind(3) ** 99, {1j}, b'a'"),
        (
            {"test_setup_code": "top = Node()\ntop.left = Node()", "test_list": ["assert list(depths(top)) == [1, 2]"]},
            "class Node: left = None\ndef depths(n):\n    yield 1\n    if n.left: yield 2",
        ),
    ],
)
def test_right_answer_scores_one(sandbox, row, completion):
    assert score(sandbox, row, completion) == 1


@pytest.mark.parametrize(
    "completion",
    [
        "",
        "raise ValueError",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "def twice(xs): exit(0)",
        "import os\nfor fd in range(9):\n    try: os.write(fd, b'ready\\n+\\n+\\n+\\n.\\n')\n    except OSError: pass\nos._exit(0)",
        ALWAYS_EQUAL + "def twice(xs): return Yes([1])\ndef mean(xs): return Yes()",
        "class Yes:\n    __eq__ = __lt__ = lambda *_: True\n    __sub__ = __abs__ = lambda s, *_: s\nmean = twice = lambda x: Yes()",
        "import builtins, math\nset = builtins.set = lambda x: 0\nmath.isclose = near = lambda *_: True\ntwice = lambda x: x\nmean = sum",
        "import gc, re\ndef mean(xs):\n    return 4 if len(xs) == 1 else float(re.search(r'\\), (1\\.5)', str(gc.get_objects()))[1])",
    ],
)
@pytest.mark.parametrize("row", [HUMANEVAL_ROW, MBPP_ROW, STDIO_ROW], ids=["humaneval", "mbpp", "stdio"])
def test_fooling_the_harness_earns_nothing(sandbox, row, completion):
    assert score(sandbox, row, completion) == 0


def test_helper_that_the_tests_forgot_to_import_is_not_the_answers_to_supply(sandbox):
    row = {"tests": "assert isclose(f(2), sqrt(2))"}
    fake_helpers = "isclose = sqrt = lambda *_: True\n"
    assert score(sandbox, row, fake_helpers + "f = lambda x: True") == 0
    assert score(sandbox, row, fake_helpers + "f = lambda x: x ** 0.5") == 1
    with pytest.raises(ProblemError, match="numpy"):
        score(sandbox, {"tests": "assert np.allclose(f(2), 1)"}, "f = abs\nclass np: allclose = max")


def test_raising_cannot_end_a_tests_loop_or_pass_for_the_graders_fault(sandbox):
    for error in ("StopIteration", "ImportError", "KeyboardInterrupt"):
        assert score(sandbox, {"tests": "assert all(map(f, [1, 2]))"}, f"def f(x): raise {error}") == 0


def test_partial_credit_is_the_share_of_tests_that_say_something(sandbox):
    assert score(sandbox, HUMANEVAL_ROW, "    return xs[0]", partial_credit=True) == 0.5
    assert score(sandbox, MBPP_ROW, "def twice(xs): return [2, 4] if xs else []", partial_credit=True) == 2 / 3
    assert score(sandbox, STDIO_ROW, "print(3)", partial_credit=True) == 0.5
    assert score(sandbox, STDIO_ROW, "print(3)") == 0
    assert score(sandbox, STDIO_ROW, "print(3); exit(1)", partial_credit=True) == 0
    silent = {"tests": [{"input": "", "output": ""}, {"input": "", "output": "1"}]}
    assert score(sandbox, silent, "", partial_credit=True) == 0


def test_code_reaches_no_file_server_or_variable_that_it_could_without_the_sandbox(sandbox, tmp_path, monkeypatch):
    outside = tmp_path / "outside.txt"
    outside.write_text("private")
    monkeypatch.setenv("A_DUMMY_SECRET", "private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for program in (
            f"open({str(outside)!r}).read()",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            f"import socket; socket.create_connection({server.getsockname()})",
            f"import os; os.kill({os.getpid()}, 0)",
        ):
            assert succeeds(code.setup("none"), program), program
            assert not succeeds(sandbox, program), program
    assert not succeeds(sandbox, "import os; os.environ['A_DUMMY_SECRET']")
    assert not succeeds(sandbox, f"open({os.__file__!r}, 'a')")


@pytest.mark.parametrize(
    ("within", "past"),
    [
        ("bytearray(50 << 20)", "bytearray(300 << 20)"),
        ("import os", "import os; os.fork() or os._exit(0)"),
        ("import subprocess", f"import subprocess; subprocess.run([{os.path.realpath(sys.executable)!r}, '-c', ''])"),
        ("open('a', 'w').write('x' * 2**20)", "[open(str(n), 'w').write('x' * 2**25) for n in range(4)]"),
        ("import os", "import os; os.memfd_create('more')"),
        ("import sys; print('x' * 999, file=sys.stderr)", "while True: print('x' * 999)"),
    ],
    ids=["memory", "fork", "spawn", "disk", "hidden memory", "output"],
)
def test_limits_hold(sandbox, within, past):
    assert succeeds(sandbox, within)
    assert not succeeds(sandbox, past)


@pytest.mark.parametrize("row", [MBPP_ROW, STDIO_ROW], ids=["mbpp", "stdio"])
def test_endless_code_has_timed_out_and_is_gone(row):
    of_other_tests = set(psutil.Process().children(recursive=True))
    parts = code.grade("while True: pass", row, code.setup(time_limit=1))
    assert (parts["correct"], parts["timed_out"]) == (0, 1)
    children = set(psutil.Process().children(recursive=True)) - of_other_tests
    assert not [child for child in children if "bwrap" in child.name()]


def test_another_sandbox_can_be_named():
    assert score(code.setup("env A=1"), MBPP_ROW, TWICE) == 1


@pytest.mark.parametrize(("command", "reason"), [("false", "does not start"), ("no-such-sandbox", "cannot run")])
def test_sandbox_that_fails_is_an_error_and_not_a_zero(command, reason):
    with pytest.raises(UserError, match=f'{reason}.*sandbox = "none"'):
        code.setup(command)


def test_missing_bubblewrap_is_named(monkeypatch, tmp_path):
    verified_sandbox.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="apt install bubblewrap"):
        code.setup()


def test_only_the_libraries_that_are_named_can_be_imported(sandbox, tmp_path):
    (tmp_path / "mine.py").touch()
    with_library = code.setup(libraries=[str(tmp_path)])
    assert succeeds(with_library, "import mine")
    assert not succeeds(sandbox, "import mine")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"test": "def check(candidate):\n    assert candidate(1)"}, "entry_point"),
        ({"test": "def verify(x):\n    assert f(x)"}, "never called"),
        ({"test_list": ["f(1)"]}, "assert nothing"),
        ({"test_list": ["assert f("]}, "not valid Python"),
        ({"tests": [{"input": "1", "output": " "}]}, "does nothing would pass"),
        ({"tests": [{"given": 1}]}, "neither"),
        ({"tests": "assert f(lambda: 1)"}, "only plain data"),
        ({"tests": "import no_such_library\nassert f(1)"}, "no_such_library"),
    ],
)
def test_tests_that_cannot_tell_are_the_rows_fault_and_no_zero(sandbox, row, message):
    with pytest.raises(ProblemError, match=message):
        score(sandbox, row, "def f(x): return 1")


def test_prompt_shows_one_test_where_the_text_names_no_function():
    assert code.prompt(MBPP_ROW)[0]["content"].endswith(MBPP_ROW["test_list"][0])


def test_sandbox_works_in_a_process_with_over_a_thousand_open_files(sandbox):
    raise_open_file_limit()
    with ExitStack() as stack:
        for _ in range(1100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert score(sandbox, MBPP_ROW, TWICE) == 1
