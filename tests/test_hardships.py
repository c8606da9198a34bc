"""The short forms of the trials in benchmarks/, each of which asserts what it promises."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import chaos, fleet, flood, soak, waiting
from benchmarks.processes import processes
from tests.audit import audit
from tests.runs import wait_until


@pytest.mark.system
async def test_nothing_is_lost_or_doubled_whatever_is_killed_frozen_or_cut_off(project):
    happened = await chaos.torment(project, len(chaos.EVENTS), seed=0)
    assert happened.keys() == set(chaos.EVENTS)
    audit(project, len(chaos.EVENTS) * chaos.PROBLEMS_AN_EVENT)


def test_store_keeps_long_replies_whole_and_stays_within_its_budget(tmp_path):
    assert "bytes a token" in soak.long_replies(tmp_path, 6, 40 * 10**6)


@pytest.mark.system
def test_nothing_grows_but_the_record(project):
    assert "bytes a step" in soak.soak(project, 400)


@pytest.mark.system
def test_bad_messages_are_rejected_or_cut_off_and_counted_while_training_goes_on(project):
    assert "9996 rejected and 4 cut off" in flood.flood(project, 4, seed=0)


@pytest.mark.system
@pytest.mark.parametrize(("trial", "size"), [("partition", 8), ("full_disk", 2)])
def test_run_outlasts(trial, size, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    line = [sys.executable, "-m", f"benchmarks.{trial}", str(size)]
    result = subprocess.run(line, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False)
    assert "equal bit for bit" in result.stdout, result.stderr + "".join(f.read_text() for f in tmp_path.glob("*/log"))


@pytest.mark.system
def test_worker_whose_block_cannot_be_interrupted_ends_and_names_the_place(project):
    project.write_code("import itertools\nasync def reward(completion):\n    return sum(itertools.count())")
    with processes(project, "rollout.block_timeout=1") as start:
        _, worker = start.learner(), start.worker()
        wait_until(lambda: not worker.is_alive())
    assert worker.exitcode < 0
    assert 'reward.py", line 3 in reward' in start.log.read_text()


@pytest.mark.system
def test_one_worker_holds_a_thousand_episodes_that_wait_on_a_tool_and_goes_on_with_others(project):
    assert "1000 episodes waited" in waiting.hold(project, "plain", 10)


@pytest.mark.system
async def test_fleet_is_served_though_one_worker_returns_nothing(project):
    assert "No lease was lost" in await fleet.trial(project, 16, 4)


@pytest.mark.system
def test_gpu_benchmark_runs_at_a_tiny_size():
    line = [sys.executable, "-m", "benchmarks.gpu", "tiny"]
    result = subprocess.run(line, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout.count('"trainer": "asyncrl"')) == (0, 2), result.stdout + result.stderr
