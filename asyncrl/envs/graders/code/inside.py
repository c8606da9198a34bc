"""The program that runs inside a sandbox, in one of four roles. It has only the standard library, of any Python 3.9+.

It reads one line of JSON with its orders, limits itself, and says "ready". Until then, a failure is not the answer's.
"""

from __future__ import annotations

import builtins
import json
import os
import resource
import signal
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO, Any

CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
TYPES = CONTAINERS | {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, dict)}
TIMES = ("date", "time", "datetime")
SPELT = {"Fraction": "fractions", "Decimal": "decimal", "complex": "builtins"}  # made again from their text


class Untestable(BaseException):
    """The tests need what cannot be done."""


class Gone(BaseException):
    """The answer's process broke off. No test can catch this as an ordinary error."""


def encode(value: Any, other: Callable[[Any], int]) -> Any:
    """A subclass loses its own methods. What is not plain data is given a number by `other`."""
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**62 else ["int", hex(value)]
    if isinstance(value, dict):
        return ["dict", [[encode(key, other), encode(item, other)] for key, item in value.items()]]
    for name, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(item, other) for item in value]]
    name, module = type(value).__name__, type(value).__module__
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if SPELT.get(name) == module:
        return [name, str(value)]
    if module == "datetime" and name in TIMES:
        return [name, value.isoformat()]
    if (name, module) == ("deque", "collections"):
        return [name, [encode(item, other) for item in value]]
    if isinstance(value, type) and value in TYPES.values():
        return ["type", value.__name__]
    if isinstance(value, range):
        return [name, [value.start, value.stop, value.step]]
    if module == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), other)
    return ["object", other(value)]


def decode(data: Any, other: Callable[[int], Any]) -> Any:
    if data is None or isinstance(data, (bool, int, float, str)):
        return data
    kind, content = data
    if kind == "dict":
        return {decode(key, other): decode(item, other) for key, item in content}
    if kind in CONTAINERS or kind == "deque":
        return CONTAINERS.get(kind, __import__("collections").deque)(decode(item, other) for item in content)
    if kind in SPELT:
        return getattr(__import__(SPELT[kind]), kind)(str(content))
    if kind in TIMES:
        return getattr(__import__("datetime"), kind).fromisoformat(content)
    if kind in ("range", "type"):
        return range(*content) if kind == "range" else TYPES[content]
    return int(content, 16) if kind == "int" else bytes.fromhex(content) if kind == "bytes" else other(int(content))


def private_channel() -> tuple[IO[str], IO[str]]:
    """What the code prints or reads is not part of the conversation."""
    channel = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    return channel


def program(orders: dict[str, Any]) -> None:
    """A whole program, on the rest of standard input."""
    os.write(1, b"ready\n")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if orders["input_file"]:
        copy = os.open(orders["input_file"], os.O_RDWR | os.O_CREAT, 0o600)
        while data := os.read(0, 1 << 20):  # a file, as programs expect that ask for its size
            os.write(copy, data)
        os.lseek(os.dup2(copy, 0), 0, 0)
    module = sys.modules["__main__"] = type(sys)("__main__")
    exec(orders["sources"][0], vars(module))  # noqa: S102 (this is the sandbox)


def script(orders: dict[str, Any]) -> None:
    """A program whose errors, and the value of whose last expression, are printed as at Python's prompt."""
    import ast
    import linecache
    import traceback

    os.write(1, b"ready\n")
    os.dup2(1, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    source, module = orders["sources"][0], type(sys)("__main__")
    sys.modules["__main__"], linecache.cache["main.py"] = module, (0, None, source.splitlines(True), "main.py")
    try:
        body = ast.parse(source, "main.py").body
        last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), "main.py", "exec"), vars(module))  # noqa: S102 (this is the sandbox)
        if last:
            exec(compile(ast.Interactive(last), "main.py", "single"), vars(module))  # noqa: S102
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "main.py"]
        print(*traceback.format_list(frames[-5:]), *traceback.format_exception_only(type(error), error), sep="")


def answer(orders: dict[str, Any]) -> None:
    """The answer's code, which then does what it is asked with its functions and objects."""
    (requests, replies), module = private_channel(), type(sys)("solution")
    objects: list[Any] = [sys.modules.setdefault("solution", module)]
    replies.write("ready\n")
    try:
        for source in orders["sources"]:
            exec(source, vars(module))  # noqa: S102 (this is the sandbox)
    except Exception as error:  # it answers the first request, which is for one of its names
        requests.readline()
        replies.write(json.dumps(encode([[], f"{type(error).__name__}: {error}"[:200], []], id)) + "\n")
        return

    def keep(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    for request in requests:
        operation, arguments, keywords = decode(json.loads(request), objects.__getitem__)
        try:
            function = arguments[0] if operation == "call" else getattr(builtins, operation)
            result = function(*arguments[operation == "call" :], **keywords)
            changed = [each if isinstance(each, (list, dict, set)) else None for each in arguments]
            reply = encode([None, result, changed], keep)
        except Exception as error:
            reply = encode([[kind.__name__ for kind in type(error).__mro__], str(error)[:200], []], keep)
        replies.write(json.dumps(reply) + "\n")


def judge(orders: dict[str, Any]) -> None:
    """The tests. It writes "?" and a request for the answer, "+" or "-" for each test, and "." at the end.

    A failure is first put into words, after a "#".
    """
    (replies, out), is_gone = private_channel(), False

    def number_of(value: Any) -> int:
        if not isinstance(value, Remote):
            raise Untestable(f"a test passes a {type(value).__name__}, and only plain data can reach the code")
        return int(vars(value)["number"])

    def ask(operation: str, *arguments: Any, **keywords: Any) -> Any:
        nonlocal is_gone
        out.write("?" + json.dumps(encode([operation, arguments, keywords], number_of)) + "\n")
        try:
            raised, result, changed = decode(json.loads(replies.readline()), Remote)
            for ours, theirs in zip(arguments, changed):  # noqa: B905 (as if it had changed them in place)
                if type(ours) in (list, dict, set) and type(theirs) is type(ours):
                    ours.clear()
                    (ours.extend if isinstance(ours, list) else ours.update)(theirs)
            kinds = [getattr(builtins, name, None) for name in raised or []]
        except Exception:
            is_gone = True
            raise Gone from None
        if raised is None:
            return result
        # StopIteration would end a test's loop early, and the others would seem to be the tests' own fault.
        passed_on = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, OSError)
        raise next((k for k in kinds if isinstance(k, type) and issubclass(k, passed_on)), RuntimeError)(result)

    class Remote:
        """An object of the answer's. It is equal to nothing but itself."""

        def __init__(self, number: int) -> None:
            vars(self)["number"] = number

        def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
            return ask("call", self, *arguments, **keywords)

        def __getattr__(self, name: str) -> Any:
            return ask("getattr", self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            ask("setattr", self, name, value)

        def __iter__(self) -> Any:
            return iter(list(ask("list", self)))

        def __len__(self) -> int:
            return int(ask("len", self))

        def __getitem__(self, key: Any) -> Any:
            return self.__getattr__("__getitem__")(key)

        def __str__(self) -> str:
            return str(ask("str", self))

        def __bool__(self) -> bool:
            return ask("bool", self) is True

    def tell(test: str, error: BaseException | None) -> None:
        cause = "the program broke off" if is_gone else f"{type(error).__name__}: {error}"[:300].rstrip(": ")
        out.write("#" + json.dumps(f"{test}\n{cause}".strip()) + "\n")

    class Test:
        def __init__(self, source: str) -> None:
            self.source = source

        def __enter__(self) -> None:
            pass

        def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
            if kind and issubclass(kind, (Untestable, ImportError)):
                return False
            if kind or is_gone:
                tell(self.source, error)
            out.write("-\n" if kind or is_gone else "+\n")
            return bool(kind and issubclass(kind, Exception))

    scope: dict[str, Any] = {"__name__": "__main__", "__test__": Test}
    try:
        exec(orders["given"], scope)  # noqa: S102 (this is the sandbox)
    except Exception as error:
        out.write(f"!the code in the prompt fails: {error!r}\n")
        return
    out.write("ready\n")
    try:
        scope.update({name: getattr(Remote(0), name) for name in orders["wanted"]})
        exec(orders["tests"], scope)  # noqa: S102 (this is the sandbox)
    except (Untestable, ImportError) as error:
        out.write(f"!{error}\n")
    except (Exception, Gone) as error:
        tell("", error)
    else:
        out.write("-\n" if is_gone else ".\n")


def main() -> None:
    size = int(os.read(0, 10))  # exactly, because a program's input follows
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(1)
    orders = json.loads(data)
    for name, limit in orders["limits"].items():
        highest = resource.getrlimit(getattr(resource, name))[1]
        resource.setrlimit(getattr(resource, name), (limit if highest < 0 else min(limit, highest),) * 2)
    signal.alarm(orders["limits"]["RLIMIT_CPU"] + 60)  # should whoever started this be gone
    os.environ.clear()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    sys.path += orders["libraries"]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    {"program": program, "script": script, "answer": answer, "judge": judge}[orders["role"]](orders)


if __name__ == "__main__":
    main()
