"""The built-in tool `calculator`. It walks the expression's tree, and runs no code."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

_LONGEST, _MOST_BITS = 1000, 4096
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
_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "round": round, "min": min, "max": max}
_FUNCTIONS |= {
    name: getattr(math, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "floor", "ceil", "gcd")
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression."""
    if len(expression) > _LONGEST:
        raise ValueError("the expression is too long.")
    text = expression.strip().replace("^", "**").replace("×", "*").replace("÷", "/")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval")
        value = _value(tree.body)
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"write numbers with + - * / // % ^, brackets, and {', '.join(_FUNCTIONS)}.") from None
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _value(node: ast.expr) -> int | float:
    value: Any = None
    match node:
        case ast.Constant(value=constant):
            value = constant
        case ast.Name(id=name):
            value = _CONSTANTS.get(name)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            a, b = _value(left), _value(right)
            if isinstance(op, ast.Pow) and abs(a) > 1 and b * math.log2(abs(a)) > _MOST_BITS:
                raise OverflowError("the result is too large.")
            value = _OPERATORS[type(op)](a, b)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            values = list(map(_value, arguments))
            if name == "round" and any(abs(digits) > 100 for digits in values[1:]):
                raise OverflowError("that is too many digits.")
            value = _FUNCTIONS[name](*values)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError
    if not abs(value) < 1 << _MOST_BITS:
        raise OverflowError("the result is too large.")
    return value
