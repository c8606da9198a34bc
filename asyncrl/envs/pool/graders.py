"""The worker's end: handing a call to a grader, and stopping one that overruns."""

import asyncio
import json
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from asyncrl.envs.env_code import EnvCode
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.runtime.process import ending
from asyncrl.types import Metrics

_IMPORT_SECONDS = 120
_TEARDOWN_SECONDS = 3  # that are waited for: a slower one goes on by itself


@dataclass
class _Grader:
    name: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Graders:
    """There are as many as have been called at once."""

    def __init__(self, binding: EnvCode) -> None:
        self._binding, self._names, self._idle = binding, count(), list[_Grader]()
        self._starting = asyncio.Lock()
        self._template: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        """Also again, if the template has been killed."""
        async with self._starting:
            if self._template is None or self._template.poll() is not None:
                await self.close()
                await self._start_template()

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().writer.close()
        if template := self._template:
            self._template = None
            self._control.close()
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(template.wait, _TEARDOWN_SECONDS)

    async def call(self, offered: Mapping[str, Any], seconds: float) -> float | Metrics:
        """Raises `TimeoutError` once the grader has had that long, and has been stopped."""
        await self.start()
        grader = await self._take()
        try:
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                grader.writer.write(json.dumps(offered).encode() + b"\n")
                reply = json.loads(await grader.reader.readuntil())
        except BaseException as error:
            self._stop(grader)
            if isinstance(error, asyncio.IncompleteReadError | ConnectionError):
                raise UserError(
                    "the reward function's process died: it crashed, exited or ran out of memory."
                ) from None
            raise
        self._idle.append(grader)
        if "error" in reply:
            raise (ProblemError if reply["is_the_problems"] else UserError)(reply["error"])
        score: float | Metrics = reply["score"]
        return score

    async def _take(self) -> _Grader:
        while self._idle:
            if not (grader := self._idle.pop()).reader.at_eof():
                return grader
            self._stop(grader)
        name, (ours, theirs) = b"%d" % next(self._names), socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [name], [theirs.fileno()])
        return _Grader(name, *await asyncio.open_unix_connection(sock=ours, limit=1 << 24))

    def _stop(self, grader: _Grader) -> None:
        grader.writer.close()
        with suppress(OSError):
            self._control.send(grader.name)

    async def _start_template(self) -> None:
        binding = self._binding
        orders = {"name": binding.name, "settings": binding.settings.model_dump(mode="json"), "path": sys.path}
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            template = self._template = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "asyncrl.envs.pool.template", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1"},  # a pool of threads does not survive a fork
                start_new_session=True,
            )
        try:
            assert template.stdin
            with template.stdin, suppress(BrokenPipeError):
                template.stdin.write(json.dumps(orders | {"code_dir": str(binding.code_dir)}).encode())
            self._control.setblocking(False)
            try:
                async with asyncio.timeout(binding.settings.timeout + _IMPORT_SECONDS):
                    said = await asyncio.get_running_loop().sock_recv(self._control, 1 << 16)
            except TimeoutError:
                raise binding.overdue("setup", binding.settings.timeout) from None
            self._control.setblocking(True)
            if said != b"ready":
                status = ending(await asyncio.to_thread(template.wait))
                raise UserError(said.decode() or f"env.{binding.name}: its process {status} while it was set up.")
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(template.pid, signal.SIGKILL)
            template.wait()
            raise
