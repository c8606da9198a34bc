"""Parses tool calls that are written in Python, such as [add(a=2, b=3)]. Nothing is evaluated."""

import ast
import json
import re
from typing import Any

# A string, or an escape outside one. Otherwise each escaped quote of an unclosed string would start another search.
_STRING = re.compile(r"""(\"{3}|'{3}|["'])(?:\\.|[^\\])*?\1|\\.""", re.DOTALL)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def parse_python_calls(text: str) -> list[tuple[str, dict[str, Any]]]:
    """Returns the name and arguments of each call in a list, or on a line of its own. Raises `ValueError` if not."""
    try:
        module = ast.parse(_STRING.sub(_with_line_breaks_escaped, text.strip()))
        nodes: list[ast.AST] = []
        for statement in module.body:
            node = statement.value if isinstance(statement, ast.Expr) else statement
            nodes += node.elts if isinstance(node, ast.List | ast.Tuple) else [node]
        return [_name_and_arguments(node) for node in nodes]
    except SyntaxError as error:
        raise ValueError(error.msg) from None
    except (RecursionError, MemoryError):  # Python's parser raises either for deep nesting.
        raise ValueError("it is nested too deeply") from None


def _with_line_breaks_escaped(string: re.Match[str]) -> str:
    """Models put raw line breaks inside strings, which Python allows only in triple quotes."""
    return string[0].replace("\n", "\\n") if string[1] in ("'", '"') else string[0]


def _name_and_arguments(node: ast.AST) -> tuple[str, dict[str, Any]]:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute)):
        raise ValueError("it names no tool")
    if node.args or any(keyword.arg is None for keyword in node.keywords):
        raise ValueError("an argument has no name")
    return ast.unparse(node.func), {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords}


def _literal(node: ast.expr) -> Any:
    """Returns a literal's value, as JSON would hold it."""
    try:
        value = ast.literal_eval(_JsonConstants().visit(node))
        return json.loads(json.dumps(value))
    except (ValueError, TypeError, OverflowError):
        raise ValueError("a value is not a number, string, list, dict, True, False or None") from None


class _JsonConstants(ast.NodeTransformer):
    """Reads true, false and null, which several chat templates write inside Python calls."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
