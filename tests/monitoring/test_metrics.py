"""Checks the Prometheus metrics of a real learner and worker against the run's own files."""

import json
from dataclasses import dataclass

import pytest

from asyncrl.learner.discovery import scrape_address
from asyncrl.learner.metrics import LearnerMetrics
from asyncrl.monitoring import catalogue
from asyncrl.monitoring.health import Health
from asyncrl.monitoring.prometheus import PrometheusMetrics
from asyncrl.protocol.messages import MetricsPort
from benchmarks.harness.runs import until
from benchmarks.harness.scraping import free_port, get, scrape


@dataclass
class IdleRun:
    """A run that has trained three steps, and whose learner and worker now wait for more rows."""

    learner_port: int
    worker_port: int
    steps: list[dict]


def discovered_worker_port(learner_port):
    """Returns the first worker's metrics port from the learner's service discovery, or None if it lists none."""
    _, text = get(learner_port, "/targets")
    workers = json.loads(text)
    if not workers:
        return None
    _, _, port = workers[0]["targets"][0].rpartition(":")
    return int(port)


async def train_until_idle(project, learner, port):
    learner.add_worker()
    await until(lambda: len(project.metrics()) == 4 and scrape(port).get("checkpoint_step") == 2)
    await until(lambda: scrape(port).get("eval_step") == 3)  # An evaluation reaches the gauges after the file.
    worker_port = await until(lambda: discovered_worker_port(port))
    _evaluation_at_step_0, *steps = project.metrics()
    return IdleRun(port, worker_port, steps)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def overrides(project, port):
    """Writes six good rows and one that fails, and returns the overrides of a run that then waits for more."""
    project.write_code("async def reward(completion): return len(completion)")
    project.write_rows([{"prompt": f"Say {n}."} for n in range(6)] + [{"prompt": ""}])
    return [
        f"learner.metrics_port={port}",
        "steps=",
        "env.letters.follow=true",
        "learner.checkpoint_every=2",
        "eval.every=3",
        project.with_eval,
    ]


async def test_metrics_agree_with_the_runs_own_record(project, port, overrides):
    async with project.learner(*overrides) as learner:
        run = await train_until_idle(project, learner, port)
        of_learner = scrape(run.learner_port)
        of_worker = scrape(run.worker_port)

    assert of_learner["step"] == 3
    assert of_learner["reward letters"] == run.steps[-1]["reward"]
    assert of_learner["eval_reward letters"] == run.steps[-1]["eval_reward"]
    assert "kl" not in of_learner  # The run has no KL term, and a gauge without a value is absent.
    assert of_learner["workers ready"] == 1

    fates = [rollout["fate"] for rollout in project.rollouts()]
    for fate in ("trained", "no_signal", "failed"):
        assert of_learner[f"groups_total letters {fate}"] == fates.count(fate)
    assert of_learner["groups_total letters failed"] == 1
    assert of_worker["grading_errors_total letters"] == 1

    sampled_tokens = sum(line["sampled_tokens"] for line in run.steps)
    assert of_learner["reply_tokens_count letters"] == 24
    assert of_learner["reply_tokens_sum letters"] == sampled_tokens
    assert of_worker["worker_sampled_tokens_total"] > sampled_tokens  # The worker counts evaluations too.
    assert of_learner["weights_sent_bytes_total"] >= of_worker["weights_received_bytes_total"] > 0


async def test_learner_and_worker_are_ready_while_they_wait_for_rows(project, port, overrides):
    async with project.learner(*overrides) as learner:
        run = await train_until_idle(project, learner, port)
        assert get(run.learner_port, "/readyz") == (200, "ok\n")
        assert get(run.worker_port, "/readyz") == (200, "ok\n")


async def test_each_steps_times_are_in_order(project, port, overrides):
    async with project.learner(*overrides) as learner:
        run = await train_until_idle(project, learner, port)
    for line in run.steps:
        assert line["sampling_began"] <= line["sampling_ended"] <= line["training_began"] < line["elapsed"]


@pytest.mark.parametrize(
    ("host", "address", "seen_from", "expected"),
    [
        ("127.0.0.1", None, "127.0.0.1", "127.0.0.1:80"),
        ("127.0.0.1", None, "192.0.2.7", None),
        ("0.0.0.0", None, "192.0.2.7", "192.0.2.7:80"),
        ("::", None, "2001:db8::7", "[2001:db8::7]:80"),
        ("127.0.0.1", "gpu7:9000", "192.0.2.7", "gpu7:9000"),
        ("a/b", None, "192.0.2.7", None),
    ],
)
def test_worker_is_listed_where_it_can_be_reached(host, address, seen_from, expected):
    assert scrape_address(MetricsPort(host=host, port=80, address=address), seen_from) == expected


def test_both_sides_of_the_share_of_cut_replies_start_at_zero():
    """If only one did, `rate` would count the first step in that one alone, and the share could pass 100%."""
    health = Health(60)
    prometheus = PrometheusMetrics(catalogue.LEARNER, health)
    LearnerMetrics(["sums"], prometheus, health, {}, 0)
    for name in ("asyncrl_truncated_replies_total", "asyncrl_reply_tokens_count"):
        assert prometheus.registry.get_sample_value(name, {"env": "sums"}) == 0
