"""Sends a learner malformed, truncated and oversized messages, with a valid key, while it trains.

python -m benchmarks.flood [OVERSIZED] [SEED] [MESSAGES]
"""

import random
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import msgpack
import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from asyncrl.protocol import codec, messages
from asyncrl.protocol.keys import WorkerKey
from benchmarks.harness.cluster import local_cluster
from benchmarks.harness.groups import make_group
from benchmarks.harness.runs import Project, new_project, wait_until

MAX_GROWTH_MB = 600


def malformed_messages(rng: random.Random) -> Iterator[list[bytes]]:
    """Yields, without end, the frames of messages that the learner must reject."""
    result = messages.Result(lease="letters/0/1#0", attempt=0, outcome=make_group(), clock=messages.Clock())
    encoded = codec.encode(result)

    def with_turn(**changes: object) -> bytes:
        fields = result.model_dump()
        fields["outcome"]["episodes"][0]["turns"][0] |= changes
        return msgpack.packb([1, "Result", fields])

    yield [b"\xdd" + (60 << 20).to_bytes(4) + b"\x90" * (60 << 20)]  # sixty million empty lists
    yield [b"\xdc\x10\x00" + (b"\xdc\x10\x00" + b"\x80" * 4096) * 4096]  # sixteen million, in lists of a fair size
    yield [b""] * 20_000
    while True:
        yield [b"\xc1" + rng.randbytes(rng.randrange(2000))]
        yield [encoded[: rng.randrange(len(encoded))]]
        yield [encoded + b"\0"]
        yield [encoded, b"a second frame"]
        yield [b"\x91" * rng.randrange(1, 5000)]
        yield [codec.encode(messages.Rejoin())]
        yield [with_turn(logprobs=np.float32([np.nan, -1]).tobytes())]
        yield [with_turn(tokens=np.int32([5]).tobytes())]
        yield [with_turn(kept=rng.randrange(1, 2**63))]
        yield [encoded]  # well formed, but for a lease that was never given


def oversized_message(number: int) -> list[bytes]:
    """Returns one frame that is too large or, every fourth time, 2 GB in frames that are not."""
    if number % 4 == 0:
        return [bytes(1 << 20)] * 2048
    return [bytes(codec.MAX_MESSAGE_BYTES + 2048)]


@contextmanager
def joined_socket(address: str, key_file: Path) -> Iterator[zmq.Socket]:
    """Yields a raw socket that has joined the learner as a worker."""
    key = WorkerKey.read(key_file)
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.curve_secretkey = key.secret.encode()
        dealer.curve_publickey = zmq.curve_public(key.secret.encode())
        dealer.curve_serverkey = key.learner.encode()
        dealer.linger = 0
        dealer.rcvtimeo = 60_000
        dealer.connect(address)
        dealer.send(codec.encode(messages.Hello()))
        dealer.recv()
        yield dealer


def _is_disconnected_for(frames: list[bytes], address: str, key_file: Path) -> bool:
    with joined_socket(address, key_file) as dealer, dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        dealer.send_multipart(frames, copy=False)
        is_disconnected = bool(monitor.poll(60_000) and recv_monitor_message(monitor))
        dealer.disable_monitor()
        return is_disconnected


def _peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1e3


def flood(project: Project, malformed: int, oversized: int, seed: int) -> str:
    """Asserts that each bad message is counted while training goes on, and returns a summary."""

    def total(metric: str) -> int:
        return sum(line[metric] for line in project.metrics())

    project.write_code("def reward(completion): return sum(map(ord, completion))")
    key_file = project.run / "worker.key"
    with local_cluster(project, "steps=") as cluster:
        learner = cluster.start_learner()
        cluster.start_worker()
        wait_until(lambda: len(project.metrics()) > 20)
        steps_before = len(project.metrics())
        peak_before = _peak_mb(learner.pid)
        began = time.monotonic()

        with joined_socket(cluster.address, key_file) as dealer:
            for frames in islice(malformed_messages(random.Random(seed)), malformed):
                dealer.send_multipart(frames)
            wait_until(lambda: total("rejected") >= malformed, 300)
            steps_with_rejections = [line for line in project.metrics() if line["rejected"]]
            for number in range(oversized):
                assert _is_disconnected_for(oversized_message(number), cluster.address, key_file)
            wait_until(lambda: total("disconnects") >= oversized)
            assert total("rejected") == malformed
            assert total("disconnects") == oversized

        seconds = time.monotonic() - began
        growth = _peak_mb(learner.pid) - peak_before
        assert len(steps_with_rejections) > 1
        assert growth < MAX_GROWTH_MB
        assert total("error") == total("lost") == 0
        assert "Traceback" not in cluster.log.read_text()
        steps = len(project.metrics()) - steps_before
    return (
        f"{malformed} rejected and {oversized} cut off in {seconds:.0f} s, in which {steps} steps were taken. "
        f"The learner's peak memory rose by {growth:.0f} MB."
    )


def main(oversized: int = 100, seed: int = 0, messages_in_all: int = 10_000) -> None:
    print(flood(new_project("flood"), messages_in_all - oversized, oversized, seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
