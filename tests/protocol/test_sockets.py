"""Only key holders get in, and a peer that is absent or slow holds nothing up."""

import asyncio
import socket
import time

import pytest
import zmq
import zmq.asyncio

from asyncrl.protocol import codec, messages
from asyncrl.protocol.keys import WorkerKey, issue_key, revoke_key
from asyncrl.protocol.learner_socket import listen
from asyncrl.protocol.messages import Goodbye, Hello, Rejoin
from asyncrl.protocol.worker_socket import connect
from asyncrl.runtime.errors import UserError

ANY_PORT = "tcp://127.0.0.1:*"


@pytest.fixture
def worker_key(tmp_path):
    return WorkerKey.read(issue_key(tmp_path))


@pytest.fixture
def learner_key(tmp_path, worker_key):
    return tmp_path / "learner.key"


async def test_only_the_runs_key_gets_in(learner_key, worker_key, tmp_path):
    foreign = WorkerKey.read(issue_key(tmp_path / "other"))
    with (
        listen(ANY_PORT, learner_key) as learner,
        connect(learner.address, WorkerKey(secret=foreign.secret, learner=worker_key.learner)) as stranger,
        connect(learner.address, foreign) as other_run,
        connect(learner.address, worker_key) as worker,
    ):
        for peer, outcome in ((stranger, "refused"), (other_run, "failed"), (worker, "succeeded")):
            assert await anext(peer.handshakes()) == outcome
            await peer.send(Hello())
        assert await learner.receive() == (worker.name, Hello())
        learner.send(worker.name, Rejoin())
        assert await worker.receive() == Rejoin()


async def test_wrong_message_is_counted_and_the_next_is_served(learner_key, worker_key):
    with listen(ANY_PORT, learner_key) as learner, connect(learner.address, worker_key) as worker:
        await anext(worker.handshakes())
        await worker.send(Rejoin())
        await worker.send(Hello())
        assert await learner.receive() == (worker.name, Hello())
        assert learner.rejected == 1


async def test_messages_for_an_absent_learner_neither_block_nor_delay_the_exit(worker_key):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with asyncio.timeout(30):
            with connect(f"tcp://127.0.0.1:{silent.getsockname()[1]}", worker_key) as worker:
                for _ in range(3000):
                    await worker.send(Goodbye(reason="x" * 1000))
                closing = time.monotonic()
    assert time.monotonic() - closing < 10


async def test_busy_port_is_named(learner_key):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with (
            pytest.raises(UserError, match=f"{address} is in use.*learner.listen"),
            listen(address, learner_key),
        ):
            pass


async def test_revoked_key_gets_nothing_more_on_its_open_connection_and_cannot_come_back(
    learner_key, worker_key, monkeypatch
):
    monkeypatch.setattr(messages, "HEARTBEAT_SECONDS", 0)
    with listen(ANY_PORT, learner_key) as learner, connect(learner.address, worker_key) as worker:
        await anext(worker.handshakes())
        await worker.send(Hello())
        await learner.receive()
        revoke_key(learner_key.parent, "worker")
        learner.send(worker.name, Rejoin())
        await worker.send(Hello())
        _, message = await learner.receive()
        assert isinstance(message, Goodbye)
        dismissal = await worker.receive()
        assert "revoked" in dismissal.reason
        with connect(learner.address, worker_key) as again:
            assert await anext(again.handshakes()) == "refused"


async def test_damaged_key_file_locks_nobody_out(learner_key, worker_key):
    with listen(ANY_PORT, learner_key) as learner:
        learner_key.write_text("{")
        with connect(learner.address, worker_key) as worker:
            assert await anext(worker.handshakes()) == "succeeded"


async def test_weights_do_not_pile_up_for_a_worker_that_does_not_read(learner_key, worker_key):
    chunk = messages.Chunk(version=1, base=None, checksum="", size=1, offset=0, data=bytes(messages.CHUNK_BYTES))
    with listen(ANY_PORT, learner_key) as learner, zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as deaf:
        deaf.curve_secretkey = worker_key.secret.encode()
        deaf.curve_publickey = zmq.curve_public(worker_key.secret.encode())
        deaf.curve_serverkey = worker_key.learner.encode()
        deaf.rcvhwm = 1
        deaf.linger = 0
        deaf.connect(learner.address)
        await deaf.send(codec.encode(Hello()))
        worker, _ = await learner.receive()
        for _ in range(100):
            learner.send(worker, chunk)
        learner.send(worker, Rejoin())
        chunks = 0
        while codec.decode(await deaf.recv(), messages.FROM_LEARNER) != Rejoin():
            chunks += 1
    assert 0 < chunks < 20


async def test_ten_thousand_workers_with_one_host_name_and_process_id_hardly_ever_share_a_name(worker_key):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        connect(f"tcp://127.0.0.1:{silent.getsockname()[1]}", worker_key) as worker,
    ):
        possible_names = 16 ** len(worker.name.rpartition("-")[2])
    assert 10_000**2 / 2 / possible_names < 1e-6


async def test_worker_that_takes_over_the_descriptor_of_one_that_left_counts_as_connected(learner_key, worker_key):
    with listen(ANY_PORT, learner_key) as learner:
        for _ in range(5):
            with connect(learner.address, worker_key) as worker:
                await anext(worker.handshakes())
                await worker.send(Hello())
                await learner.receive()
                watching = asyncio.create_task(learner.connections.watch())
                await asyncio.sleep(0.02)
                watching.cancel()
                assert learner.is_connected(worker.name)
