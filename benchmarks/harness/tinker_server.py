"""Starts a real `asyncrl tinker-server` on loopback, for tests and benchmarks."""

import os
import re
import sys
import urllib.request
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import tinker

from benchmarks.harness.forking import fork_command
from benchmarks.harness.runs import ASYNCRL, kill_family, wait_until


class TinkerServer:
    """A server that works in `folder`. It keeps its port and its key when it is started again."""

    def __init__(self, folder, model, *overrides, is_forked=True):
        """A forked server starts at once, but has one thread, and shares memory with the fork server."""
        self._is_forked = is_forked
        self.folder = Path(folder)
        self.checkpoints = self.folder / "runs/tinker"
        self.model = str(model)
        self.overrides = overrides
        self.port = 0
        self._starts = 0

    def start(self):
        self._starts += 1
        self.log = self.folder / f"server-{self._starts}.log"
        self.log.write_text("")
        arguments = ["tinker-server", self.model, "--port", self.port, "learner.metrics_port=0", *self.overrides]
        prepare = None if self._is_forked else partial(os.execv, sys.executable, [*ASYNCRL, *map(str, arguments)])
        self.process = fork_command(arguments, self.folder, self.log, self.log, prepare)

        def printed_key():
            assert self.process.is_alive(), self.log.read_text()
            return re.search(r"TINKER_API_KEY=(\S+)\n", self.log.read_text())

        self.key = wait_until(printed_key, 600)[1]
        output = self.log.read_text()
        self.port = int(re.search(r"TINKER_BASE_URL=http://127.0.0.1:(\d+)", output)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.metrics_url = re.search(r"(http://\S+)/metrics", output)[1]
        return self

    def kill(self):
        if self.process.is_alive():
            with suppress(psutil.NoSuchProcess):
                kill_family(psutil.Process(self.process.pid))
        self.process.join()

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.kill()

    @property
    def environment(self):
        """The variables that point a program at this server."""
        return {"TINKER_BASE_URL": self.url, "TINKER_API_KEY": self.key, "TINKER_TELEMETRY": "0"}

    def service_client(self):
        return tinker.ServiceClient(base_url=self.url, api_key=self.key)

    def rest_client(self):
        return tinker.RestClient(base_url=self.url, api_key=self.key)

    def folder_of(self, tinker_path):
        return self.checkpoints / tinker_path.removeprefix("tinker://")

    def metric(self, series):
        """Returns the value of a series, given with its labels and without `asyncrl_`. An absent one counts as 0."""
        with urllib.request.urlopen(f"{self.metrics_url}/metrics") as response:
            found = re.search(rf"(?m)^asyncrl_{re.escape(series)} (\S+)$", response.read().decode())
        return float(found[1]) if found else 0.0
