"""Tests real servers that a worker starts and watches."""

import asyncio
from collections import Counter

import psutil
import pytest

from asyncrl.runtime.errors import UserError
from asyncrl.types import SamplingParams
from benchmarks.harness.runs import is_alive, until, wait_until
from benchmarks.harness.tiny import make_trainer, reference_model
from tests import commands
from tests.engines.contract import PROMPT, TOKENS, gap
from tests.engines.sglang.servers import (
    SERVE,
    ServerApi,
    running_engine,
    server_folder,
    server_processes,
    start_and_stop_engine,
)

pytestmark = pytest.mark.sglang

COMMAND = f"rollout.sglang.command={SERVE}"
SWAPS = 200


def listening_addresses(processes):
    connections = [connection for process in processes for connection in process.net_connections()]
    return {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}


def count_adapter_folders(folder):
    return len(list(folder.glob("asyncrl-*")))


async def swap_under_load(engine, adapters, api, folder):
    """Publishes version after version while eight requests keep sampling, and returns their replies.

    After each swap, the server must hold only a few adapters, in memory and on disk.
    """
    replies = []
    done = asyncio.Event()

    async def keep_sampling(length):
        while not done.is_set():
            replies.append(await engine.sample(PROMPT, SamplingParams(length)))

    await engine.load(1, adapters[1])
    async with asyncio.TaskGroup() as tasks:
        for length in (2, 2, 3, 5, 8, 13, 21, 34):
            tasks.create_task(keep_sampling(length))
        for version in range(2, SWAPS + 2):
            await engine.load(version, adapters[version % len(adapters)])
            await engine.unload(version - 1)
            await until(lambda version=version: any(version in reply.versions for reply in replies[-20:]))
            assert count_adapter_folders(folder) <= 5
            assert 1 <= len(await asyncio.to_thread(api.adapters)) <= 5
        done.set()
    return replies


async def test_200_swaps_under_load_then_a_wedged_server_is_replaced_and_none_is_left(project, files):
    """Several promises share one test because each start of the server is slow."""
    adapters = [make_trainer(files, seed=seed).snapshot() for seed in range(3)]
    reports = []
    async with running_engine(project, files, COMMAND, "rollout.sglang.stall_timeout=10", reports=reports) as engine:
        first = server_processes()
        first_folder = server_folder(first[0])
        client = (await engine._server.connection()).client
        assert listening_addresses(first) == {"127.0.0.1"}
        assert client.admin_key not in " ".join(first[0].cmdline())

        replies = await swap_under_load(engine, adapters, ServerApi(client.url, client.api_key), first_folder)
        assert len({version for reply in replies for version in reply.versions}) >= SWAPS
        assert server_processes()[0] == first[0]
        await until(lambda: count_adapter_folders(first_folder) == 1)

        scheduler = next(process for process in first if "scheduler" in " ".join(process.cmdline()))
        scheduler.suspend()
        replies.append(await engine.sample(PROMPT, SamplingParams(4)))
        assert any("sampled nothing for 10 s" in report for report in reports)
        second = server_processes()
        second_folder = server_folder(second[0])

    await until(lambda: not any(map(is_alive, first + second)))
    assert not first_folder.exists()
    assert not second_folder.exists()
    models = [reference_model(files, adapter) for adapter in adapters]
    of_one_version = [reply for reply in replies if len(set(reply.versions)) == 1]
    assert max(gap(models[reply.versions[0] % len(models)], TOKENS, reply) for reply in of_one_version) < 1e-4


async def test_raw_logprobs_are_refused_at_the_start(project, files, monkeypatch):
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
    with pytest.raises(UserError, match="SGLANG_RETURN_ORIGINAL_LOGPROB"):
        await start_and_stop_engine(project, files, COMMAND)
    assert server_processes() == []


def test_sglang_killed_in_mid_run_is_restarted_and_no_problem_is_lost(project):
    log = project.folder / "log"
    settings = [COMMAND, "steps=", "epochs=6", "rollout.engine=sglang", "learner.probe_every=3"]
    with commands.running("train", project.config, *settings, log=log) as launcher:
        wait_until(lambda: len(project.metrics()) >= 5, 300)
        first = server_processes(launcher.pid)
        first[0].kill()
        assert len(project.metrics()) < 50
        wait_until(lambda: len(project.metrics()) >= 55, 300)
        descendants = first + psutil.Process(launcher.pid).children(recursive=True)
        assert commands.exit_status(launcher) == 0
    wait_until(lambda: not any(map(is_alive, descendants)), 30)

    times_trained = Counter(rollout["problem"]["n"] for rollout in project.rollouts() if rollout["fate"] != "failed")
    assert times_trained == dict.fromkeys(range(20), 6)
    lines = project.metrics()
    assert not any(line["error"] or line["lost"] for line in lines)
    assert 0 < max(line["logprob_gap"] or 0 for line in lines[20:]) < 1e-3
    assert "Starting it again" in log.read_text()
    assert "Sampling with SGLang" in log.read_text()
