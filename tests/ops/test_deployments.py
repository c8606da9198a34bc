"""Checks the files for Kubernetes, Docker, systemd and Slurm against their schemas and against the CLI."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from asyncrl.config import load_config
from asyncrl.monitoring import catalogue
from benchmarks.harness.runs import wait_until
from tests.commands import parse

OPS = Path(__file__).parents[2] / "ops"


def read_manifests():
    kustomization = yaml.safe_load((OPS / "kubernetes/kustomization.yaml").read_text())
    manifests = []
    for name in kustomization["resources"]:
        manifests += yaml.safe_load_all((OPS / "kubernetes" / name).read_text())
    return manifests


MANIFESTS = read_manifests()


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_manifest_fits_the_schema_and_a_misspelt_one_would_not(manifest):
    version = kubernetes_validate.utils.latest_version()
    kubernetes_validate.validate(manifest, version, strict=True)
    misspelt = manifest | {"spec": manifest["spec"] | {"replica": 1}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_kubernetes_commands_parse_and_its_probes_reach_their_ports():
    pods = [manifest["spec"]["template"]["spec"] for manifest in MANIFESTS if "template" in manifest["spec"]]
    for pod, service in zip(pods, ["learner", "rollout"], strict=True):
        (container,) = pod["containers"]
        arguments = [argument.replace("$(POD_IP)", "192.0.2.7") for argument in container["args"]]
        assert parse(arguments) == service
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        probed = ports[container["livenessProbe"]["httpGet"]["port"]]
        assert f"{service}.metrics_port={probed}" in arguments
        assert f"{service}.metrics_host=0.0.0.0" in arguments


def test_kubernetes_config_trains_without_end():
    assert load_config(str(OPS / "kubernetes/config.toml")).steps is None


def test_autoscaler_follows_a_metric_of_the_learner():
    (autoscaler,) = (manifest for manifest in MANIFESTS if manifest["kind"] == "HorizontalPodAutoscaler")
    metric = autoscaler["spec"]["metrics"][0]["external"]["metric"]["name"]
    assert metric.removeprefix("asyncrl_") in catalogue.LEARNER


def test_compose_commands_parse_and_what_it_mounts_and_copies_is_there():
    services = yaml.safe_load((OPS / "docker/compose.yaml").read_text())["services"].values()
    assert [parse(service["command"]) for service in services if "command" in service] == ["learner", "rollout"]

    volumes = [volume for service in services for volume in service["volumes"]]
    paths = [OPS / "docker" / volume.split(":")[0] for volume in volumes if volume.startswith(".")]
    for sources in re.findall(r"^COPY (.*) \S+$", (OPS / "docker/Dockerfile").read_text(), re.MULTILINE):
        paths += [OPS.parent / source for source in sources.split()]
    assert len(paths) == 6
    assert [path for path in paths if not path.exists()] == []


def test_systemd_commands_parse():
    services = []
    for file in sorted(OPS.glob("systemd/*.service")):
        unit = file.read_text().replace("\\\n", "")
        line = re.search(r"ExecStart=(.*)", unit)[1].replace("%i", "1").replace("${LEARNER}", "host")
        _, *arguments = shlex.split(line)
        services.append(parse(arguments))
    assert services == ["learner", "rollout"]


def test_slurm_script_starts_a_learner_and_a_worker_for_each_other_task(tmp_path):
    standins = {
        "scontrol": "echo first; seq 100000",  # more than a pipe holds
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "sleep": "",
        "asyncrl": f"""python3 -c 'import json, sys; print(json.dumps(sys.argv[1:]))' "$@" >{tmp_path}/$$.json""",
    }
    for name, body in standins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        **os.environ,
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "n",
        "SLURM_JOB_ID": "7",
        "SLURM_NTASKS": "3",
        "SLURM_CPUS_PER_TASK": "1",
    }

    script = ["bash", OPS / "slurm/train.sbatch", "a b.toml", tmp_path / "run", "steps=2"]
    subprocess.run(script, env=environment, check=True)

    def recorded_commands():
        texts = [file.read_text() for file in tmp_path.glob("*.json")]
        return sorted(json.loads(text) for text in texts if text.endswith("\n"))

    wait_until(lambda: len(recorded_commands()) == 4)
    commands = recorded_commands()
    assert [parse(command) for command in commands] == ["keygen", "learner", "rollout", "rollout"]
    _, learner, worker, _ = commands
    assert learner[1] == "a b.toml"
    assert worker[1] == "--learner=tcp://first:20007"
