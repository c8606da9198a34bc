"""What a real learner and worker say of themselves."""

import asyncio
import json
import re
import socket
import threading
import time

import pytest

from asyncrl.cli.status import of_folder, of_learner
from asyncrl.learner import loop
from asyncrl.learner.discovery import scrape_address
from asyncrl.monitoring.status import Status
from asyncrl.protocol.keys import WorkerKey, issue_key, revoke_key
from asyncrl.protocol.messages import MetricsPort
from asyncrl.runtime.errors import UserError
from benchmarks.harness.runs import until, wait_until
from benchmarks.harness.scraping import free_port, get, scrape
from tests.commands import run
from tests.envs.scripted import env_keys

QUICK = "async def reward(completion): return len(completion)"
SLOW = "import asyncio\nasync def reward(completion): return await asyncio.sleep(0.3, len(completion))"


def workers_port(port):
    targets = json.loads(get(port, "/targets")[1])
    return int(targets[0]["targets"][0].rpartition(":")[2]) if targets else None


async def test_metrics_agree_with_the_runs_own_record(project):
    port = free_port()
    project.write_code(QUICK)
    project.write_rows([{"prompt": f"Say {n}."} for n in range(6)] + [{"prompt": ""}])
    keys = "steps=", "env.letters.follow=true", "learner.checkpoint_every=2", "eval.every=3", project.with_eval
    async with project.learner(f"learner.metrics_port={port}", *keys) as learner:
        learner.add_worker()
        await until(lambda: len(project.metrics()) == 4 and scrape(port).get("checkpoint_step") == 2)
        ours, theirs, lines = scrape(port), scrape(await until(lambda: workers_port(port))), project.metrics()[1:]
        assert [get(each, "/readyz") for each in (port, workers_port(port))] == [(200, "ok\n")] * 2
    last, tokens = lines[-1], sum(line["sampled_tokens"] for line in lines)
    assert (ours["step"], ours["reward letters"], ours["eval_reward letters"]) == (
        3,
        last["reward"],
        last["eval_reward"],
    )
    for fate in ("trained", "no_signal", "failed"):
        assert ours[f"groups_total letters {fate}"] == sum(each["fate"] == fate for each in project.rollouts())
    assert (ours["groups_total letters failed"], ours["workers ready"], theirs["grading_errors_total letters"]) == (
        1,
        1,
        1,
    )
    assert (ours["reply_tokens_count letters"], ours["reply_tokens_sum letters"]) == (24, tokens)
    assert theirs["worker_sampled_tokens_total"] > tokens
    assert ours["weights_sent_bytes_total"] >= theirs["weights_received_bytes_total"] > 0
    assert "kl" not in ours
    assert all(
        each["sampling_began"] <= each["sampling_ended"] <= each["training_began"] < each["elapsed"] for each in lines
    )


@pytest.mark.parametrize(
    ("cause", "code", "keys"),
    [
        ("workers", SLOW, ["env.letters.concurrency=1"]),
        ("workers", SLOW, [*env_keys("kind=judged", "judge.function=reward.py:reward", "judge.concurrency=1")]),
        ("max_lag", SLOW, ["max_lag=0"]),
        ("learner", QUICK, []),
        ("data", QUICK, ["env.letters.follow=true"]),
    ],
)
async def test_status_names_the_bottleneck(project, monkeypatch, cause, code, keys):
    update = loop.update
    monkeypatch.setattr(loop, "update", lambda *each: time.sleep(0.6 * (cause == "learner")) or update(*each))
    monkeypatch.chdir(project.folder)
    project.write_code(code)
    project.write_rows([{"prompt": f"Say {n}."} for n in range(8)])
    async with project.learner("steps=", "sampling.max_tokens=1", *keys) as learner:
        learner.add_worker()
        await until(lambda: len(project.metrics()) >= 4 and of_folder(project.run).bottleneck == cause)
        status = await of_learner(learner.address.result(), learner.key)
    assert (status.state, status.bottleneck, len(status.workers)) == ("running", cause, 1)
    assert (status.workers_wanted > 1, "Add workers" in status.advice) == (cause == "workers",) * 2
    assert of_folder(project.run).state == "stopped"


async def test_status_of_a_finished_run_and_of_one_that_was_killed(project):
    last = (await project.train(project.with_eval))[-1]
    status = json.loads(run("status", "run", "--json", cwd=project.folder)[1])
    assert (status["state"], status["step"], status["eval_reward"]) == ("finished", 3, last["eval_reward"])
    assert (sum(status["fates"].values()), status["checkpoint_step"]) == (6, 3)
    assert re.search(r"(?s)step 3 of 3.*The bottleneck was", run("status", "run", cwd=project.folder)[1])
    (project.run / "status.json").write_text(json.dumps(status | {"state": "running", "time": time.time()}))
    assert of_folder(project.run).state == "killed"


async def test_run_that_refills_without_end_asks_for_no_workers(project):
    project.write_code("async def reward(completion): return 0")
    async with project.learner("refill=true") as learner:
        learner.add_worker()
        await until(lambda: (project.run / "status.json").exists() and of_folder(project.run).bottleneck == "data")
        status = of_folder(project.run)
    assert (status.workers_wanted, "no group has signal" in status.advice) == (1, True)


def test_groups_that_do_not_come_back_are_not_blamed_on_max_lag():
    status = Status(state="running", time=0, step=9, step_seconds=5, bottleneck="max_lag", seconds_without_group=90)
    assert "No group has come back for 1m30s" in status.advice


def test_silent_workers_problems_are_not_blamed_on_max_lag():
    worker = {"name": "lost", "ready": True, "leases": 3, "version": 1, "full": 0, "silent_seconds": 20}
    for changes, advice in (({}, "lost holds"), ({"leases": 0}, "Raise"), ({"silent_seconds": 1}, "Raise")):
        status = Status(state="running", time=0, step=9, bottleneck="max_lag", workers=[worker | changes])
        assert advice in status.advice


async def test_status_is_only_for_key_holders(project):
    async with project.learner() as learner:
        key = WorkerKey.read(issue_key(project.run, "old"))
        assert (await of_learner(learner.address.result(), key)).workers == []
        revoke_key(project.run, "old")
        with pytest.raises(UserError, match="refused this key"):
            await of_learner(learner.address.result(), key)


async def test_learner_that_gets_nowhere_is_unhealthy_until_it_does(project):
    port = free_port()
    async with project.learner("steps=", f"learner.metrics_port={port}", "learner.health_timeout=1") as learner:
        await until(lambda: "s for a worker" in get(port, "/healthz")[1])
        assert (get(port, "/healthz")[0], scrape(port)["healthy"], scrape(port)["workers_wanted"]) == (503, 0, 1)
        learner.add_worker()
        await until(lambda: project.metrics() and get(port, "/healthz")[0] == 200)


async def test_blocked_loop_fails_the_health_check_which_names_the_line(project):
    ports, gate, said = [free_port(), free_port()], project.folder / "gate", []
    project.write_code(f"""import os, time
async def reward(completion):
    while not os.path.exists({str(gate)!r}): time.sleep(0.01)
    return 1""")

    def watch():
        try:
            said.extend(wait_until(lambda p=p: "reward.py" in (a := get(p, "/healthz"))[1] and a, 25) for p in ports)
        finally:
            gate.touch()

    threading.Thread(target=watch).start()
    keys = [
        f"{t}.{key}"
        for t, port in zip(("learner", "rollout"), ports, strict=True)
        for key in (f"metrics_port={port}", "health_timeout=1")
    ]
    await project.train(*keys)
    assert [(status, bool(re.search("blocked.*reward.py line 3", text))) for status, text in said] == [(503, True)] * 2


async def test_worker_that_has_no_learner_is_healthy_and_not_ready(project):
    from asyncrl.rollout.worker import run_worker

    port, stop, key = free_port(), asyncio.Event(), WorkerKey.read(issue_key(project.folder))
    worker = asyncio.create_task(
        run_worker(f"tcp://127.0.0.1:{free_port()}", key, [f"rollout.metrics_port={port}"], stop)
    )
    await until(lambda: "no word from the learner" in get(port, "/readyz")[1])
    assert [get(port, path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 503, 404]
    stop.set()
    await worker
    assert get(port, "/healthz")[0] == 0


async def test_port_that_is_taken_is_named(project):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match=r"learner\.metrics_port"):
        await project.train(f"learner.metrics_port={taken.getsockname()[1]}")


@pytest.mark.parametrize(
    ("host", "address", "seen_from", "expected"),
    [
        ("127.0.0.1", None, "127.0.0.1", "127.0.0.1:80"),
        ("127.0.0.1", None, "192.0.2.7", None),
        ("0.0.0.0", None, "192.0.2.7", "192.0.2.7:80"),
        ("::", None, "2001:db8::7", "[2001:db8::7]:80"),
        ("127.0.0.1", "gpu7:9000", "192.0.2.7", "gpu7:9000"),
        ("a/b", None, "192.0.2.7", None),
    ],
)
def test_worker_is_listed_where_it_can_be_reached(host, address, seen_from, expected):
    assert scrape_address(MetricsPort(host=host, port=80, address=address), seen_from) == expected


async def test_json_logs_are_json_throughout(project, monkeypatch, capsys):
    monkeypatch.setenv("ASYNCRL_JSON_LOGS", "1")
    lines = await project.train()
    logged = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [each["metrics"]["reward"] for each in logged if "metrics" in each] == [line["reward"] for line in lines]
    status, _, errors = run("learner", "nothing.toml", "--json-logs", cwd=project.folder)
    assert (status, json.loads(errors)["level"]) == (1, "error")
