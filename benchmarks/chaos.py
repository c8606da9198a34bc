"""Kill, freeze and cut off a learner and its workers at random, and then check that nothing was lost or doubled.

    python -m benchmarks.chaos [EVENTS] [SEED]

They are real processes that run the real commands, forked from one that has imported torch so that they start quickly.
"""

import asyncio
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from asyncrl import cli
from asyncrl.learner.update import StepSettings, update
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Group
from asyncrl.store.ledger import Ledger
from asyncrl.training.trainer import Trainer
from tests.runs import Project, until
from tests.tiny import CPU, save_model

EVENTS = [
    *("kill learner", "kill learner in a checkpoint", "stop learner", "freeze learner"),
    *("kill worker", "stop worker", "freeze worker", "cut link", "stall link", "half-open link"),
]
PROBLEMS_AN_EVENT = 24
REWARD = """
import asyncio, pathlib
async def reward(completion, problem):
    await asyncio.sleep(0.2)
    while problem["last"] and not pathlib.Path(__file__).with_name("calm").exists():
        await asyncio.sleep(0.1)
    return sum(map(ord, completion)) % 7
"""


class Proxy:
    def __init__(self, port: int) -> None:
        self._port = port
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.links: list[tuple[asyncio.StreamWriter, asyncio.StreamWriter]] = []
        self.deaf: set[asyncio.StreamWriter] = set()
        self._carried = Counter[asyncio.StreamWriter]()

    def joined(self) -> int:
        """The sound links on which the learner has sent more than a handshake: a welcome, then."""
        return sum(writer not in self.deaf and self._carried[writer] > 1000 for writer, _ in self.links)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            their_reader, their_writer = await asyncio.open_connection("127.0.0.1", self._port)
            self.links.append((writer, their_writer))
            await asyncio.gather(self._pipe(reader, their_writer), self._pipe(their_reader, writer))
            self.links.remove((writer, their_writer))
        writer.close()

    async def _pipe(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(4096):
                await self.flowing.wait()
                if writer not in self.deaf:
                    writer.write(data)
                    self._carried[writer] += len(data)
        if writer not in self.deaf:
            writer.close()


def _command(arguments: list[str], folder: Path) -> None:
    def die_if_marked(event: str, details: tuple[Any, ...]) -> None:
        if event == "os.rename" and "checkpoints" in str(details[0]) and (folder / "doomed").exists():
            os.truncate(details[0], 100)
            os.kill(os.getpid(), signal.SIGKILL)

    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    sys.addaudithook(die_if_marked)
    sys.argv = ["asyncrl", *arguments]
    cli.main()


async def torment(project: Project, count: int, seed: int) -> Counter[str]:
    """Gives how often each event happened. Every kind comes once before any comes again."""
    chance, size = random.Random(seed), count * PROBLEMS_AN_EVENT
    project.write_code(REWARD)
    project.write_rows([{"prompt": f"Say {n}.", "n": n, "last": n == size - 1} for n in range(size)])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    proxy = Proxy(port)
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
    settings = ["steps=", "epochs=1", "dtype=float32", "env.letters.shuffle=false", "learner.checkpoint_every=3"]
    learner = [
        "learner",
        str(project.config),
        *settings,
        "learner.lease_timeout=3",
        f"learner.listen=tcp://127.0.0.1:{port}",
    ]
    worker = [
        "rollout",
        "--learner",
        f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}",
        "--key",
        str(project.run / "worker.key"),
    ]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["asyncrl.learner.service", "asyncrl.rollout.worker"])

    def start(arguments: list[str]) -> Any:
        process = context.Process(target=_command, args=(arguments, project.folder))
        process.start()
        return process

    async def make_progress() -> None:
        reached = len(project.metrics())
        await until(lambda: len(project.metrics()) > min(reached, size // 2 - 8), 120)

    processes, happened, deck = [start(learner)], Counter[str](), list[str]()
    try:
        await until((project.run / "learner.key").exists, 120)
        processes += [start(worker), start(worker)]
        for _ in range(count):
            deck = deck or chance.sample(EVENTS, len(EVENTS))
            happened[event := deck.pop()] += 1
            if chance.random() < 0.5:  # or else it strikes during the recovery from the one before
                await make_progress()
            await asyncio.sleep(chance.uniform(0, 1))
            victim = 0 if "learner" in event else chance.choice([1, 2])
            await _strike(event, processes[victim], proxy, project, chance.uniform(0.5, 4))
            if event.startswith(("kill", "stop")):
                await until(lambda victim=victim: not processes[victim].is_alive(), 120)
                (project.folder / "doomed").unlink(missing_ok=True)
                processes[victim] = start(worker if victim else learner)
        await make_progress()
        await until(lambda: proxy.joined() == 2, 120)  # a worker that is away when the run ends is not told so
        (project.folder / "calm").touch()
        await until(lambda: not processes[0].is_alive(), 60 + 5 * count)
        await until(lambda: not any(process.is_alive() for process in processes), 15)
        assert [process.exitcode for process in processes] == [0, 0, 0]
    finally:
        server.close()
        for process in processes:
            process.kill()
    return happened


async def _strike(event: str, process: Any, proxy: Proxy, project: Project, seconds: float) -> None:
    match event.split():
        case ["kill", _]:
            process.kill()
        case ["kill", *_]:
            (project.folder / "doomed").touch()
        case ["stop", _]:
            process.terminate()
        case ["freeze", _]:
            os.kill(process.pid, signal.SIGSTOP)
            await asyncio.sleep(seconds)
            os.kill(process.pid, signal.SIGCONT)
        case ["stall", _]:
            proxy.flowing.clear()
            await asyncio.sleep(seconds)
            proxy.flowing.set()
        case [kind, _]:
            await until(lambda: proxy.links, 120)
            for writer in proxy.links[-1]:
                writer.transport.abort() if kind == "cut" else proxy.deaf.add(writer)


def replay(project: Project, spoil: Callable[[int, list[Group]], list[Group]] = lambda step, groups: groups) -> bytes:
    """The adapter that the recorded steps give, from the start."""
    config = project.load()
    trainer = Trainer(ModelFiles(config.model), config.lora, "float32", CPU, config.seed)
    start = trainer.snapshot()
    with Ledger.open(project.run / "ledger.sqlite") as ledger:
        for step in range(1, ledger.last_recorded_step() + 1):
            entries, settings = ledger.recorded_step(step)
            groups = spoil(step, [entry.group for entry in entries])
            update(trainer, groups, StepSettings.model_validate_json(settings), start)
    return trainer.snapshot().data


def verify(project: Project, count: int) -> str:
    rollouts, lines = project.rollouts(), project.metrics()
    assert sorted(each["problem"]["n"] for each in rollouts) == list(range(count * PROBLEMS_AN_EVENT))
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    fates = Counter(each["fate"] for each in rollouts)
    assert sum(line["trained"] for line in lines) == fates["trained"]
    with_signal = sum(line["trained"] > 0 for line in lines)
    assert with_signal >= 0.9 * len(lines)
    assert replay(project) == project.weights()
    middle = next(line["step"] for line in lines[len(lines) // 2 :] if line["trained"] == 2)
    assert replay(project, lambda step, groups: groups[1:] if step == middle else groups) != project.weights()
    assert replay(project, lambda step, groups: groups + groups[:1] if step == middle else groups) != project.weights()
    assert "Traceback" not in (project.folder / "log").read_text()
    return f"{len(lines)} steps, {with_signal} with signal; fates {dict(fates)}. The replay is equal bit for bit."


def main(count: int = 100, seed: int = 0) -> None:
    torch.set_num_threads(1)  # here and in each process, so that they all add in the same order
    folder, began = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    print(f"The run and its log are in {folder}.", flush=True)
    project = Project(folder, save_model(folder / "model"))
    print(dict(asyncio.run(torment(project, count, seed))))
    print(verify(project, count), f"It took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
