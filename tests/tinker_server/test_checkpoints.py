"""Saving, listing, loading and downloading checkpoints, and what is left of them after a crash."""

import json
import re
import shutil
import signal
import urllib.error
import urllib.request
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import tinker
import transformers
from tinker_cookbook.weights import download

from asyncrl.config.schema import Lora
from asyncrl.runtime.errors import UserError
from asyncrl.tinker_server.checkpoints import CheckpointRecord, CheckpointStore, TinkerPath, now
from asyncrl.weights.adapter import read_peft_folder
from benchmarks.harness.runs import wait_until
from benchmarks.harness.tinker_server import TinkerServer
from benchmarks.harness.tiny import reference_logprobs, reference_model
from tests import commands
from tests.tinker_server.data import PROMPT, REPLY, train, weights_of

PATH = TinkerPath("run", "weights", "name")


def test_state_goes_on_bit_for_bit_only_with_its_optimizer(service, server, client):
    train(client, 2)
    path = client.save_state("two").result().path
    with pytest.raises(tinker.RequestFailedError, match="overwrite=True"):
        client.save_state("two").result()
    with_optimizer = service.create_training_client_from_state_with_optimizer(path).result()
    without_optimizer = service.create_training_client_from_state(path).result()
    assert weights_of(without_optimizer, server) == weights_of(client, server)
    for each in (client, with_optimizer, without_optimizer):
        train(each)
    assert weights_of(with_optimizer, server) == weights_of(client, server) != weights_of(without_optimizer, server)
    if hasattr(client, "load_state_with_optimizer"):  # SDK 0.38 has it.
        without_optimizer.load_state_with_optimizer(path)
        train(without_optimizer)
        assert weights_of(without_optimizer, server) == weights_of(client, server)


def test_checkpoints_are_listed_and_deleted(service, server):
    client = service.create_lora_training_client("tiny", rank=4, user_metadata={"renderer_name": "mine"}).result()
    state = client.save_state("a", ttl_seconds=3600, user_metadata={"note": "x"}).result().path
    for_sampler = client.save_weights_for_sampler("b").result().path
    rest = server.rest_client()

    newest, oldest = rest.list_checkpoints(client.model_id).result().checkpoints
    assert (newest.tinker_path, newest.checkpoint_type, newest.expires_at) == (for_sampler, "sampler", None)
    assert (oldest.tinker_path, oldest.user_metadata) == (state, {"note": "x"})
    assert abs(oldest.expires_at - oldest.time - timedelta(hours=1)) < timedelta(seconds=1)
    run = rest.get_training_run_by_tinker_path(state).result()
    assert (run.base_model, run.user_metadata, run.last_checkpoint) == ("tiny", {"renderer_name": "mine"}, oldest)
    assert rest.list_training_runs(limit=1).result().training_runs == [run]
    assert rest.list_user_checkpoints(limit=1, offset=1).result().checkpoints == [oldest]
    assert rest.get_weights_info_by_tinker_path(state).result().lora_rank == 4

    rest.set_checkpoint_ttl_from_tinker_path(state, None).result()
    rest.delete_checkpoint_from_tinker_path(for_sampler).result()
    (left,) = rest.list_checkpoints(client.model_id).result().checkpoints
    assert (left.tinker_path, left.expires_at) == (state, None)


def test_cookbook_downloads_a_checkpoint(server, client, tmp_path, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    train(client)
    download(tinker_path=client.save_state("state").result().path, output_dir=str(tmp_path))
    assert read_peft_folder(tmp_path) == weights_of(client, server)


def test_download_link_opens_only_its_own_file(server, client):
    path = client.save_weights_external("out").result().path
    url = server.rest_client().get_external_weights_urls(path).result().urls["adapter_config.json"]
    with urllib.request.urlopen(url) as response:
        assert json.load(response)["r"] == 4
    for other in (url.replace("adapter_config", "checkpoint"), url.replace("expires=", "expires=1"), url.split("?")[0]):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(other)


def test_path_cannot_leave_the_servers_folder(service, server, client):
    outside = server.folder / "outside/weights/name"
    shutil.copytree(server.folder_of(client.save_state("inside").result().path), outside)
    (server.checkpoints / "link").symlink_to(server.folder / "outside")
    paths = [
        "tinker://../../outside/weights/name",
        "tinker://../weights/name",
        "tinker://link/weights/name",
        f"tinker://{client.model_id}/../..",
        f"tinker://{outside}",
        str(outside),
    ]
    for path in paths:
        with pytest.raises(tinker.RequestFailedError, match=r"form|name|link"):
            service.create_training_client_from_state(path).result()
    for name in ("../x", "..", "/x", "a/b", "", "x" * 300, "a\0"):
        with pytest.raises(tinker.RequestFailedError, match="valid name"):
            client.save_state(name).result()

    (server.checkpoints / "link").unlink()
    shutil.copytree(server.folder / "outside", server.checkpoints / "copied")
    assert service.create_training_client_from_state("tinker://copied/weights/name").result().get_info().lora_rank == 4


def test_eval_export_and_serve_take_a_checkpoint(server, client, project, files, tmp_path):
    train(client, 12)
    folder = server.folder_of(client.save_state("final").result().path)
    expected = reference_logprobs(reference_model(files, read_peft_folder(folder), Lora(rank=4)), PROMPT, REPLY)

    exported = commands.run("export", folder, "merged", "--merge", cwd=tmp_path)
    assert exported.returncode == 0, exported.stderr
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert reference_logprobs(merged, PROMPT, REPLY).tolist() == pytest.approx(expected.tolist(), abs=1e-3)

    evaluated = commands.run("eval", project.config, project.with_eval, "--adapter", folder, "--json", cwd=tmp_path)
    assert evaluated.returncode == 0, evaluated.stderr
    assert str(folder) in evaluated.stdout

    messages = [{"role": "user", "content": "a"}]
    prompt = files.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    greedy = merged.generate(**prompt, max_new_tokens=4, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    log = tmp_path / "serve.log"
    with commands.running("serve", folder, "--port", "0", log=log):
        address = wait_until(lambda: re.search(r"http://\S+/v1", log.read_text()))[0]
        body = json.dumps({"messages": messages, "max_tokens": 4, "temperature": 0}).encode()
        request = urllib.request.Request(f"{address}/chat/completions", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            reply = json.load(response)["choices"][0]["message"]["content"]
    assert reply.strip() == files.tokenizer.decode(greedy).strip()


def path_to_resume_from(client):
    with pytest.raises(tinker.NotFoundError, match="gone") as refusal:
        train(client)
    return re.search(r"tinker://[\w:/-]+", str(refusal.value))[0]


def test_client_resumes_after_a_kill_and_loses_no_step_after_a_stop_or_when_idle(tmp_path, files, client):
    expected = train(client, 5)
    with TinkerServer(tmp_path, files.name) as server, server.service_client() as service:
        client = service.create_lora_training_client(files.name, rank=4, seed=0).result()
        losses = train(client, 2)
        sampler = service.create_sampling_client(client.save_state("two").result().path).result()
        logprobs = sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result()
        train(client)
        server.kill()
        server.start()
        assert sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result() == logprobs
        client = service.create_training_client_from_state_with_optimizer(path_to_resume_from(client)).result()
        losses += train(client)

        psutil.Process(server.process.pid).send_signal(signal.SIGTERM)
        assert commands.exit_status(server.process) == 0
        server.overrides = ["tinker.idle_timeout=2"]
        server.start()
        client = service.create_training_client_from_state_with_optimizer(path_to_resume_from(client)).result()
        losses += train(client)

        wait_until(lambda: "is freed" in server.log.read_text())
        client = service.create_training_client_from_state_with_optimizer(path_to_resume_from(client)).result()
        assert losses + train(client) == expected


@pytest.mark.parametrize("renames_before_crash", [0, 1, 2])
def test_crash_in_an_overwrite_leaves_the_old_checkpoint_or_the_new_whole(tmp_path, monkeypatch, renames_before_crash):
    store = CheckpointStore(tmp_path / "live")
    store.write(PATH, {"a": b"old", "b": b"old"}, CheckpointRecord(), overwrite=False)
    rename = Path.rename
    moments = []

    def copy_the_folder():
        moments.append(shutil.copytree(store.root, tmp_path / f"crashed-{len(moments)}"))

    def rename_and_copy(source, target):
        if not moments:
            copy_the_folder()
        rename(source, target)
        copy_the_folder()

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_and_copy)
        store.write(PATH, {"a": b"new", "b": b"new"}, CheckpointRecord(), overwrite=True)
    crashed = CheckpointStore(moments[renames_before_crash])
    crashed.recover()
    expected = b"new" if renames_before_crash == 2 else b"old"
    assert [(crashed.folder(PATH) / name).read_bytes() for name in "ab"] == [expected] * 2
    assert [each.name for each in crashed.folder(PATH).parent.iterdir()] == ["name"]


def test_only_an_expired_checkpoint_is_deleted_and_a_damaged_record_is_named(tmp_path):
    store = CheckpointStore(tmp_path)
    hour = timedelta(hours=1)
    for name, expires_at in {"past": now() - hour, "future": now() + hour, "never": None, "name": None}.items():
        store.write(TinkerPath("run", "weights", name), {}, CheckpointRecord(expires_at=expires_at), overwrite=False)
    (store.folder(PATH) / "checkpoint.json").write_text("{")
    store.delete_expired()
    assert sorted(each.name for each in store.folder(PATH).parent.iterdir()) == ["future", "name", "never"]
    with pytest.raises(UserError, match=r"checkpoint\.json is damaged"):
        store.record(PATH)
