"""ops/prometheus and the dashboard, on a real Prometheus that scrapes a real run. Only their times are shortened."""

import json
import re
import subprocess
import urllib.parse
from pathlib import Path

import pytest
import yaml

from asyncrl.monitoring import catalogue
from benchmarks.processes import processes
from tests.runs import wait_until
from tests.scraping import free_port, get, scrape

OPS = Path(__file__).parents[2] / "ops"
RULES = yaml.safe_load((OPS / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
PARTS = "def reward(completion): return {'length': len(completion), 'odd': len(completion) % 2}"


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_has_a_runbook_entry_and_a_test():
    entries = re.findall(r"^## (\w+)", (OPS.parent / "docs/runbook.md").read_text(), re.MULTILINE)
    assert entries == [rule["alert"] for rule in RULES]
    assert [rule["annotations"]["runbook"] for rule in RULES] == [f"docs/runbook.md#{each.lower()}" for each in entries]
    assert set(re.findall(r'alertname="(\w+)"', (OPS / "prometheus/alerts_test.yml").read_text())) == set(entries)


@pytest.mark.system
def test_config_and_rules_pass_promtool():
    promtool("check", "config", OPS / "prometheus/prometheus.yml")
    promtool("test", "rules", OPS / "prometheus/alerts_test.yml")


def shortened(text):
    text = re.sub(r"offset \d+[mh]", "offset 3s", re.sub(r"\[(\d+[mh]|\$window)\]", "[20s]", text))
    return re.sub(r"for: \d+m", "for: 3s", text).replace("15s", "1s").replace("$run", "main")


@pytest.fixture
def prometheus(tmp_path):
    port, learner = free_port(), free_port()
    config = (OPS / "prometheus/prometheus.yml").read_text().replace("learner:9400", f"127.0.0.1:{learner}")
    (tmp_path / "prometheus.yml").write_text(shortened(config))
    (tmp_path / "alerts.yml").write_text(shortened((OPS / "prometheus/alerts.yml").read_text()))

    def query(expression):
        status, text = get(port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        assert status in (0, 200, 503), text
        found = json.loads(text)["data"]["result"] if status == 200 else []
        return [each["metric"] for each in found if each["value"][1] != "NaN"]

    line = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            yield query, learner
        finally:
            process.kill()


@pytest.mark.system
def test_prometheus_finds_the_workers_answers_every_query_and_alerts_when_they_stop(project, prometheus):
    query, port = prometheus
    project.write_code(PARTS)
    panels = json.loads((OPS / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    queries += [re.sub(r" (>|<|==) ", r" \1 bool ", rule["expr"]) for rule in RULES]  # so that "no" is an answer too
    settings = "steps=100000", f"learner.metrics_port={port}", "loss.kl_coef=0.01", "optimizer.learning_rate=1e-5"

    def firing():
        return {each["alertname"] for each in query('ALERTS{alertstate="firing"}')}

    with processes(project, *settings, project.with_eval) as start:
        _, *workers = start.learner(), start.worker(), start.worker()
        wait_until(lambda: len(query('up{role="worker"} == 1')) == 2 and query("asyncrl_step > 20"))
        for expression in queries:
            wait_until(lambda expression=expression: query(shortened(expression)), 30)
        targets = [int(each["instance"].rpartition(":")[2]) for each in query('up{role="worker"}')]
        for each, declared in ((port, catalogue.LEARNER), (targets[0], catalogue.WORKER)):
            promtool("check", "metrics", text=get(each, "/metrics")[1])
            served = {name.split()[0].removesuffix("_count") for name in scrape(each)}
            assert declared.keys() - {"eval_loss", "eval_accuracy"} <= served  # which only a stage has
        wait_until(lambda: not firing() & {"AsyncrlNoWorkers", "AsyncrlLearnerDown"})
        for worker in workers:
            worker.terminate()
        wait_until(lambda: "AsyncrlNoWorkers" in firing() and not query('up{role="worker"}'))
        assert not firing() & {"AsyncrlStalled", "AsyncrlLearnerDown", "AsyncrlUnhealthy", "AsyncrlGraderFailures"}
        start.worker()
        wait_until(lambda: "AsyncrlNoWorkers" not in firing() and query('up{role="worker"} == 1'))
