"""However `asyncrl train` is ended, and whichever of its children crash, no process is left and nothing is lost."""

import signal

import pytest

from benchmarks.harness.runs import is_alive, started, wait_until
from benchmarks.harness.scraping import free_port

INTERRUPTED = 130
PROBLEMS = 20
STEPS_AN_EPOCH = 10


@pytest.fixture
def log(project):
    return project.folder / "log"


def wait_for_step(project, step):
    wait_until(lambda: len(project.metrics()) >= step)


def wait_for_exits(processes, seconds):
    wait_until(lambda: not any(map(is_alive, processes)), seconds)


def suspend_children(launcher):
    """Returns the launcher's children, which can then no longer end by themselves."""
    children = launcher.children()
    assert children
    for child in children:
        child.suspend()
    return children


@pytest.mark.system
def test_signals_and_crashes_leave_no_process_and_lose_no_problem(project, log):
    listen = f"learner.listen=tcp://127.0.0.1:{free_port()}"
    for signal_number, status in ((signal.SIGINT, INTERRUPTED), (signal.SIGKILL, -signal.SIGKILL)):
        goal = len(project.metrics()) + 3
        with started("train", project.config, "steps=", listen, log=log) as launcher:
            wait_for_step(project, goal)
            processes = [launcher, *launcher.children(recursive=True)]
            assert len(processes) > 4  # They include the worker's watchdog and graders.
            launcher.send_signal(signal_number)
            wait_for_exits(processes, 30)
            assert launcher.wait() == status
    assert "Traceback" not in log.read_text()

    epochs = len(project.metrics()) // STEPS_AN_EPOCH + 10
    with started("train", project.config, "steps=", f"epochs={epochs}", log=log) as launcher:
        wait_for_step(project, goal + 20)
        for child in launcher.children():
            child.kill()
        assert launcher.wait(120) == 0
    assert log.read_text().count("Starting it again") == 2

    trained_problems = sorted(rollout["problem"]["n"] for rollout in project.rollouts())
    assert trained_problems == sorted(list(range(PROBLEMS)) * epochs)
    assert [line["step"] for line in project.metrics()] == list(range(1, STEPS_AN_EPOCH * epochs + 1))


def test_ctrl_c_during_start_up_leaves_no_process_and_no_run(project, log):
    with started("train", project.config, log=log) as launcher:
        wait_until(lambda: "Loading" in log.read_text())
        children = suspend_children(launcher)  # This stands for a start-up of any length.
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(15) == INTERRUPTED
        assert not any(map(is_alive, children))
    assert not project.run.exists()


@pytest.mark.system
def test_second_ctrl_c_ends_every_process_at_once(project, log):
    with started("train", project.config, "steps=", log=log) as launcher:
        wait_until(lambda: "Workers join" in log.read_text() and project.metrics())
        children = suspend_children(launcher)
        launcher.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in log.read_text())
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(15) == INTERRUPTED
        wait_for_exits(children, 5)
