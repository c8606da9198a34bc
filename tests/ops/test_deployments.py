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
from tests.commands import parse
from tests.runs import wait_until

OPS = Path(__file__).parents[2] / "ops"
KUSTOMIZATION = yaml.safe_load((OPS / "kubernetes/kustomization.yaml").read_text())
MANIFESTS = [
    each for name in KUSTOMIZATION["resources"] for each in yaml.safe_load_all((OPS / "kubernetes" / name).read_text())
]


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda each: each["kind"])
def test_manifest_fits_the_schema_and_a_misspelt_one_would_not(manifest):
    version = kubernetes_validate.utils.latest_version()
    kubernetes_validate.validate(manifest, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest | {"spec": manifest["spec"] | {"replica": 1}}, version, strict=True)


def test_kubernetes_commands_parse_and_its_probes_reach_their_ports():
    pods = [each["spec"]["template"]["spec"] for each in MANIFESTS if "template" in each["spec"]]
    names = []
    for (container,) in (pod["containers"] for pod in pods):
        arguments = [each.replace("$(POD_IP)", "192.0.2.7") for each in container["args"]]
        names.append(parse(arguments))
        port = {each["name"]: each["containerPort"] for each in container["ports"]}[
            container["livenessProbe"]["httpGet"]["port"]
        ]
        assert {f"{names[-1]}.metrics_port={port}", f"{names[-1]}.metrics_host=0.0.0.0"} <= set(arguments)
    assert names == ["learner", "rollout"]
    assert load_config(str(OPS / "kubernetes/config.toml")).steps is None
    (scaler,) = (each for each in MANIFESTS if each["kind"] == "HorizontalPodAutoscaler")
    assert scaler["spec"]["metrics"][0]["external"]["metric"]["name"].removeprefix("asyncrl_") in catalogue.LEARNER


def test_compose_commands_parse_and_what_it_mounts_and_copies_is_there():
    services = yaml.safe_load((OPS / "docker/compose.yaml").read_text())["services"]
    assert [parse(each["command"]) for each in services.values() if "command" in each] == ["learner", "rollout"]
    mounted = [each.split(":")[0] for service in services.values() for each in service["volumes"] if each[0] == "."]
    copied = " ".join(re.findall(r"^COPY (.*) \S+$", (OPS / "docker/Dockerfile").read_text(), re.MULTILINE)).split()
    paths = [OPS / "docker" / each for each in mounted] + [OPS.parent / each for each in copied]
    assert [path.exists() for path in paths] == [True] * 6


def test_systemd_commands_parse():
    units = [file.read_text().replace("\\\n", "") for file in sorted(OPS.glob("systemd/*.service"))]
    lines = [re.search(r"ExecStart=(.*)", unit)[1].replace("%i", "1").replace("${LEARNER}", "host") for unit in units]
    assert [parse(shlex.split(line)[1:]) for line in lines] == ["learner", "rollout"]


def test_slurm_script_starts_a_learner_and_a_worker_for_each_other_task(tmp_path):
    standins = {
        "scontrol": "echo first; echo second",
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "sleep": "",
        "asyncrl": f"""python3 -c 'import json, sys; print(json.dumps(sys.argv[1:]))' "$@" >{tmp_path}/$$.json""",
    }
    for name, body in standins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "n", "SLURM_JOB_ID": "7", "SLURM_NTASKS": "3", "SLURM_CPUS_PER_TASK": "1"}
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(
        ["bash", OPS / "slurm/train.sbatch", "a b.toml", tmp_path / "run", "steps=2"], env=environment, check=True
    )
    wait_until(lambda: sum(file.read_text().endswith("\n") for file in tmp_path.glob("*.json")) == 4)
    commands = sorted(json.loads(file.read_text()) for file in tmp_path.glob("*.json"))
    assert list(map(parse, commands)) == ["keygen", "learner", "rollout", "rollout"]
    assert (commands[1][1], commands[2][1]) == ("a b.toml", "--learner=tcp://first:20007")
