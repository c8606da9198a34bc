import asyncio
import socket
import time

import pytest

from asyncrl.errors import UserError
from asyncrl.protocol.keys import WorkerKey, generate_keys, run_key
from asyncrl.protocol.messages import Goodbye, Hello, Rejoin
from asyncrl.protocol.sockets import connect, listen

ANY_PORT = "tcp://127.0.0.1:*"


async def test_only_the_runs_key_gets_in():
    (learner_key, worker_key), (_, foreign) = generate_keys(), generate_keys()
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


async def test_wrong_message_is_counted_and_the_next_is_served():
    learner_key, worker_key = generate_keys()
    with listen(ANY_PORT, learner_key) as learner, connect(learner.address, worker_key) as worker:
        await anext(worker.handshakes())
        await worker.send(Rejoin())
        await worker.send(Hello())
        assert (await learner.receive())[1] == Hello()
        assert learner.rejected == 1


async def test_messages_for_an_absent_learner_neither_block_nor_delay_the_exit():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with asyncio.timeout(30):
            with connect(f"tcp://127.0.0.1:{silent.getsockname()[1]}", generate_keys()[1]) as worker:
                for _ in range(3000):
                    await worker.send(Goodbye(reason="x" * 1000))
                closing = time.monotonic()
    assert time.monotonic() - closing < 10


async def test_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with (
            pytest.raises(UserError, match=f"{address} is in use.*learner.listen"),
            listen(address, generate_keys()[0]),
        ):
            pass


def test_keys_are_private_lasting_and_not_interchangeable(tmp_path):
    key = run_key(tmp_path)
    assert run_key(tmp_path) == key
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
    with pytest.raises(UserError, match="not the right kind") as refusal:
        WorkerKey.read(tmp_path / "learner.key")
    assert key.secret not in f"{refusal.value} {key!r}"
