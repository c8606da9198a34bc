"""Tests of `ChildProcess`, on real processes."""

import asyncio
import signal
import subprocess
import sys
import threading
from subprocess import PIPE

import psutil
import pytest

from asyncrl.runtime.child import ChildProcess
from benchmarks.harness.runs import is_alive, wait_until

# A program of ours, which says when it is ready and saves its work when it is asked to stop.
OUR_PROGRAM = """
import asyncio, pathlib, sys
from asyncrl.runtime.process import Stopping
async def main():
    stopping = Stopping(60)
    stopping.tell_launcher("ready")
    await stopping.requested.wait()
    pathlib.Path(sys.argv[1]).touch()
asyncio.run(main())
"""

# A program that ignores SIGTERM and its parent, and prints the pid of a child of its own.
STUBBORN_PROGRAM = ["sh", "-c", 'trap "" TERM; sleep 600 & echo $!; wait']


def python(code, *arguments):
    return [sys.executable, "-c", code, *map(str, arguments)]


def kill_parent_of(command, start_child, *arguments):
    """Runs `start_child` in a new process, kills that with SIGKILL, and waits until its descendants are gone."""
    code = f"""
import asyncio, pathlib, subprocess, sys, time
from asyncrl.runtime.child import ChildProcess
command = {command!r}
{start_child}
print("started", flush=True)
time.sleep(600)
"""
    with subprocess.Popen(python(code, *arguments), stdout=PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"started\n"
            descendants = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    wait_until(lambda: not any(map(is_alive, descendants)), 30)
    return descendants


def test_our_program_stops_in_good_order_when_its_parent_is_killed(tmp_path):
    command = python(OUR_PROGRAM, tmp_path / "saved")
    kill_parent_of(command, "child = ChildProcess(command); asyncio.run(child.receive())")
    assert (tmp_path / "saved").exists()


def test_guarded_program_its_children_and_its_folder_go_when_its_parent_is_killed(tmp_path):
    folder = tmp_path / "temp"
    folder.mkdir()
    start_child = """
child = ChildProcess(command, stdout=subprocess.PIPE, guarded=True, temp_folder=pathlib.Path(sys.argv[1]))
child.stdout.readline()
"""
    descendants = kill_parent_of(STUBBORN_PROGRAM, start_child, folder)
    assert len(descendants) == 3  # The guard, the program and the program's child.
    assert not folder.exists()


async def test_stop_lets_our_program_save(tmp_path):
    child = ChildProcess(python(OUR_PROGRAM, tmp_path / "saved"))
    assert await child.receive() == "ready"
    assert await child.stop(60) == 0
    assert (tmp_path / "saved").exists()


async def test_child_that_ignores_signals_still_hears_a_request_to_stop():
    code = """
import os, signal, time
from asyncrl.runtime.process import watch_parent
signal.signal(signal.SIGTERM, signal.SIG_IGN)
watch_parent(lambda: os._exit(7)).sendall(b"ready")
time.sleep(600)
"""
    with ChildProcess(python(code)) as child:
        await child.receive()
    assert child.returncode == 7


@pytest.mark.parametrize("option", ["new_session", "guarded"])
async def test_stop_kills_the_whole_group_of_a_child_that_does_not_stop(option):
    child = ChildProcess(STUBBORN_PROGRAM, stdout=PIPE, **{option: True})
    with child.stdout:
        grandchild = psutil.Process(int(child.stdout.readline()))
    assert await child.stop(0.1) == -signal.SIGKILL
    wait_until(lambda: not is_alive(grandchild), 30)


async def test_child_outlives_the_thread_that_started_it_and_a_cancelled_wait(tmp_path):
    children = []
    thread = threading.Thread(target=lambda: children.append(ChildProcess(python(OUR_PROGRAM, tmp_path / "saved"))))
    thread.start()
    thread.join()
    with children[0] as child:
        assert await child.receive() == "ready"
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await child.wait_async()
        assert child.returncode is None
    assert child.returncode == 0


async def test_child_that_exits_keeps_its_status_and_gives_an_empty_message():
    child = ChildProcess(["sh", "-c", "exit 5"])
    assert await child.receive() == ""
    assert await child.stop(60) == 5


def test_command_that_cannot_start_leaves_no_guard(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(FileNotFoundError):
        ChildProcess([str(tmp_path / "missing")], guarded=True)
    assert set(psutil.Process().children()) <= before
