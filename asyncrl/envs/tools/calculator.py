"""The built-in tool `calculator`. It evaluates the expression's syntax tree itself, and runs no code."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

_MAX_EXPRESSION_LENGTH = 1000
_MAX_BITS = 4096  # Of any intermediate result.
_MAX_ROUND_DIGITS = 100
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "round": round,
    "min": min,
    "max": max,
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "sin": math.sin,
    "cos": math.cos,
    "tan": math.tan,
    "floor": math.floor,
    "ceil": math.ceil,
    "gcd": math.gcd,
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


# The model reads this function's docstring and its error messages, so they are part of the prompt.
def calculator(expression: str) -> str:
    """Works out an arithmetic expression."""
    if len(expression) > _MAX_EXPRESSION_LENGTH:
        raise ValueError("the expression is too long.")
    source = expression.strip().replace("^", "**").replace("×", "*").replace("÷", "/")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval")
        value = _evaluate(tree.body)
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"write numbers with + - * / // % ^, brackets, and {', '.join(_FUNCTIONS)}.") from None
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _evaluate(node: ast.expr) -> int | float:
    """Returns a node's value. Raises `TypeError` for anything but a real number, and `OverflowError` for a huge one."""
    value: Any = None
    match node:
        case ast.Constant(value=constant):
            value = constant
        case ast.Name(id=name):
            value = _CONSTANTS.get(name)
        case ast.UnaryOp(op=op) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(node.operand))
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            left = _evaluate(node.left)
            right = _evaluate(node.right)
            # A huge power is refused beforehand, because computing it would take too long.
            if isinstance(op, ast.Pow) and abs(left) > 1 and right * math.log2(abs(left)) > _MAX_BITS:
                raise OverflowError("the result is too large.")
            value = _OPERATORS[type(op)](left, right)
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _FUNCTIONS:
            arguments = list(map(_evaluate, node.args))
            if name == "round" and any(abs(digits) > _MAX_ROUND_DIGITS for digits in arguments[1:]):
                raise OverflowError("that is too many digits.")
            value = _FUNCTIONS[name](*arguments)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError
    if not abs(value) < 1 << _MAX_BITS:  # This also refuses NaN.
        raise OverflowError("the result is too large.")
    return value
