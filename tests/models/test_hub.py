"""Downloads from a stand-in for the hub, and for a mirror of it, on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from asyncrl.models.files import ModelFiles, PretrainedFiles
from asyncrl.models.hub import data_files
from asyncrl.runtime.errors import UserError
from benchmarks.harness.tiny import save_classifier, save_model

MODEL = "own/model"
OLD = "a" * 40
NEW = "b" * 40
COMMITS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}
FILE_ROUTE = re.compile(r"(/datasets)?/own/\w+/resolve/(?P<revision>\w+)/(?P<name>.+)")
API_ROUTE = re.compile(r"/api/(models|datasets)/own/\w+(/(?P<kind>revision|tree)/(?P<revision>\w+))?(/.*)?")
SERVER_FAULT = 507  # The client retries most other faults, with pauses.


class StandInHub(ThreadingHTTPServer):
    """Serves own/model at two commits, and the data set own/data."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {OLD: save_model(folder / "old", seed=0), NEW: save_model(folder / "new", seed=1)}
        self.data = folder / "data"
        self.requests = []
        self.is_gated = False
        self.mirror_status = None  # A mirror answers with this bare status for all that it does not have.
        self.unserved = None  # The paths that match this pattern are answered as absent.
        self.failing = None  # The paths that match this pattern are answered with a fault.

    def act_as(self, kind):
        if kind != "hub":
            self.mirror_status = 403 if kind == "mirror that answers 403" else 404
            self.unserved = r"/tree/\w{40}" if kind == "mirror without trees" else "^/api/"

    def shard(self):
        folder = self.models[NEW]
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        (folder / "model.safetensors").unlink()
        model.save_pretrained(folder, max_shard_size="40KB")
        return sorted(folder.glob("model-*.safetensors"))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        hub.requests.append(path)
        route = FILE_ROUTE.fullmatch(path) or API_ROUTE.fullmatch(path)
        if hub.failing and re.search(hub.failing, path):
            return self.reply(SERVER_FAULT)
        if not route or (hub.unserved and re.search(hub.unserved, path)):
            return self.reply_absent("EntryNotFound")
        if hub.is_gated and self.headers["Authorization"] != "Bearer hf_test":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        commit = COMMITS.get(route["revision"] or "main")
        if commit is None:
            return self.reply_absent("RevisionNotFound")
        folder = hub.data if "/datasets/" in path else hub.models[commit]
        if route.re is FILE_ROUTE:
            return self.reply_file(folder / route["name"], commit)
        return self.reply_listing(folder, commit, route["kind"])

    do_HEAD = do_GET

    def reply_file(self, file, commit):
        if not file.is_file():
            return self.reply_absent("EntryNotFound")
        data = file.read_bytes()
        return self.reply(200, data, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit})

    def reply_listing(self, folder, commit, kind):
        entries = []
        for file in filter(Path.is_file, folder.rglob("*")):
            name = str(file.relative_to(folder))
            entries.append({"type": "file", "path": name, "rfilename": name, "size": file.stat().st_size, "oid": "0"})
        listing = entries if kind == "tree" else {"id": MODEL, "sha": commit, "siblings": entries}
        self.reply(200, json.dumps(listing).encode())

    def reply_absent(self, code):
        if self.server.mirror_status:
            self.reply(self.server.mirror_status)
        else:
            self.reply(404, headers={"X-Error-Code": code, "X-Error-Message": "Not found"})

    def reply(self, status, data=b"", headers=None):
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """Starts a hub, and points this process at it with an empty cache. The client read its settings on import."""
    with StandInHub(tmp_path_factory.mktemp("hub")) as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("cache")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("NO_PROXY", "*")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def identity(files):
    return files.fingerprint, files.tokenizer_fingerprint, files.end_tokens


def published(hub, commit=NEW):
    return identity(ModelFiles(str(hub.models[commit])))


def add_optional_files(hub):
    """Adds files without which the model loads, but as another model."""
    (hub.models[NEW] / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    (hub.models[NEW] / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')


def cache_as_another_program(*names):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", *names):
        huggingface_hub.hf_hub_download(MODEL, name)


SERVERS = ["hub", "mirror without trees", "mirror without listings", "mirror that answers 403"]


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_model_is_downloaded_whole_and_then_opened_without_a_request(hub, server, is_sharded):
    hub.act_as(server)
    if is_sharded:
        assert len(hub.shard()) > 1
    add_optional_files(hub)
    assert identity(ModelFiles(MODEL)) == published(hub)
    hub.requests.clear()
    assert identity(ModelFiles(MODEL)) == published(hub)
    assert hub.requests == []


def test_weights_wait_until_they_are_needed_and_other_files_are_never_downloaded(hub):
    unwanted = ["pytorch_model.bin", "modeling.py", "onnx/config.json", "additional_chat_templates/tools.jinja"]
    for name in unwanted:
        (hub.models[NEW] / name).parent.mkdir(exist_ok=True)
        (hub.models[NEW] / name).write_text("{}")
    files = ModelFiles(MODEL)
    assert not (files.folder / "model.safetensors").exists()
    assert (files.weights_folder / "model.safetensors").exists()
    assert not any((files.folder / name).exists() for name in unwanted)


@pytest.mark.parametrize("server", SERVERS)
def test_cache_that_holds_only_the_tokenizer_is_completed(hub, server):
    hub.act_as(server)
    add_optional_files(hub)
    cache_as_another_program()
    assert identity(ModelFiles(MODEL)) == published(hub)


@pytest.mark.parametrize("server", SERVERS[:3])
@pytest.mark.parametrize("name", ["chat_template.json", "generation_config.json", "model-00002"])
def test_failed_download_is_an_error_until_it_can_be_completed(hub, server, name):
    hub.act_as(server)
    hub.shard()
    add_optional_files(hub)
    for failing in (name, "."):
        hub.failing = failing
        with pytest.raises(UserError, match=f"could not be downloaded.*{SERVER_FAULT}"):
            identity(ModelFiles(MODEL))
    hub.failing = None
    assert identity(ModelFiles(MODEL)) == published(hub)


def test_file_that_is_deleted_from_the_cache_is_downloaded_again(hub):
    (ModelFiles(MODEL).folder / "chat_template.jinja").unlink()
    assert identity(ModelFiles(MODEL)) == published(hub)


@pytest.mark.parametrize("is_offline", [False, True])
def test_another_programs_cache_serves_without_the_hub(hub, monkeypatch, caplog, is_offline):
    cache_as_another_program("chat_template.jinja", "generation_config.json", "model.safetensors")
    hub.failing = "."
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    assert identity(ModelFiles(MODEL)) == published(hub)
    assert ("may lack files" in caplog.text) != is_offline


@pytest.mark.parametrize("revision", ["v1", OLD])
def test_every_file_of_a_pinned_revision_comes_from_its_commit(hub, revision):
    hub.act_as("mirror without trees")
    files = ModelFiles(MODEL, revision)
    assert files.commit == OLD
    assert identity(files) == published(hub, OLD)


def test_weights_come_from_the_tokenizers_commit_though_the_branch_has_moved(hub, monkeypatch):
    files = ModelFiles(MODEL)
    monkeypatch.setitem(COMMITS, "main", OLD)
    assert identity(files) == published(hub, NEW)


def test_classifier_is_downloaded_from_a_mirror(hub, tmp_path):
    hub.act_as("mirror without listings")
    hub.models[NEW] = save_classifier(tmp_path / "classifier")
    folder = PretrainedFiles(MODEL).weights_folder
    assert (folder / "model.safetensors").read_bytes() == (hub.models[NEW] / "model.safetensors").read_bytes()


def test_vision_model_is_downloaded_from_a_mirror_with_its_processor(hub, vision_files):
    hub.act_as("mirror without listings")
    hub.models[NEW] = vision_files().folder
    files = ModelFiles(MODEL)
    assert identity(files) == published(hub)
    assert files.images.placeholder == vision_files().images.placeholder


def test_index_of_shards_that_are_gone_does_not_hide_the_unsharded_weights(hub, tmp_path):
    expected = published(hub)
    shutil.copy(hub.models[NEW] / "model.safetensors", tmp_path)
    for shard in hub.shard():
        shard.unlink()
    shutil.copy(tmp_path / "model.safetensors", hub.models[NEW])
    assert identity(ModelFiles(MODEL)) == expected


def test_shard_that_the_hub_lacks_is_named(hub):
    shard = hub.shard()[1]
    shard.unlink()
    with pytest.raises(UserError, match=shard.name):
        identity(ModelFiles(MODEL))


def test_gated_model_asks_for_a_token(hub):
    hub.is_gated = True
    with pytest.raises(UserError, match=r"gated.*HF_TOKEN"):
        ModelFiles(MODEL)


@pytest.mark.parametrize(("server", "message"), [("hub", "no such revision"), ("mirror without trees", "404")])
def test_unknown_revision_is_refused(hub, server, message):
    hub.act_as(server)
    with pytest.raises(UserError, match=message):
        ModelFiles(MODEL, "v9")


@pytest.fixture
def data_hub(hub):
    (hub.data / "data").mkdir(parents=True)
    for name in ("train-0", "train-1", "test-0"):
        (hub.data / "data" / name).write_text(name)
    data_files("hf://datasets/own/data/data/train-0")
    return hub


def test_data_pattern_is_completed_from_a_mirror_without_trees(data_hub):
    data_hub.act_as("mirror without trees")
    files = data_files("hf://datasets/own/data/data/train-*")
    assert [file.read_text() for file in files] == ["train-0", "train-1"]


def test_data_pattern_falls_back_on_the_cache_with_a_warning(data_hub, caplog):
    data_hub.failing = "."
    files = data_files("hf://datasets/own/data/data/train-*")
    assert [file.name for file in files] == ["train-0"]
    assert "may have more" in caplog.text


def test_data_pattern_that_matches_nothing_is_refused(data_hub):
    with pytest.raises(UserError, match=r"valid-\* matches no file"):
        data_files("hf://datasets/own/data/data/valid-*")


TRAINING_SCRIPT = """
import asyncio, pathlib, sys
from benchmarks.harness.runs import Project

def report_request(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("OUTSIDE REQUEST")

project = Project(pathlib.Path(sys.argv[1]), "own/model")
settings = ["revision=v1", "env.letters.data=hf://datasets/own/data/train.jsonl"]
asyncio.run(project.train(*settings, "steps=1"))
asyncio.run(project.train("revision=v1", "env.letters.data=hf://datasets/own/data/tr*.jsonl", "steps=1"))
sys.addaudithook(report_request)
asyncio.run(project.train(*settings, "steps=2"))
"""


@pytest.mark.system
def test_run_on_a_gated_model_records_its_commit_and_resumes_without_a_request(hub, project, tmp_path):
    hub.act_as("mirror without trees")
    hub.is_gated = True
    hub.data = project.folder
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": "hf_test"}
    command = [sys.executable, "-c", TRAINING_SCRIPT, project.folder]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "OUTSIDE REQUEST" not in result.stdout
    assert len(project.metrics()) == 2
    assert f"/own/model/resolve/{OLD}/model.safetensors" in hub.requests
    assert not any(NEW in path for path in hub.requests)
    assert f'revision = "{OLD}"' in (project.run / "config.toml").read_text()
    adapter_config = json.loads((project.run / "adapter/adapter_config.json").read_text())
    assert adapter_config["revision"] == OLD
