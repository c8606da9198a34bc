"""The program that runs inside a sandbox. It may use only the standard library of Python 3.9.

It reads its job from standard input (a length of ten digits, then JSON), sets its resource limits and writes "ready".
Until then, no failure is the fault of the model's code. The job names one of four roles:

- "program" runs the code on the rest of standard input.
- "script" runs the code, and prints its errors and its last value as Python's prompt would.
- "solution" runs the code, and then serves calls to its functions and objects.
- "tests" runs the tests, and sends each use of one of the solution's names to the "solution" process.
"""

from __future__ import annotations

import builtins
import json
import os
import resource
import signal
import sys

TYPE_CHECKING = False  # `typing` is slow to import.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO, Any

# Each line that the "tests" role writes begins with one of these tags.
CALL = "?"  # A request for the solution follows, as JSON.
PASSED = "+"  # One test has passed.
FAILED = "-"  # One test has failed.
FAILURE_DESCRIPTION = "#"  # A JSON string follows. It comes before the FAILED line.
UNTESTABLE = "!"  # The tests are at fault, and the reason follows.
FINISHED = "."  # The tests have run to their end.

CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
PLAIN_TYPES = CONTAINERS | {cls.__name__: cls for cls in (bool, int, float, complex, str, bytes, dict)}
DATETIME_TYPES = ("date", "time", "datetime")
# The types that can be made again from their text, with their modules.
TEXT_TYPES = {"Fraction": "fractions", "Decimal": "decimal", "complex": "builtins"}
# A solution's exception reaches the tests with its own type only if it is one of these, and otherwise as RuntimeError.
# StopIteration would end a test's loop early, and the other types would look like the tests' own fault.
FORWARDED_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, OSError)


class Untestable(BaseException):
    """The tests do something that cannot be done across two processes."""


class SolutionDied(BaseException):
    """The solution's process gave no valid response. This is not an `Exception`, so that no test catches it as one."""


def encode(value: Any, handle_of: Callable[[Any], int]) -> Any:
    """Returns a value in a form that JSON can hold: as itself, or as [its type's name, its content].

    A subclass of a plain type loses its own methods. Any other object is sent as the number that `handle_of` gives it.
    """
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**62 else ["int", hex(value)]
    if isinstance(value, dict):
        return ["dict", [[encode(key, handle_of), encode(item, handle_of)] for key, item in value.items()]]
    for name, container in CONTAINERS.items():
        if isinstance(value, container):
            return [name, [encode(item, handle_of) for item in value]]
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    name = type(value).__name__
    module = type(value).__module__
    if TEXT_TYPES.get(name) == module:
        return [name, str(value)]
    if module == "datetime" and name in DATETIME_TYPES:
        return [name, value.isoformat()]
    if module == "collections" and name == "deque":
        return [name, [encode(item, handle_of) for item in value]]
    if isinstance(value, type) and value in PLAIN_TYPES.values():
        return ["type", value.__name__]
    if isinstance(value, range):
        return [name, [value.start, value.stop, value.step]]
    if module == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), handle_of)
    return ["object", handle_of(value)]


def decode(data: Any, object_of: Callable[[int], Any]) -> Any:
    """Reverses `encode`. `object_of` turns a handle into an object."""
    if data is None or isinstance(data, (bool, int, float, str)):
        return data
    name, content = data
    if name == "dict":
        return {decode(key, object_of): decode(item, object_of) for key, item in content}
    if name in CONTAINERS:
        return CONTAINERS[name](decode(item, object_of) for item in content)
    if name == "deque":
        return __import__("collections").deque(decode(item, object_of) for item in content)
    if name in TEXT_TYPES:
        cls = getattr(__import__(TEXT_TYPES[name]), name)
        return cls(str(content))
    if name in DATETIME_TYPES:
        cls = getattr(__import__("datetime"), name)
        return cls.fromisoformat(content)
    if name == "range":
        return range(*content)
    if name == "type":
        return PLAIN_TYPES[content]
    if name == "int":
        return int(content, 16)
    if name == "bytes":
        return bytes.fromhex(content)
    return object_of(int(content))


def take_standard_streams() -> tuple[IO[str], IO[str]]:
    """Returns private copies of standard input and output, so that what the code reads or prints is no message."""
    reader = os.fdopen(os.dup(0))
    writer = os.fdopen(os.dup(1), "w", buffering=1)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    return reader, writer


def new_module(name: str) -> Any:
    """Returns an empty module, which replaces any other of that name."""
    module = type(sys)(name)
    sys.modules[name] = module
    return module


def run_program(job: dict[str, Any]) -> None:
    """Runs a whole program on the rest of standard input."""
    os.write(1, b"ready\n")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if job["input_file"]:
        # The input is copied to a file, because some programs ask for its size or open /dev/stdin.
        file = os.open(job["input_file"], os.O_RDWR | os.O_CREAT, 0o600)
        while data := os.read(0, 1 << 20):
            os.write(file, data)
        os.dup2(file, 0)
        os.lseek(0, 0, os.SEEK_SET)
    module = new_module("__main__")
    exec(job["source"], vars(module))  # noqa: S102 (this is the sandbox)


def run_script(job: dict[str, Any]) -> None:
    """Runs a program, and prints its error or the value of its last expression as Python's prompt would."""
    import ast
    import linecache
    import traceback

    os.write(1, b"ready\n")
    os.dup2(1, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    source = job["source"]
    module = new_module("__main__")
    linecache.cache["main.py"] = (0, None, source.splitlines(True), "main.py")  # A traceback shows lines from here.
    try:
        statements = ast.parse(source, "main.py").body
        last_expression = statements.pop() if statements and isinstance(statements[-1], ast.Expr) else None
        exec(compile(ast.Module(statements, []), "main.py", "exec"), vars(module))  # noqa: S102 (this is the sandbox)
        if last_expression is not None:
            exec(compile(ast.Interactive([last_expression]), "main.py", "single"), vars(module))  # noqa: S102
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "main.py"]
        print(*traceback.format_list(frames[-5:]), *traceback.format_exception_only(type(error), error), sep="")


def serve_solution(job: dict[str, Any]) -> None:
    """Runs the solution's code, and then answers requests to use its functions and objects.

    A request is [operation, arguments, keywords], where the operation is "call" or a built-in such as "getattr". The
    response is [None, the result, the arguments afterwards], or [the error's class names, its message, []].
    """
    requests, responses = take_standard_streams()
    module = new_module("solution")
    objects = [module]  # An object's handle is its position here.

    def handle_of(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    responses.write("ready\n")
    try:
        for source in job["sources"]:
            exec(source, vars(module))  # noqa: S102 (this is the sandbox)
    except Exception as error:
        # The error is the response to the first request, which asks for one of the solution's names.
        requests.readline()
        message = f"{type(error).__name__}: {error}"[:200]
        responses.write(json.dumps(encode([[], message, []], handle_of)) + "\n")
        return

    for request in requests:
        operation, arguments, keywords = decode(json.loads(request), objects.__getitem__)
        try:
            if operation == "call":
                result = arguments[0](*arguments[1:], **keywords)
            else:
                result = getattr(builtins, operation)(*arguments, **keywords)
            mutable = [argument if isinstance(argument, (list, dict, set)) else None for argument in arguments]
            response = encode([None, result, mutable], handle_of)
        except Exception as error:
            class_names = [cls.__name__ for cls in type(error).__mro__]
            response = encode([class_names, str(error)[:200], []], handle_of)
        responses.write(json.dumps(response) + "\n")


class SolutionClient:
    """The tests' connection to the solution's process, over which they also report their results."""

    has_died = False

    def connect(self) -> None:
        self._responses, self._output = take_standard_streams()

    def write_line(self, line: str) -> None:
        self._output.write(f"{line}\n")

    def describe_failure(self, test_source: str, error: BaseException | None) -> None:
        """Reports a test's source, and why it failed."""
        error_text = f"{type(error).__name__}: {error}"[:300].rstrip(": ")
        cause = "the program broke off" if self.has_died else error_text
        description = f"{test_source}\n{cause}".strip()
        self.write_line(FAILURE_DESCRIPTION + json.dumps(description))

    def request(self, /, operation: str, *arguments: Any, **keywords: Any) -> Any:
        """Has the solution's process do an operation, and returns its result or raises its error."""
        encoded = encode([operation, arguments, keywords], remote_handle)
        self.write_line(CALL + json.dumps(encoded))
        try:
            response = json.loads(self._responses.readline())
            class_names, result, arguments_after = decode(response, Remote)
            for argument, after in zip(arguments, arguments_after):  # noqa: B905 (Python 3.9 has no `strict`)
                copy_mutation(argument, after)
            error_classes = [getattr(builtins, name, None) for name in class_names or []]
        except Exception:
            self.has_died = True
            raise SolutionDied from None
        if class_names is None:
            return result
        for cls in error_classes:
            if isinstance(cls, type) and issubclass(cls, FORWARDED_ERRORS):
                raise cls(result)
        raise RuntimeError(result)


solution = SolutionClient()  # Only the "tests" role connects it.


def copy_mutation(argument: Any, after: Any) -> None:
    """Makes a test's list, dict or set look as if the solution had changed it in place."""
    if type(argument) not in (list, dict, set) or type(after) is not type(argument):
        return
    argument.clear()
    if isinstance(argument, list):
        argument.extend(after)
    else:
        argument.update(after)


class Remote:
    """A proxy for an object in the solution's process. It is equal to nothing but itself.

    The model can see this class's name in the message of a failed test.
    """

    def __init__(self, handle: int) -> None:
        vars(self)["number"] = handle  # This bypasses __setattr__.

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return solution.request("call", self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return solution.request("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        solution.request("setattr", self, name, value)

    def __iter__(self) -> Any:
        return iter(list(solution.request("list", self)))

    def __len__(self) -> int:
        return int(solution.request("len", self))

    def __getitem__(self, key: Any) -> Any:
        return self.__getattr__("__getitem__")(key)

    def __str__(self) -> str:
        return str(solution.request("str", self))

    def __bool__(self) -> bool:
        return solution.request("bool", self) is True


def remote_handle(value: Any) -> int:
    """Returns a proxy's handle. No other object can be sent to the solution."""
    if not isinstance(value, Remote):
        raise Untestable(f"a test passes a {type(value).__name__}, and only plain data can reach the code")
    return int(vars(value)["number"])


class SingleTest:
    """The context manager around one test. It reports the result, and lets the next test run after a failure."""

    def __init__(self, source: str) -> None:
        self._source = source

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_class: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, (Untestable, ImportError)):
            return False
        if error_class is None and not solution.has_died:
            solution.write_line(PASSED)
            return False
        solution.describe_failure(self._source, error)
        solution.write_line(FAILED)
        return isinstance(error, Exception)


def run_tests(job: dict[str, Any]) -> None:
    """Runs the tests, in which each name that the solution must define is a proxy."""
    solution.connect()
    scope: dict[str, Any] = {"__name__": "__main__", "__test__": SingleTest}
    try:
        exec(job["preamble"], scope)  # noqa: S102 (this is the sandbox)
    except Exception as error:
        solution.write_line(f"{UNTESTABLE}the code in the prompt fails: {error!r}")
        return
    solution.write_line("ready")
    try:
        solution_module = Remote(0)
        for name in job["required_names"]:
            scope[name] = getattr(solution_module, name)
        exec(job["tests"], scope)  # noqa: S102 (this is the sandbox)
    except (Untestable, ImportError) as error:
        solution.write_line(f"{UNTESTABLE}{error}")
    except (Exception, SolutionDied) as error:
        solution.describe_failure("", error)
    else:
        solution.write_line(FAILED if solution.has_died else FINISHED)


def read_job() -> Any:
    """Reads exactly the job's bytes, without buffering, because a program's input follows them."""
    size = int(os.read(0, 10))
    data = b""
    while len(data) < size:
        chunk = os.read(0, size - len(data))
        if not chunk:
            sys.exit(1)
        data += chunk
    return json.loads(data)


def set_limits(limits: dict[str, int]) -> None:
    """Sets each resource's soft and hard limit, but never above the hard limit that it already has."""
    for name, limit in limits.items():
        which = getattr(resource, name)
        _, hard_limit = resource.getrlimit(which)
        if hard_limit >= 0:
            limit = min(limit, hard_limit)
        resource.setrlimit(which, (limit, limit))
    signal.alarm(limits["RLIMIT_CPU"] + 60)  # This ends the process even if whoever started it has died.


def main() -> None:
    job = read_job()
    set_limits(job["limits"])
    os.environ.clear()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    sys.path += job["libraries"]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # `site`, which defines these, is not imported.
    roles = {"program": run_program, "script": run_script, "solution": serve_solution, "tests": run_tests}
    roles[job["role"]](job)


if __name__ == "__main__":
    main()
