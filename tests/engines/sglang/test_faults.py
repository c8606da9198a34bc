"""Tests how the engine supervises its server, on a stand-in that shows faults on demand."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from asyncrl.engines.sglang import server
from asyncrl.runtime.errors import UserError
from asyncrl.types import SamplingParams
from benchmarks.harness.runs import is_alive, until, wait_until
from benchmarks.harness.tiny import make_trainer
from tests.engines.contract import PROMPT
from tests.engines.sglang.servers import running_engine, server_folder, server_processes, start_and_stop_engine

# The flag is spelt in two parts so that `server_processes` does not take this program for the server.
WORKER = """
import asyncio, sys
from asyncrl.engines.sglang.process import started
async def main():
    async with started([*sys.argv[1].split(), "--model-" + "path", ""], []):
        await asyncio.Event().wait()
asyncio.run(main())
"""


@pytest.fixture
def standin(tmp_path):
    """A function that takes a fault for each start, and returns the override that runs the stand-in."""

    def override(*faults):
        (tmp_path / "faults").write_text(" ".join(faults))
        program = Path(__file__).with_name("standin.py")
        return f"rollout.sglang.command={sys.executable} {program} --faults {tmp_path}/faults"

    return override


async def test_stuck_unload_restarts_the_server_and_sampling_goes_on(project, files, standin):
    reports = []
    adapter = make_trainer(files).snapshot()
    settings = [standin("stuck-unload"), "rollout.sglang.stall_timeout=2"]
    async with running_engine(project, files, *settings, reports=reports) as engine:
        first_server = server_processes()
        await engine.load(1, adapter)
        await engine.load(2, adapter)
        await engine.unload(1)
        reply = await engine.sample(PROMPT, SamplingParams(2))
        assert reply.versions == [2, 2]

        await until(lambda: any("/unload_lora_adapter" in report for report in reports))
        await engine.load(3, adapter)
        reply = await engine.sample(PROMPT, SamplingParams(2))
        assert reply.versions == [3, 3]
        assert len(first_server) == 2
        assert not any(map(is_alive, first_server))


async def test_server_that_keeps_dying_ends_the_worker(project, files, standin):
    with pytest.raises(UserError, match="4 times"):
        async with running_engine(project, files, standin(*["dies"] * 9)) as engine:
            await engine.sample(PROMPT, SamplingParams(1))


async def test_logprobs_that_are_not_numbers_fail_the_reply(project, files, standin):
    async with running_engine(project, files, standin("nan")) as engine:
        with pytest.raises(UserError, match="not finite"):
            await engine.sample(PROMPT, SamplingParams(1))


async def test_server_that_returns_no_routes_still_samples_and_is_reported_once(project, family_files, standin):
    reports = []
    async with running_engine(project, family_files("mixtral"), standin(), reports=reports) as engine:
        replies = [await engine.sample(PROMPT, SamplingParams(2)) for _ in range(2)]
    assert [(reply.tokens, reply.routes) for reply in replies] == [([7, 7], None)] * 2
    assert sum("--enable-return-routed-experts" in report for report in reports) == 1


async def test_failed_start_shows_the_servers_last_output_without_its_keys(project, files, standin, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c")
    with pytest.raises(UserError, match=r"(?s)status 1.*CUDA out of memory") as error:
        await start_and_stop_engine(project, files, standin("no-start"), "rollout.gpus=[2, 1]")
    assert "{'api-key': '<key>', 'admin-api-key': '<key>'} gpus: GPU-c,GPU-b" in str(error.value)


async def test_slow_start_is_reported_until_it_times_out(project, files, standin, monkeypatch):
    monkeypatch.setattr(server, "_PROGRESS_SECONDS", 0.1)
    reports = []
    settings = [standin("never-ready"), "rollout.sglang.start_timeout=3"]
    with pytest.raises(UserError, match=r"rollout\.sglang\.start_timeout"):
        await start_and_stop_engine(project, files, *settings, reports=reports)
    assert any("Waiting for SGLang" in report for report in reports)
    assert server_processes() == []


@pytest.mark.parametrize(
    ("fault", "setting", "message"),
    [
        ("bad-flag", "args=--bogus", r"--bogus.*rollout\.sglang\.args"),
        ("none", "command=/nowhere/python", r"/nowhere/python.*rollout\.sglang\.command"),
    ],
)
async def test_start_that_fails_names_the_setting(project, files, standin, fault, setting, message):
    with pytest.raises(UserError, match=message):
        await start_and_stop_engine(project, files, standin(fault), f"rollout.sglang.{setting}")
    assert server_processes() == []


def test_server_does_not_outlive_a_worker_that_is_killed(standin):
    _, _, command = standin().partition("=")
    with subprocess.Popen([sys.executable, "-c", WORKER, command]) as worker:
        try:
            wait_until(lambda: len(server_processes(worker.pid)) == 2)
            descendants = psutil.Process(worker.pid).children(recursive=True)
            folder = server_folder(server_processes(worker.pid)[0])
        finally:
            worker.kill()
    wait_until(lambda: not any(map(is_alive, descendants)), 10)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("targets", "lacking"), [(["q_proj"], "v_proj"), (["v_proj"], "q_proj"), (["up_proj"], "gate_proj")]
)
async def test_targets_that_sglang_would_mishandle_are_refused_before_it_starts(project, files, targets, lacking):
    with pytest.raises(UserError, match=rf"without {lacking}.*lora\.targets"):
        await start_and_stop_engine(project, files, f"lora.targets={targets}")


@pytest.mark.parametrize(("overrides", "value"), [([], None), (["rollout.memory_fraction=0.3"], "0")])
async def test_server_with_a_share_accepts_gpus_that_are_unequally_full(project, files, standin, overrides, value):
    async with running_engine(project, files, standin(), *overrides):
        assert server_processes()[0].environ().get("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK") == value
