"""Kill, freeze and cut off a learner and its workers at random, and then check that nothing was lost or doubled.

python -m benchmarks.chaos [EVENTS] [SEED]
"""

import asyncio
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from benchmarks.processes import new_project, processes
from tests.audit import audit
from tests.runs import Project, until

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


async def torment(project: Project, count: int, seed: int) -> Counter[str]:
    """Gives how often each event happened. Every kind comes once before any comes again."""
    chance, size = random.Random(seed), count * PROBLEMS_AN_EVENT
    project.write_code(REWARD)
    project.write_rows([{"prompt": f"Say {n}.", "n": n, "last": n == size - 1} for n in range(size)])
    settings = ["steps=", "epochs=1", "dtype=float32", "env.letters.shuffle=false", "learner.checkpoint_every=3"]

    async def make_progress() -> None:
        reached = len(project.metrics())
        await until(lambda: len(project.metrics()) > min(reached, size // 2 - 8), 120)

    with processes(project, *settings, "learner.lease_timeout=3") as start:
        proxy = Proxy(start.port)
        server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
        address = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        running = [start.learner(), start.worker(address), start.worker(address)]
        await until((project.run / "learner.key").exists, 120)
        happened, deck = Counter[str](), list[str]()
        for _ in range(count):
            deck = deck or chance.sample(EVENTS, len(EVENTS))
            happened[event := deck.pop()] += 1
            if chance.random() < 0.5:  # or else it strikes during the recovery from the one before
                await make_progress()
            await asyncio.sleep(chance.uniform(0, 1))
            victim = 0 if "learner" in event else chance.choice([1, 2])
            await _strike(event, running[victim], proxy, project, chance.uniform(0.5, 4))
            if event.startswith(("kill", "stop")):
                await until(lambda victim=victim: not running[victim].is_alive(), 120)
                (project.folder / "doomed").unlink(missing_ok=True)
                running[victim] = start.worker(address) if victim else start.learner()
        await make_progress()
        await until(lambda: proxy.joined() == 2, 120)  # a worker that is away when the run ends is not told so
        (project.folder / "calm").touch()
        await until(lambda: not running[0].is_alive(), 60 + 5 * count)
        await until(lambda: not any(process.is_alive() for process in running), 15)
        assert [process.exitcode for process in running] == [0, 0, 0]
        server.close()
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


def main(count: int = 100, seed: int = 0) -> None:
    project, began = new_project("chaos"), time.monotonic()
    print(dict(asyncio.run(torment(project, count, seed))))
    print(audit(project, count * PROBLEMS_AN_EVENT), f"It took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
