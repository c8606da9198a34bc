"""A real worker of the first release, whose package is in release-1.tar.gz, meets today's learner."""

import asyncio
import json
import os
import sys
import tarfile
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from asyncrl.learner.first_release_workers import FirstReleaseWorkers
from asyncrl.learner.service import preflight
from asyncrl.types import Problem
from benchmarks.harness.audit import replay


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    with tarfile.open(Path(__file__).with_name("release-1.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@asynccontextmanager
async def old_worker(first_release, project, learner):
    arguments = ["rollout", "--learner", learner.address.result(), "--key", project.run / "worker.key"]
    environment = os.environ | {"PYTHONPATH": str(first_release), "OMP_NUM_THREADS": "1"}
    options = {"cwd": first_release, "env": environment, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "asyncrl", *arguments, **options)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


@pytest.mark.system
async def test_old_worker_serves_a_run_without_newer_features(first_release, project):
    settings = [project.with_eval, "steps=5", "learner.deltas=quantised", "stop.hours=1"]
    async with project.learner(*settings) as learner, old_worker(first_release, project, learner) as worker:
        _, errors = await worker.communicate()
        assert worker.returncode == 0, errors.decode()
        await learner.finished
    metrics = project.metrics()
    assert metrics[-1]["step"] == 5
    assert metrics[-1]["eval_failed"] == sum(line.get("error", 0) for line in metrics) == 0
    assert max(line.get("logprob_gap") or 0 for line in metrics) < 1e-3
    assert all(messages is None for rollout in project.rollouts() for messages in rollout["messages"])
    assert replay(project) == project.weights()


@pytest.mark.system
@pytest.mark.parametrize("cause", ["top_p", "train.jsonl line"])
async def test_old_worker_is_told_to_upgrade_and_a_new_one_finishes_the_run(first_release, project, cause):
    if cause != "top_p":
        project.write_rows([{"prompt": "Say it.", "context": f"It is {n}."} for n in range(20)])
    async with project.learner(*["sampling.top_p=0.9"] * (cause == "top_p")) as learner:
        async with old_worker(first_release, project, learner) as worker:
            _, errors = await worker.communicate()
        message = " ".join(errors.decode().split())
        assert worker.returncode == 1
        assert cause in message
        assert "Upgrade this worker" in message
        learner.add_worker()
        await learner.finished
    assert {rollout["fate"] for rollout in project.rollouts()} <= {"trained", "no_signal"}


async def policy_for(project, *settings):
    config, files, sources = await preflight(project.load(*settings))
    return FirstReleaseWorkers(files, sources, config)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["env.letters.sampling.top_k=5"], "top_k"),
        (["env.letters.asyncrl.prompt_template=Say {{prompt}}"], "prompt_template"),
        (["env.letters.kind=match", "env.letters.answer_field=n"], '"match"'),
        (["teacher.hinted.model=base", "teacher.hinted.hint_field=n"], "teacher"),
    ],
)
async def test_newer_feature_is_named(project, settings, named):
    assert named in (await policy_for(project, *settings)).refusal()


async def test_reward_that_takes_the_episode_is_a_newer_feature(project):
    project.write_code("import asyncrl\ndef reward(episode: asyncrl.Episode):\n    return 0")
    assert "episode" in (await policy_for(project)).refusal()


USER = {"role": "user", "content": "Hi."}


@pytest.mark.parametrize(
    ("row", "is_alike"),
    [
        ({"question": "Why?", "answer": 1}, True),
        ({"instruction": "Add.", "input": "1, 2"}, True),
        ({"messages": [{"role": "system", "content": "Be brief."}, USER]}, True),
        ({"prompt": "Why?", "system": "Be brief."}, False),
        ({"prompt": "Which?", "choices": ["one", "two"]}, False),
        ({"prompt": json.dumps([USER])}, False),
        ({"messages": [USER, {"role": "assistant", "content": "Hello."}]}, False),
        ({"conversations": [{"from": "human", "value": "Hi."}]}, False),
    ],
)
async def test_row_is_kept_from_an_old_worker_if_its_prompt_would_differ(project, row, is_alike):
    refusal = (await policy_for(project)).refusal_of(Problem("letters", 0, 0, json.dumps(row)))
    assert (refusal is None) == is_alike
