"""The GPU command's promises, on parts that need no GPU."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.gpu import ROOT
from benchmarks.gpu.__main__ import device_test_files
from benchmarks.gpu.runner import STOP_SECONDS, Part, run_parts, summarize


def shell(name, script, **options):
    return Part(name, ["sh", "-c", script], **options)


def run(folder, *parts, seconds=60):
    return run_parts(parts, time.monotonic() + seconds, folder, os.environ)


def statuses(results):
    return [result.status for result in results]


def test_run_carries_on_past_a_failure_a_crash_and_a_missing_program(tmp_path):
    missing = Part("missing", [str(tmp_path / "nothing")])
    results = run(tmp_path, shell("a", "exit 3"), shell("b", "kill -SEGV $$"), missing, shell("c", "true"))
    assert statuses(results) == ["failed", "crashed", "failed", "passed"]


def test_part_is_skipped_if_the_one_that_it_needs_failed(tmp_path):
    parts = [shell("bad", "false"), shell("good", "true"), shell("a", "true", needs="bad")]
    results = run(tmp_path, *parts, shell("b", "true", needs="good"))
    assert statuses(results) == ["failed", "passed", "skipped", "passed"]


def test_hang_is_killed_with_its_children_and_leaves_time_for_the_next_part(tmp_path):
    hang = shell("hang", "trap '' ABRT TERM; sleep 600 & echo $! > child; wait")
    results = run(tmp_path, hang, shell("next", "true", weight=59))
    assert statuses(results) == ["timed out", "passed"]
    child = int((tmp_path / "child").read_text())
    with pytest.raises(psutil.NoSuchProcess):
        for _ in range(500):
            if psutil.Process(child).status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(child)
            time.sleep(0.01)


def test_python_part_that_hangs_prints_where(tmp_path, capfd):
    script = "import time\ndef stuck_here(): time.sleep(600)\nstuck_here()"
    run(tmp_path, Part("hang", [sys.executable, "-S", "-c", script]), seconds=2)
    assert "in stuck_here" in capfd.readouterr().out


def test_deadline_is_kept_though_every_part_hangs(tmp_path):
    parts = [shell(str(number), "trap '' ABRT; sleep 600") for number in range(10)]
    started = time.monotonic()
    results = run(tmp_path, *parts, seconds=1)
    assert time.monotonic() - started < 1 + 2 * STOP_SECONDS
    assert set(statuses(results)) == {"timed out", "skipped"}


def test_time_that_a_part_leaves_goes_to_the_later_ones(tmp_path):
    results = run(tmp_path, shell("quick", "true", weight=1000), shell("slow", "sleep 0.3"))
    assert statuses(results) == ["passed", "passed"]


def test_output_is_shown_while_its_part_still_runs(tmp_path, monkeypatch):
    with (tmp_path / "shown").open("w") as shown:
        monkeypatch.setattr(sys, "stdout", shown)
        results = run(tmp_path, shell("a", "echo early; until grep -q early shown; do sleep 0.05; done"), seconds=20)
    assert statuses(results) == ["passed"]


@pytest.mark.parametrize(("script", "exit_status"), [("true", 0), ("false", 1)])
def test_summary_has_each_last_line_and_fails_if_a_part_did(tmp_path, capfd, script, exit_status):
    results = run(tmp_path, shell("a", f"echo first; echo 42 tokens; {script}"), shell("b", "true"))
    capfd.readouterr()
    assert summarize(results) == exit_status
    summary = capfd.readouterr().out
    assert "42 tokens" in summary
    assert "first" not in summary


def test_tests_that_take_a_device_are_found():
    areas = {name.split("/")[1] for name in device_test_files()}
    assert {"training", "engines"} <= areas


def test_command_keeps_its_limit_and_imports_neither_torch_nor_the_project():
    command = [sys.executable, "-X", "importtime", "-m", "benchmarks.gpu", "--seconds", "0"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "No time was left" in result.stdout.partition("Summary")[2]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "benchmarks.gpu.runner" in imported
    assert not imported & {"torch", "asyncrl", "tests"}


def test_terminated_command_stops_its_running_part():
    command = [sys.executable, "-m", "benchmarks.gpu", "tiny"]
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not process.children() and process.poll() is None:
            time.sleep(0.05)
        parts = process.children()
        time.sleep(0.5)
        process.send_signal(signal.SIGTERM)
    assert parts
    assert not any(part.is_running() for part in parts)
