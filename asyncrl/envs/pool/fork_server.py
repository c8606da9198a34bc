"""The fork server's process, and the graders that it forks. They all end when the control socket closes."""

import asyncio
import ctypes
import inspect
import json
import os
import signal
import socket
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from asyncrl.config.env import EnvConfig
from asyncrl.data.prompts import ProblemRow
from asyncrl.envs.env_code import TEARDOWN_SECONDS, EnvCode
from asyncrl.envs.episode import Episode
from asyncrl.envs.pool.wear import Wear
from asyncrl.envs.scores import as_score
from asyncrl.runtime.errors import ProblemError, UserError, describe, first_cause
from asyncrl.runtime.output import tolerate_lost_output

_MAX_ERROR_LENGTH = 10_000
_PR_SET_PDEATHSIG = 1
_NO_SIGNAL = 0


def main() -> None:
    """Sets up the code that standard input describes, and forks graders until the worker closes the control socket."""
    _set_parent_death_signal(signal.SIGKILL)
    tolerate_lost_output()
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    startup = json.load(sys.stdin)
    sys.path[:] = startup["sys_path"]
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            code = EnvCode(startup["name"], EnvConfig(**startup["settings"]), Path(startup["code_dir"]))
            runner.run(stack.enter_async_context(code.running()))
        except UserError as error:
            control.send(str(error)[-_MAX_ERROR_LENGTH:].encode(errors="replace"))
            return
        # From here the control socket shows when the worker has died, and teardown must still run then.
        _set_parent_death_signal(_NO_SIGNAL)
        _fork_on_demand(control, code)
        signal.alarm(TEARDOWN_SECONDS)
        try:
            runner.run(stack.aclose())
        except UserError as error:
            print(f"warning: {describe(error)}", file=sys.stderr)


def _fork_on_demand(control: socket.socket, code: EnvCode) -> None:
    """Serves the control socket. A grader's id with a socket starts that grader, and its id alone kills it."""
    pids: dict[bytes, int] = {}
    with suppress(ConnectionError):
        control.send(b"ready")
        while True:
            grader_id, descriptors, _, _ = socket.recv_fds(control, bufsize=100, maxfds=1)
            if not grader_id:
                break
            if descriptors:
                with socket.socket(fileno=descriptors[0]) as connection:
                    pid = os.fork()
                    if pid == 0:
                        control.close()
                        _run_grader(connection, code)
                    pids[grader_id] = pid
            elif grader_id in pids:
                _kill_grader(pids.pop(grader_id))
    for pid in pids.values():
        _kill_grader(pid)


def _kill_grader(pid: int) -> None:
    """Kills a grader, which may not have its own process group yet, and every process that it has started."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


def _run_grader(connection: socket.socket, code: EnvCode) -> NoReturn:
    """Answers the worker's calls, in a forked process, until the connection closes."""
    try:
        os.setpgid(0, 0)
        _set_parent_death_signal(signal.SIGKILL)
        connection.set_inheritable(False)
        if numpy_random := sys.modules.get("numpy.random"):  # Otherwise every grader would draw the same numbers.
            numpy_random.seed()
        runner = asyncio.Runner()  # One loop serves every call, since a client that the code keeps is bound to it.
        wear = Wear()
        for request in connection.makefile("rb"):
            response = _grade(code, json.loads(request), runner)
            response["is_worn_out"] = wear.is_worn_out()
            connection.sendall(json.dumps(response).encode() + b"\n")
    finally:
        os._exit(0)


def _grade(code: EnvCode, arguments: dict[str, Any], runner: asyncio.Runner) -> dict[str, Any]:
    """Calls the reward function, and returns the response for the worker: a score or an error."""
    if "problem" in arguments:
        arguments["problem"] = ProblemRow(arguments["problem"])
        arguments["problem"].settings = code.settings
    for name in code.episode_parameters:
        arguments[name] = Episode.from_json(arguments[name])
    try:
        result = code.call(code.target, **arguments)
        if inspect.iscoroutine(result):
            result = runner.run(result)
        is_batch = code.kind.is_builtin and "batch" in arguments
        return {"score": result if is_batch else as_score(result)}
    except BaseException as error:
        message = code.explain(error)[-_MAX_ERROR_LENGTH:]
        return {"error": message, "is_problem_error": isinstance(first_cause(error), ProblemError)}


def _set_parent_death_signal(signal_number: int) -> None:
    """Has Linux send this process the signal when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


if __name__ == "__main__":
    main()
    os._exit(0)  # This does not wait for the user's threads.
