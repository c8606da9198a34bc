"""A learner and two workers on three hosts that share no folder, training while the network fails.

    python -m benchmarks.partition [SECONDS]

The hosts are network and mount namespaces, within a user namespace of this command's own. It needs iproute2.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from asyncrl.protocol.keys import issue_key
from asyncrl.store.ledger import Ledger
from benchmarks.processes import new_project
from tests.audit import audit
from tests.runs import enter_namespaces, wait_until

PROBLEMS = 400
HOSTS = {"learner": "10.77.0.1", "one": "10.77.0.2", "two": "10.77.0.3"}
REWARD = """
import asyncio, pathlib
async def reward(completion, problem):
    await asyncio.sleep(0.1 if pathlib.Path(__file__).with_name("hurry").exists() else 1)
    return sum(map(ord, completion)) % 7
"""


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def build_network() -> None:
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    ip("link add switch up type bridge")
    for host, address in HOSTS.items():
        ip(f"netns add {host}")
        ip(f"link add {host} up master switch type veth peer name eth0 netns {host}")
        ip(f"-n {host} address add {address}/24 dev eth0")
        ip(f"-n {host} link set eth0 up")


def start(host: str, home: Path, hidden: list[Path], arguments: list[str], log: Path) -> subprocess.Popen[bytes]:
    script = "".join(f"mount -t tmpfs none {folder} && " for folder in hidden) + 'OMP_NUM_THREADS=1 exec "$@"'
    line = ["ip", "netns", "exec", host, "sh", "-c", script, "sh", sys.executable, "-m", "asyncrl", *arguments]
    with log.open("ab") as output:
        return subprocess.Popen(line, cwd=home, stdout=output, stderr=output)


def main(seconds: int = 60) -> None:
    enter_namespaces()
    build_network()
    project = new_project("partition")
    project.write_code(REWARD)
    project.write_rows([{"prompt": f"Say {n}.", "n": n} for n in range(PROBLEMS)])
    homes = {host: Path(f"{project.folder}-{host}") for host in ("one", "two")}
    for host, home in homes.items():
        shutil.copytree(project.folder / "model", home / "model")
        shutil.copy(project.folder / "reward.py", home)
        issue_key(project.folder / "keys", host).rename(home / "worker.key")
    homes["learner"], address = project.folder, f"tcp://{HOSTS['learner']}:5555"
    worker = ["rollout", "--learner", address, "--key", "worker.key", "rollout.model_path=model"]
    learner = [
        "learner",
        "config.toml",
        "steps=",
        "epochs=1",
        "learner.key=keys/learner.key",
        "learner.lease_timeout=4",
    ]
    running = []
    for host, home in homes.items():
        arguments = [*learner, f"learner.listen={address}"] if host == "learner" else worker
        others = [other for other in homes.values() if other != home]
        running.append(start(host, home, others, arguments, project.folder / "log"))

    def senders_of_next(count: int) -> set[str]:
        reached = len(project.metrics())
        wait_until(lambda: len(project.metrics()) >= reached + count)
        with Ledger.open(project.run / "ledger.sqlite") as ledger:
            return {entry.worker for step in range(3) for entry in ledger.recorded_step(reached + count - step)[0]}

    try:
        wait_until(lambda: len(senders_of_next(4)) == 2)
        for host in ("one", "learner"):
            ip(f"link set {host} nomaster")  # its packets vanish, and no connection is closed
            cut, before = time.monotonic(), len(project.metrics())
            if host == "one":
                assert len(senders_of_next(8)) == 1
            time.sleep(max(0, cut + seconds - time.monotonic()) / (4 if host == "one" else 1))
            ip(f"link set {host} master switch")
            healed, steps = time.monotonic(), len(project.metrics()) - before
            wait_until(lambda: len(senders_of_next(3)) == 2)
            print(
                f'"{host}" was cut off for {healed - cut:.0f} s, in which {steps} steps were taken. '
                f"{time.monotonic() - healed:.0f} s later, steps had both workers' groups again."
            )
        for home in homes.values():
            (home / "hurry").touch()
        assert [running[-1].wait(300), *(worker.wait(10) for worker in running[:-1])] == [0, 0, 0]
    finally:
        for process in running:
            process.kill()
    print(audit(project, PROBLEMS))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
