"""An SGLang server as a child that cannot outlive the worker.

Its processes join the process group of a guard, a shell that waits on a pipe from the worker. However the worker
ends, the pipe closes, and the guard removes the server's folder and kills the group.
"""

import asyncio
import json
import os
import re
import secrets
import shutil
import signal
import socket
import tempfile
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.runtime.process import ending

_GUARD = 'trap "" HUP INT TERM; read _; rm -rf "$1"; kill -s KILL 0'
_REAP_SECONDS = 10
_STAGE = re.compile(r"(Init parallel|Load weight|[\w -]*[Ll]oading [\w ]*shards|KV Cache|Captur|Uvicorn running).*")


class ServerProcess(asyncio.SubprocessProtocol):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.api_key, self.admin_key = (f"key-{secrets.token_hex(16)}" for _ in range(2))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port: int = free.getsockname()[1]
        self._output = deque[bytes](maxlen=64)
        self._exited = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output.append(data)

    def process_exited(self) -> None:
        self._exited.set()

    async def ended(self) -> str:
        await self._exited.wait()
        return ending(self._transport.get_returncode() or 0)

    def progress(self) -> str:
        """The last stage of its start that it has named."""
        stages = [found[0] for line in self.last_lines(200) if (found := _STAGE.search(line))]
        return stages[-1][:120] if stages else "importing"

    def last_lines(self, count: int) -> list[str]:
        text = b"".join(self._output).decode(errors="replace")
        text = text.replace(self.api_key, "<key>").replace(self.admin_key, "<key>")
        return [line[:300] for line in text.splitlines() if line.strip()][-count:]


@asynccontextmanager
async def started(command: Sequence[str], gpus: Sequence[int]) -> AsyncIterator[ServerProcess]:
    async with AsyncExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="asyncrl-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        guard = await asyncio.create_subprocess_exec(
            "sh", "-c", _GUARD, "guard", folder, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0
        )
        stack.push_async_callback(_kill_group, guard)
        process, keys = ServerProcess(folder), folder / "keys.yaml"
        # In a file, because anyone on the machine can read a command line.
        secret = {"api-key": process.api_key, "admin-api-key": process.admin_key}
        write_atomically(keys, json.dumps(secret).encode(), mode=0o600)
        try:
            transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: process,
                *(*command, "--host", "127.0.0.1", "--port", str(process.port), "--config", str(keys)),
                env=_environment(folder, gpus),
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=STDOUT,
                process_group=guard.pid,
            )
        except OSError as error:
            raise UserError(f"Cannot run {command[0]}: {error.strerror}. Mend rollout.sglang.command.") from None
        stack.callback(transport.close)
        try:
            yield process
        finally:
            await _kill_group(guard)
            with suppress(TimeoutError):  # so that its GPU memory is free for the next one
                async with asyncio.timeout(_REAP_SECONDS):
                    await process.ended()


async def _kill_group(guard: asyncio.subprocess.Process) -> None:
    """The server holds nothing worth a gentler end."""
    if guard.stdin and not guard.stdin.is_closing():
        with suppress(ProcessLookupError):
            os.killpg(guard.pid, signal.SIGKILL)
        guard.stdin.close()
        await guard.wait()


def _environment(folder: Path, gpus: Sequence[int]) -> dict[str, str]:
    environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1", **os.environ}
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus)
    return environment | {
        "TMPDIR": str(folder),
        "HF_HUB_OFFLINE": "1",
        # Else it finds its own address through a public one, and torch's rendezvous listens on every interface.
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
    }
