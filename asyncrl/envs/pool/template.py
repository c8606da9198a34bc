"""The template's process, and the graders that it forks. It ends, with them, when its socket to the worker closes."""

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
from asyncrl.data.rows import Fields
from asyncrl.envs.env_code import TEARDOWN_SECONDS, EnvCode
from asyncrl.envs.scores import as_score
from asyncrl.runtime.errors import ProblemError, UserError, describe, first_cause
from asyncrl.runtime.files import tolerate_lost_output

_REASON_LENGTH = 10_000


def main() -> None:
    _die_with_parent(signal.SIGKILL)  # until it watches the socket
    tolerate_lost_output()
    control, orders = socket.socket(fileno=int(sys.argv[1])), json.load(sys.stdin)
    control.set_inheritable(False)
    sys.path[:] = orders["path"]
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            binding = EnvCode(orders["name"], EnvConfig(**orders["settings"]), Path(orders["code_dir"]))
            runner.run(stack.enter_async_context(binding.set_up()))
        except UserError as error:
            control.send(str(error)[-_REASON_LENGTH:].encode(errors="replace"))
            return
        _die_with_parent(0)
        _fork_on_demand(control, binding)
        signal.alarm(TEARDOWN_SECONDS)
        try:
            runner.run(stack.aclose())
        except UserError as error:
            print(f"warning: {describe(error)}", file=sys.stderr)


def _fork_on_demand(control: socket.socket, binding: EnvCode) -> None:
    """A grader's name with a socket starts it, and the name alone stops it."""
    graders: dict[bytes, int] = {}
    with suppress(ConnectionError):
        control.send(b"ready")
        while (message := socket.recv_fds(control, 100, 1))[0]:
            name, descriptors = message[:2]
            if not descriptors:
                _stop(graders.pop(name, None))
                continue
            with socket.socket(fileno=descriptors[0]) as channel:
                if (pid := os.fork()) == 0:
                    control.close()
                    _serve(channel, binding)
                graders[name] = pid
    for pid in graders.values():
        _stop(pid)


def _stop(pid: int | None) -> None:
    """With whatever it has started."""
    if pid is not None:
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)


def _serve(channel: socket.socket, binding: EnvCode) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _die_with_parent(signal.SIGKILL)
        channel.set_inheritable(False)
        if random := sys.modules.get("numpy.random"):  # or every grader would draw the same numbers
            random.seed()
        for request in channel.makefile("rb"):
            channel.sendall(json.dumps(_grade(binding, json.loads(request))).encode() + b"\n")
    finally:
        os._exit(0)


def _grade(binding: EnvCode, offered: dict[str, Any]) -> dict[str, Any]:
    if "problem" in offered:
        offered["problem"] = Fields(offered["problem"])
    try:
        result = binding.call(binding.target, **offered)
        return {"score": as_score(asyncio.run(result) if inspect.iscoroutine(result) else result)}
    except BaseException as error:
        reason = binding.explain(error)[-_REASON_LENGTH:]
        return {"error": reason, "is_the_problems": isinstance(first_cause(error), ProblemError)}


def _die_with_parent(number: int) -> None:
    ctypes.CDLL(None).prctl(1, number)  # PR_SET_PDEATHSIG


if __name__ == "__main__":
    main()
    os._exit(0)  # without waiting for the user's threads
