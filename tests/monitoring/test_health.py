"""Checks /healthz and /readyz of a real learner and worker."""

import asyncio
import re
import threading
from contextlib import asynccontextmanager
from functools import partial

from asyncrl.protocol.keys import WorkerKey, issue_key
from asyncrl.rollout.worker import run_worker
from benchmarks.harness.runs import until, wait_until
from benchmarks.harness.scraping import free_port, get, scrape

BLOCKING_REWARD = """import os, time
async def reward(completion):
    while not os.path.exists({unblock_file!r}): time.sleep(0.01)
    return 1
"""


def status_of(port, path):
    status, _ = get(port, path)
    return status


def answer_containing(port, path, words):
    """Returns the response's status and text if the text contains the words, and otherwise None."""
    status, text = get(port, path)
    return (status, text) if words in text else None


@asynccontextmanager
async def worker_without_learner(project):
    """Runs a worker whose learner does not exist, and yields its metrics port once it has noticed that."""
    port = free_port()
    stop = asyncio.Event()
    key = WorkerKey.read(issue_key(project.folder))
    unused_address = f"tcp://127.0.0.1:{free_port()}"
    worker = asyncio.create_task(run_worker(unused_address, key, [f"rollout.metrics_port={port}"], stop))
    try:
        await until(lambda: answer_containing(port, "/readyz", "no word from the learner"))
        yield port
    finally:
        stop.set()
        await worker


async def test_learner_is_unhealthy_for_as_long_as_it_makes_no_progress(project):
    port = free_port()
    async with project.learner("steps=", f"learner.metrics_port={port}", "learner.health_timeout=1") as learner:
        await until(lambda: answer_containing(port, "/healthz", "s for a worker"))
        assert status_of(port, "/healthz") == 503
        metrics = scrape(port)
        assert metrics["healthy"] == 0
        assert metrics["workers_wanted"] == 1

        learner.add_worker()
        await until(lambda: project.metrics() and status_of(port, "/healthz") == 200)


async def test_blocked_event_loop_fails_the_health_check_which_names_the_line(project):
    learner_port = free_port()
    worker_port = free_port()
    unblock_file = project.folder / "unblock"
    project.write_code(BLOCKING_REWARD.format(unblock_file=str(unblock_file)))
    answers = []

    def probe_and_then_unblock():
        """Runs in a thread, because the reward blocks the event loop that the test, learner and worker share."""
        try:
            for port in (learner_port, worker_port):
                names_the_reward = partial(answer_containing, port, "/healthz", "reward.py")
                answers.append(wait_until(names_the_reward, seconds=25))
        finally:
            unblock_file.touch()

    threading.Thread(target=probe_and_then_unblock).start()
    await project.train(
        f"learner.metrics_port={learner_port}",
        "learner.health_timeout=1",
        f"rollout.metrics_port={worker_port}",
        "rollout.health_timeout=1",
    )

    assert len(answers) == 2
    for status, text in answers:
        assert status == 503
        assert re.search("blocked.*reward.py line 3", text)


async def test_worker_that_has_no_learner_is_healthy_but_not_ready(project):
    async with worker_without_learner(project) as port:
        assert status_of(port, "/healthz") == 200
        assert status_of(port, "/readyz") == 503


async def test_worker_closes_its_port_when_it_stops(project):
    async with worker_without_learner(project) as port:
        pass
    assert status_of(port, "/healthz") == 0
