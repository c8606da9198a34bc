"""Starts real SGLang servers, and engines that use them."""

import asyncio
import json
import os
import subprocess
import urllib.request
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from asyncrl.engines.sglang import SGLangEngine
from benchmarks.harness.runs import kill_family, only_the_cause, wait_until
from benchmarks.harness.scraping import free_port

ROOT = Path(__file__).parents[3]
SERVE = ROOT / "ops/sglang-cpu/serve"
API_KEY = "test-api-secret"
ADMIN_KEY = "test-admin-secret"


@dataclass
class ServerApi:
    """Calls a server's routes directly, past the engine."""

    url: str
    api_key: str = API_KEY

    def call(self, route, body=None, key=None):
        headers = {"Authorization": f"Bearer {key or self.api_key}", "Content-Type": "application/json"}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + route, data, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=30) as response:
            return json.loads(response.read() or "null")

    def is_ready(self):
        with suppress(OSError):
            self.call("/ready")
            return True
        return False

    def adapters(self):
        """Returns the names of the adapters that asyncrl has loaded."""
        names = [model["id"] for model in self.call("/v1/models")["data"]]
        return [name for name in names if name.startswith("asyncrl-")]


def disabled_models(wanted):
    """Returns the value of SGLANG_DISABLED_MODEL_ARCHS with which SGLang imports only these modules of models."""
    files = ROOT.glob(".venv-sglang/lib/*/site-packages/sglang/srt/models/*.py")
    return ",".join(file.stem for file in files if file.stem not in wanted)


def run_in_sglangs_environment(program, argument, model_modules):
    """Runs a Python program that imports SGLang, which then knows only these modules of models."""
    environment = os.environ | {
        "SGLANG_DISABLED_MODEL_ARCHS": disabled_models(model_modules),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
    }
    subprocess.run([ROOT / ".venv-sglang/bin/python", "-P", program, argument], env=environment, check=True)


@contextmanager
def running_server(model, folder, flags, port=None):
    """Starts a server as its owner would, and yields its `ServerApi` once it is ready."""
    port = port or free_port()
    command = [SERVE, "--model-path", model, "--host", "127.0.0.1", "--port", str(port), *flags.split()]
    log = folder / "log"
    with log.open("w") as output:
        environment = os.environ | {"TMPDIR": str(folder)}
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
    server = ServerApi(f"http://127.0.0.1:{port}")
    try:
        wait_until(lambda: process.poll() is not None or server.is_ready(), 300)
        assert process.poll() is None, log.read_text()
        yield server
    finally:
        kill_family(process)


@asynccontextmanager
async def running_engine(project, files, *overrides, reports=None):
    """Yields an engine that is ready. What it reports is appended to `reports`."""
    if reports is None:
        reports = []
    config = project.load("dtype=float32", "lora.alpha=8", "rollout.engine=sglang", *overrides)
    engine = SGLangEngine(config, files, "test", reports.append)
    with only_the_cause():
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(engine.run())
            await engine.ready(1)
            yield engine
            task.cancel()


async def start_and_stop_engine(project, files, *overrides, reports=None):
    async with running_engine(project, files, *overrides, reports=reports):
        pass


def server_processes(parent=None):
    """Returns the main process of a server that a worker has started, followed by its children."""
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if "--model-path" in process.cmdline():
                return [process, *process.children(recursive=True)]
    return []


def server_folder(process):
    """Returns the temporary folder of a worker's own server. Its last argument is a file in that folder."""
    return Path(process.cmdline()[-1]).parent
