"""Reads a coding task from a row, in the formats of HumanEval, MBPP and programming contests."""

import ast
import builtins
import json
import math
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncrl.data.rows import find_field, prompt_of
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Row

_TEST_FIELDS = ("test_list", "test", "tests", "test_cases", "input_output", "private_tests", "public_tests")
_INPUT_KEYS = ("input", "inputs", "stdin")
_OUTPUT_KEYS = ("output", "outputs", "stdout", "expected_output", "expected")
_NO_TESTS: tuple[Any, ...] = ([], {"input": [], "output": []})
# The start of a JSON object, or of a JSON list of strings or objects.
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*["{])')
# An unindented call of check().
_CHECK_CALL = re.compile(r"^check\(", re.MULTILINE)

# Tests that use these names without importing them get the real ones, whatever the solution defines.
_COMMON_HELPERS = {
    "Counter": "from collections import Counter",
    "OrderedDict": "from collections import OrderedDict",
    "defaultdict": "from collections import defaultdict",
    "deque": "from collections import deque",
    "Fraction": "from fractions import Fraction",
    "Decimal": "from decimal import Decimal",
    "isclose": "from math import isclose",
    "deepcopy": "from copy import deepcopy",
    "np": "import numpy as np",
    "numpy": "import numpy",
    "pd": "import pandas as pd",
    "pandas": "import pandas",
    "pytest": "import pytest",
    "torch": "import torch",
}


@dataclass(frozen=True)
class AssertTask:
    """A task whose tests are Python code that calls the solution's functions."""

    prompt_code: str  # The code that the prompt asks to have completed, if there is any.
    imports: str  # Those that the tests need and lack.
    tests: str
    wanted: list[str]  # The names that the solution must define.
    example_test: str | None  # The prompt shows it, so that the model knows the function's name.


@dataclass(frozen=True)
class StdioTask:
    """A task whose tests each give a whole program an input, and expect an output."""

    cases: list[tuple[str, str]]


CodeTask = AssertTask | StdioTask


def task_of(row: Row, tests_field: str | None) -> CodeTask:
    """Returns the row's task. Raises `ProblemError` if its tests could not tell a right solution from a wrong one."""
    # Some data sets have several fields for tests, of which only one is filled in each row.
    filled = {key: value for key, value in row.items() if value not in _NO_TESTS}
    fields = filled if filled.keys() & _TEST_FIELDS else row
    tests = find_field(fields, [tests_field] if tests_field else _TEST_FIELDS, "tests_field")
    if isinstance(tests, str) and _JSON_START.match(tests):
        try:
            tests = json.loads(tests)
        except ValueError as error:
            raise ProblemError(f"the tests are not valid JSON ({error}).") from None
    is_list_of_text = isinstance(tests, list) and all(isinstance(test, str) for test in tests)
    if isinstance(tests, str) or is_list_of_text:
        return _assert_task(row, tests)
    return _stdio_task(tests)


def task_prompt(row: Row, task: CodeTask) -> list[Message]:
    """Returns the row's prompt, with the instruction that this kind of task needs added to its last message."""
    *earlier, last = prompt_of(row)
    content = last["content"]
    if isinstance(task, StdioTask):
        content += "\n\nWrite a Python program that reads standard input and prints the answer."
    elif task.prompt_code:
        content = f"Complete this Python code.\n\n```python\n{content.strip()}\n```"
    elif task.example_test:
        content += f"\n\nYour Python code should pass this test:\n{task.example_test}"
    return [*earlier, last | {"content": content}]


def _assert_task(row: Row, tests: str | list[str]) -> AssertTask:
    entry_point = row.get("entry_point")
    source = tests if isinstance(tests, str) else "\n".join(test.strip() for test in tests)
    setup = "\n".join([*(row.get("test_imports") or []), row.get("test_setup_code") or ""])
    tree = _parse_tests(setup, source, entry_point)
    prompt_code = _prompt_code(row.get("prompt"), entry_point)
    defined_by_prompt = _bound_names(_parse(prompt_code)) - {entry_point}
    imports, required_names = _resolve_free_names(tree, defined_by_prompt, entry_point)
    example_test = None if isinstance(tests, str) else tests[0].strip()
    return AssertTask(prompt_code, imports, ast.unparse(tree), required_names, example_test)


def _parse_tests(setup: str, source: str, entry_point: Any) -> ast.Module:
    """Returns the tests' syntax tree. If they only define check(), as in HumanEval, a call of it is added."""
    tree = _parse(f"{setup}\n{source}")
    can_fail = any(isinstance(node, ast.Assert | ast.Raise) for node in ast.walk(tree))
    if not can_fail and "assert" not in source:
        raise ProblemError("the tests assert nothing.")
    defines_check = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    if defines_check and not _CHECK_CALL.search(source):
        if not (isinstance(entry_point, str) and entry_point.strip()):
            raise ProblemError('the tests define check(), and there is no "entry_point" to call it on.')
        return _parse(f"{setup}\n{source}\ncheck({entry_point})")
    if all(isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom) for node in tree.body):
        raise ProblemError("the tests are defined and never called. Write them as plain asserts, or as check().")
    return tree


def _prompt_code(prompt: Any, entry_point: Any) -> str:
    """Returns the prompt as valid Python if it is code that defines the entry point, and otherwise ""."""
    if not (isinstance(prompt, str) and isinstance(entry_point, str)):
        return ""
    if not re.search(rf"^def +{re.escape(entry_point)}\b", prompt, re.MULTILINE):
        return ""
    prompt = prompt.rstrip()
    for code in (prompt, f"{prompt}\n    pass"):  # A prompt that ends with a signature needs a body.
        try:
            _parse(code)
        except ProblemError:
            continue
        return code
    return ""


def _resolve_free_names(tree: ast.Module, defined_by_prompt: set[str], entry_point: Any) -> tuple[str, list[str]]:
    """Splits the names that the tests use and do not define into imports, and names that the solution must define.

    The solution supplies no built-in and no module, or it could redefine the `set` that a test compares with.
    """
    used = set()
    called = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name):
                used.add(name)
            case ast.Call(func=ast.Name(id=name)):
                called.add(name)
    free = used - _bound_names(tree) - defined_by_prompt
    called &= free

    imports = dict(_COMMON_HELPERS)
    for name in (free - called - {entry_point}) & sys.stdlib_module_names:
        imports[name] = f"import {name}"
    required = free - imports.keys() - set(dir(builtins))
    math_names = set(dir(math))
    if required - math_names:  # Otherwise the function that is asked for is named like one of math's.
        for name in required & math_names:
            imports[name] = f"from math import {name}"
        required -= math_names
    if entry_point in free:
        required.add(entry_point)
    if not required and len(called) != 1:  # If only one is called, the function asked for is named like a built-in.
        raise ProblemError('cannot tell which function the tests call. Name it in an "entry_point" field.')
    to_import = sorted((free & imports.keys()) - required)
    return "\n".join(imports[name] for name in to_import), sorted(required or called)


def _bound_names(tree: ast.Module) -> set[str]:
    """Returns every name that the code assigns, defines, imports or takes as a parameter, in any scope."""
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


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise ProblemError(f"the tests are not valid Python: {error}.") from None


def _stdio_task(tests: Any) -> StdioTask:
    """Reads a list of cases, or a dict that has a list of inputs and a list of outputs."""
    try:
        if isinstance(tests, dict):
            if tests.get("fn_name"):
                raise ProblemError('tests with a "fn_name" are not read. Write them as asserts.')
            pairs = list(zip(_first_key(tests, _INPUT_KEYS), _first_key(tests, _OUTPUT_KEYS), strict=True))
        else:
            pairs = [(_first_key(case, _INPUT_KEYS), _first_key(case, _OUTPUT_KEYS)) for case in tests]
        cases = [(_as_text(stdin), _as_text(expected)) for stdin, expected in pairs]
    except (KeyError, TypeError, ValueError):
        raise ProblemError('the tests are neither asserts nor a list of {"input": ..., "output": ...}.') from None
    if not any(expected.strip() for _, expected in cases):
        raise ProblemError("no test expects any output, so a program that does nothing would pass.")
    return StdioTask(cases)


def _first_key(table: Any, keys: Sequence[str]) -> Any:
    """Returns the value under the first of the keys that the table has."""
    for key in keys:
        if key in table:
            return table[key]
    raise KeyError(keys[0])


def _as_text(value: Any) -> str:
    """Returns an input or an output as text. A list has one item a line."""
    if isinstance(value, list):
        return "\n".join(_as_text(item) for item in value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise TypeError
    return str(value)
