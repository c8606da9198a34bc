"""Downloads, from a hub of the test's own. The client reads its settings on import, so it gets a new process."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.tiny import save_model

OLD, NEW = "a" * 40, "b" * 40
COMMITS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}


class Hub(BaseHTTPRequestHandler):
    """It has own/model and the data set own/data, both gated."""

    def do_GET(self):
        self.server.requests.append(self.path)
        before, _, route = self.path.partition("?")[0].partition("/own/")
        _, kind, revision, *name = [*route.split("/"), "revision", "main"][: max(3, route.count("/") + 1)]
        if self.headers["Authorization"] != "Bearer hf_test":
            return self.reply(401, **{"X-Error-Code": "GatedRepo"})
        if revision not in COMMITS:
            return self.reply(404, **{"X-Error-Code": "RevisionNotFound"})
        folder = self.server.folders["data" if "datasets" in before else COMMITS[revision]]
        if kind == "resolve":
            data = (folder / name[0]).read_bytes()
            return self.reply(200, data, ETag=hashlib.sha1(data).hexdigest(), **{"X-Repo-Commit": COMMITS[revision]})
        files = [
            {
                "type": "file",
                "path": f.name,
                "rfilename": f.name,
                "size": f.stat().st_size,
                "oid": hashlib.sha1(f.read_bytes()).hexdigest(),
            }
            for f in folder.iterdir()
        ]
        info = {"id": "own/model", "sha": COMMITS[revision], "siblings": files}
        return self.reply(200, json.dumps(files if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, status, data=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(project, tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.folders = [], {"data": project.folder}
        server.folders |= {
            commit: save_model(tmp_path_factory.mktemp("m"), seed=seed) for seed, commit in enumerate((OLD, NEW))
        }
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


SCRIPT = """
import asyncio, os, pathlib, sys
from asyncrl.errors import UserError
from asyncrl.models.files import ModelFiles
from tests.runs import Project

for token, revision in (("", None), ("hf_test", "v9")):
    os.environ["HF_TOKEN"] = token
    try:
        ModelFiles("own/model", revision)
    except UserError as error:
        print(error)

project = Project(pathlib.Path(sys.argv[1]), "own/model")
settings = "revision=v1", "env.letters.data=hf://datasets/own/data/train.jsonl"
asyncio.run(project.train(*settings, "steps=1"))
asyncio.run(project.train("revision=v1", "env.letters.data=hf://datasets/own/data/tr*.jsonl", "steps=1"))
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and print("OUTSIDE REQUEST"))
asyncio.run(project.train(*settings, "steps=2"))
"""


def test_gated_model_at_a_pinned_revision_is_downloaded_once_and_then_no_request_is_made(hub, project, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "cache"),
        "NO_PROXY": "*",
    }
    line = [sys.executable, "-c", SCRIPT, project.folder]
    result = subprocess.run(
        line, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert "is gated. Accept its licence on the hub and set HF_TOKEN" in result.stdout
    assert "has no such revision" in result.stdout
    assert "OUTSIDE REQUEST" not in result.stdout
    assert len(project.metrics()) == 2
    assert [path for path in hub.requests if path.endswith(".safetensors")][
        -1
    ] == f"/own/model/resolve/{OLD}/model.safetensors"
    assert not any(NEW in path for path in hub.requests)
    assert f'revision = "{OLD}"' in (project.run / "config.toml").read_text()
    assert json.loads((project.run / "adapter/adapter_config.json").read_text())["revision"] == OLD
