"""Send a learner malformed, truncated and oversized messages, with a valid key, while it trains.

python -m benchmarks.flood [OVERSIZED] [SEED]
"""

import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgpack
import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from asyncrl.protocol import codec, messages
from asyncrl.protocol.keys import WorkerKey
from benchmarks.processes import new_project, processes
from tests.groups import make_group
from tests.runs import Project, wait_until

MESSAGES = 10_000


def bad_messages(chance: random.Random) -> Iterator[list[bytes]]:
    result = messages.Result(lease="letters/0/1#0", attempt=0, outcome=make_group(), clock=messages.Clock())
    whole = codec.encode(result)

    def changed(**changes: object) -> bytes:
        fields = result.model_dump()
        fields["outcome"]["episodes"][0]["turns"][0] |= changes
        return msgpack.packb([1, "Result", fields])

    yield [b"\xdd" + (60 << 20).to_bytes(4) + b"\x90" * (60 << 20)]  # sixty million empty lists
    yield [b"\xdc\x10\x00" + (b"\xdc\x10\x00" + b"\x80" * 4096) * 4096]  # sixteen million, in lists of a fair size
    yield [b""] * 20_000
    while True:
        yield [b"\xc1" + chance.randbytes(chance.randrange(2000))]
        yield [whole[: chance.randrange(len(whole))]]
        yield [whole + b"\0"]
        yield [whole, b"a second frame"]
        yield [b"\x91" * chance.randrange(1, 5000)]
        yield [codec.encode(messages.Rejoin())]
        yield [changed(logprobs=np.float32([np.nan, -1]).tobytes())]
        yield [changed(tokens=np.int32([5]).tobytes())]
        yield [changed(kept=chance.randrange(1, 2**63))]
        yield [whole]  # well formed, for a lease that was never given


@contextmanager
def key_holder(address: str, key_file: Path) -> Iterator[zmq.Socket]:
    key = WorkerKey.read(key_file)
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.curve_secretkey, dealer.curve_serverkey = key.secret.encode(), key.learner.encode()
        dealer.curve_publickey, dealer.linger, dealer.rcvtimeo = zmq.curve_public(key.secret.encode()), 0, 60_000
        dealer.connect(address)
        dealer.send(codec.encode(messages.Hello()))
        dealer.recv()
        yield dealer


def _is_cut_off(address: str, key_file: Path, frames: list[bytes]) -> bool:
    with key_holder(address, key_file) as dealer, dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        dealer.send_multipart(frames, copy=False)
        is_cut = bool(monitor.poll(60_000) and recv_monitor_message(monitor))
        dealer.disable_monitor()
        return is_cut


def _peak_mb(pid: int) -> float:
    return (
        next(int(line.split()[1]) for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "HWM" in line)
        / 1e3
    )


def flood(project: Project, oversized: int, seed: int) -> str:
    def total(name: str) -> int:
        return sum(line[name] for line in project.metrics())

    project.write_code("def reward(completion): return sum(map(ord, completion))")
    key, malformed = project.run / "worker.key", MESSAGES - oversized
    with processes(project, "steps=") as start:
        learner, _ = start.learner(), start.worker()
        wait_until(lambda: len(project.metrics()) > 20)
        first, peak, began = len(project.metrics()), _peak_mb(learner.pid), time.monotonic()
        with key_holder(start.address, key) as dealer:
            for _, frames in zip(range(malformed), bad_messages(random.Random(seed)), strict=False):
                dealer.send_multipart(frames)
            wait_until(lambda: total("rejected") >= malformed, 300)
            meanwhile = sum(line["rejected"] > 0 for line in project.metrics())
            for number in range(oversized):  # one frame that is too large, or 2 GB in frames that are not
                frames = [bytes(1 << 20)] * 2048 if number % 4 == 0 else [bytes(codec.MAX_MESSAGE_BYTES + 2048)]
                assert _is_cut_off(start.address, key, frames)
            wait_until(lambda: total("disconnects") >= oversized)
            assert (total("rejected"), total("disconnects")) == (malformed, oversized)
        seconds, growth = time.monotonic() - began, _peak_mb(learner.pid) - peak
        assert meanwhile > 1 and growth < 600
        assert total("error") == total("lost") == 0 and "Traceback" not in start.log.read_text()
        return (
            f"{malformed} rejected and {oversized} cut off in {seconds:.0f} s, in which "
            f"{len(project.metrics()) - first} steps were taken. The learner's peak memory rose by {growth:.0f} MB."
        )


def main(oversized: int = 100, seed: int = 0) -> None:
    print(flood(new_project("flood"), oversized, seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
