"""Real servers that a worker starts and watches."""

import asyncio
from collections import Counter

import pytest

from asyncrl.runtime.errors import UserError
from asyncrl.types import SamplingParams
from tests.engines.contract import PROMPT, TOKENS, gap
from tests.engines.sglang.servers import SERVE, Running, running, server_folder, server_processes
from tests.runs import is_alive, started, until, wait_until
from tests.tiny import make_trainer, reference_model

pytestmark = pytest.mark.sglang

COMMAND = f"rollout.sglang.command={SERVE}"


async def test_200_swaps_under_load_then_a_wedged_server_is_replaced_and_none_is_left(project, files):
    adapters = [make_trainer(files, seed=seed).snapshot() for seed in range(3)]
    replies, reports, loaded, stored = [], [], [], []
    async with running(project, files, COMMAND, "rollout.sglang.stall_timeout=10", reports=reports) as engine:
        first = server_processes()
        folder, client = server_folder(first[0]), (await engine._server.connection()).client
        listening = [c.laddr.ip for process in first for c in process.net_connections() if c.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}
        assert client.admin_key not in " ".join(first[0].cmdline())

        async def keep_sampling(length):
            while len(loaded) < 200:
                replies.append(await engine.sample(PROMPT, SamplingParams(length)))

        await engine.load(1, adapters[1])
        async with asyncio.TaskGroup() as tasks:
            for length in (2, 2, 3, 5, 8, 13, 21, 34):
                tasks.create_task(keep_sampling(length))
            for version in range(2, 202):
                await engine.load(version, adapters[version % 3])
                await engine.unload(version - 1)
                await until(lambda version=version: any(version in reply.versions for reply in replies[-20:]))
                stored.append(len(list(folder.glob("asyncrl-*"))))
                models = await asyncio.to_thread(Running(client.url).get, "/v1/models", key=client.api_key)
                loaded.append(len(models["data"]) - 1)
        assert max(loaded + stored) <= 5
        assert len({version for reply in replies for version in reply.versions}) >= 200
        assert server_processes()[0] == first[0]
        await until(lambda: len(list(folder.glob("asyncrl-*"))) == 1)

        next(process for process in first if "scheduler" in " ".join(process.cmdline())).suspend()
        replies.append(await engine.sample(PROMPT, SamplingParams(4)))
        assert any("has sampled nothing for 10 s" in report for report in reports)
        second = server_processes()
        folders = folder, server_folder(second[0])
    await until(lambda: not any(map(is_alive, first + second)))
    assert not any(each.exists() for each in folders)
    models = [reference_model(files, adapter) for adapter in adapters]
    whole = [reply for reply in replies if len(set(reply.versions)) == 1]
    assert max(gap(models[reply.versions[0] % 3], TOKENS, reply) for reply in whole) < 1e-4


async def test_raw_logprobs_are_refused_at_the_start(project, files, monkeypatch):
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
    with pytest.raises(UserError, match="Unset SGLANG_RETURN_ORIGINAL_LOGPROB"):
        async with running(project, files, COMMAND):
            pass
    assert server_processes() == []


def test_sglang_killed_in_mid_run_is_restarted_and_no_problem_is_lost(project):
    log, settings = project.folder / "log", ("steps=", "epochs=6", "rollout.engine=sglang", "learner.probe_every=3")
    with started("train", project.config, COMMAND, *settings, log=log) as launcher:
        wait_until(lambda: len(project.metrics()) >= 5, 300)
        first = server_processes(launcher.pid)
        first[0].kill()
        assert len(project.metrics()) < 50
        wait_until(lambda: len(project.metrics()) >= 55, 300)
        family = first + launcher.children(recursive=True)
        assert launcher.wait(120) == 0
    wait_until(lambda: not any(map(is_alive, family)), 30)
    assert Counter(each["problem"]["n"] for each in project.rollouts() if each["fate"] != "failed") == Counter(
        6 * list(range(20))
    )
    assert sum(line["error"] + line["lost"] for line in project.metrics()) == 0
    assert 0 < max(line["logprob_gap"] or 0 for line in project.metrics()[20:]) < 1e-3
    for news in ("Waiting for SGLang", "Starting it again", "Sampling with SGLang"):
        assert news in log.read_text()
