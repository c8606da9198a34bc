"""Trains with a learner and two workers on three hosts that share no folder, while the network fails.

    python -m benchmarks.partition [SECONDS]

The hosts are network and mount namespaces, in this command's own user namespace. It needs iproute2.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from asyncrl.protocol.keys import issue_key
from asyncrl.store.ledger import Ledger
from benchmarks.harness.audit import audit
from benchmarks.harness.cluster import local_cluster
from benchmarks.harness.namespaces import enter_namespaces, mount_tmpfs
from benchmarks.harness.runs import Project, new_project, wait_until

PROBLEMS = 400
HOSTS = {"learner": "10.77.0.1", "one": "10.77.0.2", "two": "10.77.0.3"}
ADDRESS = f"tcp://{HOSTS['learner']}:5555"
LEARNER = [
    "learner",
    "config.toml",
    "steps=",
    "epochs=1",
    "learner.key=keys/learner.key",
    "learner.lease_timeout=4",
    f"learner.listen={ADDRESS}",
]
WORKER = ["rollout", "--learner", ADDRESS, "--key", "worker.key", "rollout.model_path=model"]
# The reward is slow until the file `hurry` exists, so that the epoch outlasts the faults.
REWARD = """
import asyncio, pathlib
async def reward(completion, problem):
    await asyncio.sleep(0.1 if pathlib.Path(__file__).with_name("hurry").exists() else 1)
    return sum(map(ord, completion)) % 7
"""
CLONE_NEWNS = 0x20000
CLONE_NEWNET = 0x40000000


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def build_network() -> None:
    """Creates a network namespace for each host, and joins them with a bridge."""
    mount_tmpfs("/run")
    ip("link add switch up type bridge")
    for host, address in HOSTS.items():
        ip(f"netns add {host}")
        ip(f"link add {host} up master switch type veth peer name eth0 netns {host}")
        ip(f"-n {host} address add {address}/24 dev eth0")
        ip(f"-n {host} link set eth0 up")


def enter_host(host: str, hidden: list[Path]) -> None:
    """Moves this process onto a host's network, and hides the other hosts' folders from it."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/run/netns", host).open() as network:
        if libc.setns(network.fileno(), CLONE_NEWNET) or libc.unshare(CLONE_NEWNS):
            raise OSError(f"Cannot enter the host {host}: {os.strerror(ctypes.get_errno())}")
    for folder in hidden:
        mount_tmpfs(folder)


def make_homes(project: Project) -> dict[str, Path]:
    """Returns each host's folder. A worker's has its own copy of the model and the reward, and its own key."""
    homes = {"learner": project.folder}
    for host in ("one", "two"):
        home = Path(f"{project.folder}-{host}")
        shutil.copytree(project.folder / "model", home / "model")
        shutil.copy(project.folder / "reward.py", home)
        issue_key(project.folder / "keys", host).rename(home / "worker.key")
        homes[host] = home
    return homes


def count_senders(project: Project, steps: int) -> int:
    """Waits for `steps` more steps, and returns how many workers have a group in the last three."""
    last = len(project.metrics()) + steps
    wait_until(lambda: len(project.metrics()) >= last)
    workers = set()
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        for step in range(last - 2, last + 1):
            entries, _ = ledger.recorded_step(step)
            workers.update(entry.worker for entry in entries)
    return len(workers)


def cut_off(project: Project, host: str, seconds: float) -> str:
    """Drops a host's packets for a while, without closing a connection. Returns once both workers are back."""
    ip(f"link set {host} nomaster")
    cut = time.monotonic()
    steps_before = len(project.metrics())
    if host == "learner":
        time.sleep(seconds)
    else:
        assert count_senders(project, 8) == 1
        remaining = max(0, cut + seconds - time.monotonic())
        time.sleep(remaining / 4)  # The other worker goes on, and must not use up the problems.

    ip(f"link set {host} master switch")
    healed = time.monotonic()
    steps = len(project.metrics()) - steps_before
    wait_until(lambda: count_senders(project, 3) == 2)
    return (
        f'"{host}" was cut off for {healed - cut:.0f} s, in which {steps} steps were taken. '
        f"{time.monotonic() - healed:.0f} s later, steps had both workers' groups again."
    )


def main(seconds: int = 60) -> None:
    enter_namespaces()
    build_network()
    project = new_project("partition")
    project.write_code(REWARD)
    project.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(PROBLEMS)])
    homes = make_homes(project)

    with local_cluster(project) as cluster:
        processes = {}
        for host, home in homes.items():
            arguments = LEARNER if host == "learner" else WORKER
            hidden = [other for other in homes.values() if other != home]
            processes[host] = cluster.start(arguments, home, partial(enter_host, host, hidden))
        wait_until(lambda: count_senders(project, 4) == 2)
        print(cut_off(project, "one", seconds))
        print(cut_off(project, "learner", seconds))
        for home in homes.values():
            (home / "hurry").touch()
        for host, process in processes.items():
            process.join(300 if host == "learner" else 10)
            assert process.exitcode == 0
    print(audit(project, PROBLEMS))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
