"""Real SGLang servers, and engines on them."""

import asyncio
import json
import os
import socket
import subprocess
import urllib.request
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from asyncrl.engines.sglang import SGLangEngine
from tests.runs import kill_family, only_the_cause, wait_until

SERVE = Path(__file__).parents[3] / "ops/sglang-cpu/serve"
API_KEY, ADMIN_KEY = "test-api-secret", "test-admin-secret"


@dataclass
class Running:
    url: str

    def get(self, route, body=None, key=API_KEY):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, body and json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
            return json.loads(response.read() or "null")

    def is_ready(self):
        with suppress(OSError):
            self.get("/ready")
            return True
        return False

    def adapters(self):
        return [each["id"] for each in self.get("/v1/models")["data"] if each["id"].startswith("asyncrl-")]


@contextmanager
def serving(model, folder, flags, port=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = port or free.getsockname()[1]
    line = [SERVE, "--model-path", model, "--host", "127.0.0.1", "--port", str(port), *flags.split()]
    with (folder / "log").open("w") as log:
        process = psutil.Popen(line, stdout=log, stderr=subprocess.STDOUT, env=os.environ | {"TMPDIR": str(folder)})
    server = Running(f"http://127.0.0.1:{port}")
    try:
        wait_until(lambda: process.poll() is not None or server.is_ready(), 300)
        assert process.poll() is None, (folder / "log").read_text()
        yield server
    finally:
        kill_family(process)


@asynccontextmanager
async def running(project, files, *overrides, reports=None, context=1):
    config = project.load("dtype=float32", "lora.alpha=8", "rollout.engine=sglang", *overrides)
    engine = SGLangEngine(config, files, "test", ([] if reports is None else reports).append)
    with only_the_cause():
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(engine.run())
            await engine.ready(context)
            yield engine
            task.cancel()


def server_processes(parent=None):
    """The launcher of a worker's own server, and then its children."""
    family = psutil.Process(parent).children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            if "--model-path" in process.cmdline():
                return [process, *process.children(recursive=True)]
    return []


def server_folder(process):
    return Path(process.cmdline()[-1]).parent
