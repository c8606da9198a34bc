"""Runs the short forms of the fault benchmarks. Each benchmark asserts what it promises."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import bad_days, chaos, crash_points, fleet, flood, soak, waiting
from benchmarks.harness.audit import audit
from benchmarks.harness.cluster import local_cluster
from benchmarks.harness.namespaces import in_namespaces
from benchmarks.harness.runs import wait_until

ROOT = Path(__file__).parent.parent


@pytest.mark.system
async def test_nothing_is_lost_or_doubled_whatever_is_killed_frozen_or_cut_off(project):
    happened = await chaos.train_through_faults(project, len(chaos.EVENTS), seed=0)
    assert happened.keys() == {*chaos.EVENTS, "confirmed change"}
    audit(project, len(chaos.EVENTS) * chaos.PROBLEMS_PER_EVENT)


@pytest.mark.system
def test_run_resumes_whole_after_a_crash_at_any_write_that_loses_what_was_not_synced(project):
    assert "20 were resumed" in crash_points.crash_and_resume(project, count=20)


@pytest.mark.system
def test_run_ends_whole_after_the_disk_fills_at_any_write(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    creating_the_ledger = ["13", "14", "15", "16"]
    command = [sys.executable, "-m", "benchmarks.full_disk_points", "--sample", "10", *creating_the_ledger]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert "Each try ended intact" in result.stdout, result.stdout + result.stderr


def test_store_keeps_long_replies_whole_and_stays_within_its_budget(tmp_path):
    assert "bytes a token" in soak.store_long_replies(tmp_path, steps=6, budget=40 * 10**6)


@pytest.mark.system
def test_nothing_grows_but_the_record(project):
    report, _ = soak.soak(project, steps=300)
    assert "bytes a step" in report


@pytest.mark.system
def test_bad_messages_are_rejected_or_cut_off_and_counted_while_training_goes_on(project):
    assert "2000 rejected and 2 cut off" in flood.flood(project, malformed=2000, oversized=2, seed=0)


@pytest.mark.system
@pytest.mark.parametrize(("benchmark_name", "arguments"), [("partition", ["8"]), ("full_disk", ["2"])])
def test_run_outlasts(benchmark_name, arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = in_namespaces([sys.executable, "-m", f"benchmarks.{benchmark_name}", *arguments])
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    logs = "".join(log.read_text() for log in tmp_path.glob("*/log"))
    assert "equal bit for bit" in result.stdout, result.stderr + logs


@pytest.mark.system
def test_worker_whose_block_cannot_be_interrupted_ends_and_names_the_place(project):
    project.write_code("import itertools\nasync def reward(completion):\n    return sum(itertools.count())")
    with local_cluster(project, "rollout.block_timeout=1") as cluster:
        cluster.start_learner()
        worker = cluster.start_worker()
        wait_until(lambda: not worker.is_alive())
    assert worker.exitcode < 0
    assert 'reward.py", line 3 in reward' in cluster.log.read_text()


@pytest.mark.system
def test_one_worker_holds_a_thousand_episodes_that_wait_on_a_tool_and_goes_on_with_others(project):
    assert "1000 episodes waited" in waiting.train_beside_waiting_episodes(project, "plain", steps=10)


@pytest.mark.system
async def test_fleet_is_served_though_one_worker_returns_nothing(project):
    assert "No lease was lost" in await fleet.serve_workers(project, workers=16, seconds=4)


@pytest.mark.system
async def test_every_sound_row_is_trained_once_through_faults_commands_and_kills(project):
    assert "equal bit for bit" in await bad_days.train_through_bad_days(project, minutes=0, seed=0)
