"""Checks the files for Kubernetes, Docker, systemd and Slurm against their schemas and against the CLI."""

import configparser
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
    assert len(paths) == 8
    assert [path for path in paths if not path.exists()] == []


def test_one_compose_service_builds_the_image_and_the_other_waits_for_it():
    services = yaml.safe_load((OPS / "docker/compose.yaml").read_text())["services"]
    assert [name for name, service in services.items() if "build" in service] == ["learner"]
    worker = services["worker"]
    assert worker["image"] == services["learner"]["image"]
    assert worker["pull_policy"] == "never"
    assert "learner" in worker["depends_on"]


def with_standins(folder, scripts):
    """Writes a program into `folder` for each script, and returns an environment in which they are found first."""
    for name, body in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    return {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}"}


def files_in_the_image():
    """Returns the source of each file or folder that the Dockerfile copies, by its path in the image."""
    files = {}
    for line in re.findall(r"^COPY (.*)$", (OPS / "docker/Dockerfile").read_text(), re.MULTILINE):
        *sources, target = line.split()
        for source in sources:
            path = target + Path(source).name if target.endswith("/") else target
            files[path] = source
    return files


def test_build_context_has_all_that_the_dockerfile_copies():
    rules = (OPS / "docker/Dockerfile.dockerignore").read_text().split()
    assert [source for source in files_in_the_image().values() if f"!{source}" not in rules] == []


@pytest.mark.parametrize(
    ("extras", "constraints"),
    [
        ("", "constraints.txt"),
        ("[wandb]", "constraints.txt"),
        ("[sglang]", "ops/sglang-extra/requirements.txt"),
        ("[mlflow,sglang]", "ops/sglang-extra/requirements.txt"),
    ],
)
def test_image_installs_the_versions_that_were_tested_with_its_extras(tmp_path, extras, constraints):
    dockerfile = (OPS / "docker/Dockerfile").read_text().replace("\\\n", "")
    (script,) = re.findall(r"^RUN (.*pip install.*)$", dockerfile, re.MULTILINE)
    print_arguments = 'printf "%s\\n" "$@"'
    environment = with_standins(tmp_path, {"python3": print_arguments, "pip": print_arguments, "rm": ""})

    arguments = subprocess.check_output(["sh", "-c", script], env=environment | {"EXTRAS": extras}, text=True).split()

    assert arguments[-1] == f"/source{extras}"
    given = arguments[arguments.index("--constraint") + 1]
    assert files_in_the_image()[given] == constraints


def test_systemd_restarts_the_learner_after_an_error_or_a_crash_but_not_after_a_wrong_command_line():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(OPS / "systemd/asyncrl-learner.service")
    service = unit["Service"]
    assert service["Restart"] == "on-failure"
    assert service["RestartPreventExitStatus"].split() == ["2"]
    assert int(service["RestartSec"]) > 2  # By default, systemd gives up after five starts in ten seconds.


def test_systemd_commands_parse():
    services = []
    for file in sorted(OPS.glob("systemd/*.service")):
        unit = file.read_text().replace("\\\n", "")
        line = re.search(r"ExecStart=(.*)", unit)[1].replace("%i", "1").replace("${LEARNER}", "host")
        _, *arguments = shlex.split(line)
        services.append(parse(arguments))
    assert services == ["learner", "rollout"]


def run_slurm_script(folder):
    """Runs a job of three tasks with stand-ins for Slurm. Returns the asyncrl commands, and each step's options."""
    record = """python3 -c 'import json, sys; print(json.dumps(sys.argv[1:]))' "$@" """
    standins = {
        "scontrol": "echo first; seq 100000",  # more than a pipe holds
        "srun": f'{record} >{folder}/$$.step; while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "sleep": "",
        "asyncrl": f"{record} >{folder}/$$.command",
    }
    job = {"SLURM_JOB_NODELIST": "n", "SLURM_JOB_ID": "7", "SLURM_NTASKS": "3", "SLURM_CPUS_PER_TASK": "1"}
    script = ["bash", OPS / "slurm/train.sbatch", "a b.toml", folder / "run", "steps=2"]
    subprocess.run(script, env=with_standins(folder, standins) | job, check=True)

    def recorded(pattern):
        texts = [file.read_text() for file in folder.glob(pattern)]
        return sorted(json.loads(text) for text in texts if text.endswith("\n"))

    wait_until(lambda: len(recorded("*.command")) == 4)
    options = [step[: step.index("asyncrl")] for step in recorded("*.step")]
    return recorded("*.command"), options


def test_slurm_script_starts_a_learner_and_a_worker_for_each_other_task(tmp_path):
    commands, _ = run_slurm_script(tmp_path)
    assert [parse(command) for command in commands] == ["keygen", "learner", "rollout", "rollout"]
    _, learner, worker, _ = commands
    assert learner[1] == "a b.toml"
    assert worker[1] == "--learner=tcp://first:20007"


def test_no_slurm_step_reserves_the_memory_that_the_others_need(tmp_path):
    _, steps = run_slurm_script(tmp_path)
    memory_options = [[option for option in options if option.startswith("--mem")] for options in steps]
    assert memory_options == [["--mem=0"]] * 3
