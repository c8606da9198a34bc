"""Runs an SGLang server as a child process of the worker.

The server listens only on loopback, and has random keys and a temporary folder of its own. However the worker ends,
all of the server's processes are killed and the folder is removed.
"""

import asyncio
import json
import os
import re
import secrets
import shutil
import socket
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE, STDOUT

from asyncrl.runtime.child import ChildProcess
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.runtime.process import ending

_EXIT_SECONDS = 10
_KEPT_CHUNKS = 64
_STARTUP_STAGE = re.compile(
    r"(Init parallel|Load weight|[\w -]*[Ll]oading [\w ]*shards|KV Cache|Captur|Uvicorn running).*"
)


class _RecentOutput(asyncio.Protocol):
    """Reads a pipe and keeps the last few chunks."""

    def __init__(self) -> None:
        self._chunks = deque[bytes](maxlen=_KEPT_CHUNKS)

    def data_received(self, data: bytes) -> None:
        self._chunks.append(data)

    def text(self) -> str:
        return b"".join(self._chunks).decode(errors="replace")


@dataclass(frozen=True)
class ServerProcess:
    """A server that has been started, though it may not be ready."""

    child: ChildProcess
    output: _RecentOutput
    folder: Path
    port: int
    api_key: str = field(repr=False)
    admin_key: str = field(repr=False)

    async def wait_for_exit(self) -> str:
        """Waits until the server exits, and returns a phrase that says how it did."""
        return ending(await self.child.wait_async())

    def startup_stage(self) -> str:
        """Returns the last stage of its startup that the server has logged."""
        for line in reversed(self.last_lines(200)):
            if stage := _STARTUP_STAGE.search(line):
                return stage[0][:120]
        return "importing"

    def last_lines(self, count: int) -> list[str]:
        """Returns the end of the server's output, with its keys blanked."""
        text = self.output.text()
        for key in (self.api_key, self.admin_key):
            text = text.replace(key, "<key>")
        lines = [line[:300] for line in text.splitlines() if line.strip()]
        return lines[-count:]


@asynccontextmanager
async def started(
    command: Sequence[str], gpus: Sequence[int], shares_gpus: bool = False
) -> AsyncIterator[ServerProcess]:
    """Starts a server on `gpus`, and kills it when the block ends. It adds the address and the keys to `command`."""
    async with AsyncExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="asyncrl-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)

        # The keys go in a file, because anyone on the machine can read a command line.
        api_key = f"key-{secrets.token_hex(16)}"
        admin_key = f"key-{secrets.token_hex(16)}"
        keys_file = folder / "keys.yaml"
        keys = json.dumps({"api-key": api_key, "admin-api-key": admin_key})
        write_atomically(keys_file, keys.encode(), mode=0o600)

        port = _free_port()
        try:
            child = ChildProcess(
                [*command, "--host", "127.0.0.1", "--port", str(port), "--config", str(keys_file)],
                env=_environment(folder, gpus, shares_gpus),
                stdout=PIPE,
                stderr=STDOUT,
                guarded=True,
                temp_folder=folder,
            )
        except OSError as error:
            raise UserError(f"Cannot run {command[0]}: {error.strerror}. Mend rollout.sglang.command.") from None
        try:
            pipe, output = await asyncio.get_running_loop().connect_read_pipe(_RecentOutput, child.stdout)
            stack.callback(pipe.close)
            yield ServerProcess(child, output, folder, port, api_key, admin_key)
        finally:
            child.kill()  # The server holds nothing that is worth an orderly stop.
            with suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_SECONDS):
                    await child.wait_async()  # The next server needs its GPU memory.


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _environment(folder: Path, gpus: Sequence[int], shares_gpus: bool) -> dict[str, str]:
    """Returns the server's environment variables. `gpus` index the devices that this process can see."""
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
    if shares_gpus:  # It would refuse to start with a learner on only some of its GPUs.
        defaults["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
    required = {
        "TMPDIR": str(folder),
        "HF_HUB_OFFLINE": "1",
        # Without these it finds its own address through a public one, and torch's rendezvous listens on all interfaces.
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
    }
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
        required["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    return {**defaults, **os.environ, **required}
