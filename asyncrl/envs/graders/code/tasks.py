"""What a row asks for, in the forms that data sets have, and the code that a reply gives."""

import ast
import builtins
import json
import math
import re
import sys
import textwrap
import warnings
from dataclasses import dataclass
from typing import Any

from asyncrl.data.rows import find_field, prompt_of
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Row

TEST_FIELDS = ("test_list", "test", "tests", "test_cases", "input_output", "private_tests", "public_tests")
_FENCED = re.compile(
    r"^([ \t]*)(?:```+|~~~+)[ \t]*(\w*)[^\n`]*\n(.*?)(?:(?:^\1 {0,3}|(?<=[^\s`]))(?:```+|~~~+)[ \t]*$|\Z)", re.S | re.M
)
_INPUT, _OUTPUT = ("input", "inputs", "stdin"), ("output", "outputs", "stdout", "expected_output", "expected")
# Tests that use these without importing them get the real ones, whatever the code defines.
_KNOWN = {"collections": "Counter OrderedDict defaultdict deque", "fractions": "Fraction", "decimal": "Decimal"}
_KNOWN |= {"math": "isclose", "copy": "deepcopy"}
_LIBRARIES = {"np": "numpy", "numpy": "numpy", "pd": "pandas", "pandas": "pandas", "pytest": "pytest", "torch": "torch"}


@dataclass(frozen=True)
class Asserts:
    """`given` is the code in the prompt, and `wanted` the names that the answer must define."""

    given: str
    imports: str
    tests: str
    wanted: list[str]
    shown: str | None


@dataclass(frozen=True)
class Cases:
    """Each an input, and the output that a whole program must print for it."""

    cases: list[tuple[str, str]]


def task_of(row: Row, field: str | None) -> Asserts | Cases:
    filled = {key: value for key, value in row.items() if value not in ([], {"input": [], "output": []})}
    tests = find_field(filled if filled.keys() & TEST_FIELDS else row, [field] if field else TEST_FIELDS, "tests_field")
    if isinstance(tests, str) and re.match(r'\s*(?:\{\s*"|\[\s*["{])', tests):
        try:
            tests = json.loads(tests)
        except ValueError as error:
            raise ProblemError(f"the tests are not valid JSON ({error}).") from None
    if isinstance(tests, str) or (isinstance(tests, list) and all(isinstance(test, str) for test in tests)):
        return _asserts(row, tests)
    return _cases(tests)


def task_prompt(row: Row, task: Asserts | Cases) -> list[Message]:
    *earlier, last = prompt_of(row)
    if isinstance(task, Cases):
        text = f"{last['content']}\n\nWrite a Python program that reads standard input and prints the answer."
    elif task.given:
        text = f"Complete this Python code.\n\n```python\n{last['content'].strip()}\n```"
    else:
        text = last["content"] + (f"\n\nYour Python code should pass this test:\n{task.shown}" if task.shown else "")
    return [*earlier, last | {"content": text}]


def code_in(reply: str, wanted: list[str]) -> tuple[str, bool]:
    """The last block that defines what is wanted, or else the last; and whether it was in a fence."""
    fences = _FENCED.findall(re.sub(r"(?<=[^\s`])[ \t]*(?=```py)", "\n", reply.replace("\r\n", "\n")))
    blocks = [
        (re.sub(f"(?m)^{indent}", "", code), bool(language))
        for indent, language, code in fences
        if re.fullmatch(r"(?:py\w*)?", language.lower()) and code.strip()
    ]
    if not blocks:
        return re.sub(r"(?s)^.*<answer>|</answer>.*", "", reply).partition("```")[0], False
    defines = re.compile(rf"^\s*(?:def|class) +(?:{'|'.join(wanted)})\b", re.MULTILINE)
    code = max(reversed(blocks), key=lambda block: (bool(defines.search(block[0])), block[1]))[0]
    imports = [text for text, _ in blocks if re.fullmatch(r"(?:(?:import|from) .*\n+)+", text) and code[0].strip()]
    return "".join([*imports, code]), True


def sources(code: str, task: Asserts) -> list[str]:
    """What is run, in turn. An answer may be the prompt's function written out again, or only its body."""
    first = next((line for line in code.splitlines() if line.strip()), "")
    if not task.given:
        return [textwrap.dedent(code)]
    if first[:1].isspace() and not re.match(rf"\s*(?:def +(?:{'|'.join(task.wanted)})\b)", first):
        return [f"{task.given}\n{code}"]
    return [task.given, textwrap.dedent(code)]


def _asserts(row: Row, tests: str | list[str]) -> Asserts:
    entry, prompt = row.get("entry_point"), row.get("prompt")
    source = tests if isinstance(tests, str) else "\n".join(test.strip() for test in tests)
    setup = "\n".join([*(row.get("test_imports") or []), row.get("test_setup_code") or ""])
    tree = _parse(f"{setup}\n{source}")
    if not any(isinstance(node, ast.Assert | ast.Raise) for node in ast.walk(tree)) and "assert" not in source:
        raise ProblemError("the tests assert nothing.")
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    if "check" in defined and not re.search(r"^check\(", source, re.MULTILINE):
        if not (isinstance(entry, str) and entry.strip()):
            raise ProblemError('the tests define check(), and there is no "entry_point" to call it on.')
        tree = _parse(f"{setup}\n{source}\ncheck({entry})")
    elif not any(
        not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom) for node in tree.body
    ):
        raise ProblemError("the tests are defined and never called. Write them as plain asserts, or as check().")
    given = ""
    if isinstance(entry, str) and isinstance(prompt, str) and re.search(rf"^def +{re.escape(entry)}\b", prompt, re.M):
        given = _as_code(prompt.rstrip())
    imports, wanted = _free_names(tree, _bound(_parse(given)) - {entry}, entry)
    return Asserts(given, imports, ast.unparse(tree), wanted, None if isinstance(tests, str) else tests[0].strip())


def _free_names(tree: ast.Module, given: set[str], entry: Any) -> tuple[str, list[str]]:
    """The answer supplies no built-in and no module, or it could redefine the `set` that a test compares with."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _bound(tree) - given
    called = {n.func.id for n in ast.walk(tree) if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)} & used
    known = {name: f"from {module} import {name}" for module, names in _KNOWN.items() for name in names.split()}
    known |= {name: f"import {name}" for name in (used - called - {entry}) & sys.stdlib_module_names}
    known |= {name: f"import {module} as {name}" for name, module in _LIBRARIES.items()}
    wanted = used - known.keys() - set(dir(builtins))
    if wanted - set(dir(math)):  # or else the function that is asked for is named like one of these
        known |= {name: f"from math import {name}" for name in wanted & set(dir(math))}
    wanted = (wanted - known.keys()) | ({entry} & used)
    if not wanted and len(called) != 1:  # a single one is a function that is named like a built-in
        raise ProblemError('cannot tell which function the tests call. Name it in an "entry_point" field.')
    return "\n".join(known[name] for name in sorted(used & known.keys() - wanted)), sorted(wanted or called)


def _bound(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.alias():
                names.add((node.asname or node.name).partition(".")[0])
    return names


def _as_code(prompt: str) -> str:
    for code in (prompt, f"{prompt}\n    pass"):
        try:
            _parse(code)
        except ProblemError:
            continue
        return code
    return ""


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise ProblemError(f"the tests are not valid Python: {error}.") from None


def _cases(tests: Any) -> Cases:
    try:
        if isinstance(tests, dict):
            if tests.get("fn_name"):
                raise ProblemError('tests with a "fn_name" are not read. Write them as asserts.')
            pairs = list(zip(*(_either(tests, *names) for names in (_INPUT, _OUTPUT)), strict=True))
        else:
            pairs = [(_either(case, *_INPUT), _either(case, *_OUTPUT)) for case in tests]
        cases = [(_text(given), _text(expected)) for given, expected in pairs]
    except (KeyError, TypeError, ValueError):
        raise ProblemError('the tests are neither asserts nor a list of {"input": ..., "output": ...}.') from None
    if not any(expected.strip() for _, expected in cases):
        raise ProblemError("no test expects any output, so a program that does nothing would pass.")
    return Cases(cases)


def _either(table: Any, *names: str) -> Any:
    return table[next((name for name in names if name in table), names[0])]


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | list):
        raise TypeError
    return "\n".join(map(_text, value)) if isinstance(value, list) else str(value)
