"""Supervision, on a stand-in."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from asyncrl.runtime.errors import UserError
from asyncrl.types import SamplingParams
from tests.engines.contract import PROMPT
from tests.engines.sglang.servers import running, server_folder, server_processes
from tests.runs import is_alive, until, wait_until
from tests.tiny import make_trainer


@pytest.fixture
def standin(tmp_path):
    def command(*faults):
        (tmp_path / "faults").write_text(" ".join(faults))
        program = Path(__file__).with_name("standin.py")
        return f"rollout.sglang.command={sys.executable} {program} --faults {tmp_path}/faults"

    return command


async def test_stuck_unload_restarts_the_server_and_sampling_goes_on(project, files, standin):
    reports, adapter = [], make_trainer(files).snapshot()
    async with running(
        project, files, standin("stuck-unload"), "rollout.sglang.stall_timeout=2", reports=reports
    ) as engine:
        first = server_processes()
        await engine.load(1, adapter)
        await engine.load(2, adapter)
        await engine.unload(1)
        assert (await engine.sample(PROMPT, SamplingParams(2))).versions == [2, 2]
        await until(lambda: any("/unload_lora_adapter had no answer" in report for report in reports))
        await engine.load(3, adapter)
        assert (await engine.sample(PROMPT, SamplingParams(2))).versions == [3, 3]
        assert len(first) == 2
        assert not any(map(is_alive, first))


async def test_server_that_keeps_dying_ends_the_worker(project, files, standin):
    with pytest.raises(UserError, match="4 times with no reply between"):
        async with running(project, files, standin(*["dies"] * 9)) as engine:
            await engine.sample(PROMPT, SamplingParams(1))


async def test_logprobs_that_are_not_numbers_fail_the_reply(project, files, standin):
    async with running(project, files, standin("nan")) as engine:
        with pytest.raises(UserError, match="not finite"):
            await engine.sample(PROMPT, SamplingParams(1))


async def test_failed_start_shows_the_servers_last_words_without_its_keys(project, files, standin, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c")
    with pytest.raises(UserError, match=r"(?s)exited with status 1 before it was ready.*CUDA out of memory") as error:
        async with running(project, files, standin("no-start"), "rollout.gpus=[2, 1]"):
            pass
    assert "{'api-key': '<key>', 'admin-api-key': '<key>'} gpus: GPU-c,GPU-b" in str(error.value)


@pytest.mark.parametrize(
    ("fault", "setting", "message"),
    [
        ("never-ready", "start_timeout=2", r"Raise rollout\.sglang\.start_timeout"),
        ("bad-flag", "args=--bogus", r"refuses its flags: .*--bogus\. See rollout\.sglang\.args"),
        ("none", "command=/nowhere/python", r"Mend rollout\.sglang\.command"),
    ],
)
async def test_start_that_fails_names_the_setting(project, files, standin, fault, setting, message):
    with pytest.raises(UserError, match=message):
        async with running(project, files, standin(fault), f"rollout.sglang.{setting}"):
            pass
    assert server_processes() == []


def test_server_does_not_outlive_a_worker_that_is_killed(standin):
    code = """
import asyncio, sys
from asyncrl.engines.sglang.process import started
async def main():
    async with started([*sys.argv[1].split(), "--model-" + "path"], []):
        await asyncio.Event().wait()
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", code, standin().partition("=")[2]]) as worker:
        try:
            wait_until(lambda: len(server_processes(worker.pid)) == 2)
            family, folder = psutil.Process(worker.pid).children(True), server_folder(server_processes(worker.pid)[0])
        finally:
            worker.kill()
    wait_until(lambda: not any(map(is_alive, family)), 10)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("targets", "lacking"), [(["q_proj"], "v_proj"), (["v_proj"], "q_proj"), (["up_proj"], "gate_proj")]
)
async def test_targets_that_sglang_would_mishandle_are_refused_before_it_starts(project, files, targets, lacking):
    with pytest.raises(UserError, match=f"without {lacking}. Add it to lora.targets"):
        async with running(project, files, f"lora.targets={targets}"):
            pass
