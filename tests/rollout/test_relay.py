"""Weights that come through an HTTP cache, which may be faulty or hostile."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from asyncrl.learner.versions import PolicyVersion, VersionStore
from asyncrl.learner.weight_server import WeightServer
from asyncrl.monitoring.metrics_sink import NullSink
from asyncrl.protocol.messages import Fetch
from asyncrl.rollout import relay
from asyncrl.rollout.weights import WeightReceiver
from asyncrl.weights import delta
from benchmarks.harness.http_cache import HttpCache
from benchmarks.harness.runs import until
from benchmarks.harness.scraping import free_port
from tests.rollout.test_weights import adapter_of


class Counters(NullSink):
    def __init__(self):
        self.totals = Counter()

    def add(self, name, amount, *labels):
        self.totals[name] += amount


class Worker:
    """A receiver whose link leads straight to the server. It is also the receiver's engine."""

    def __init__(self, server, url):
        self.loaded = {}
        self.metrics = Counters()
        self._server = server
        self._receiver = WeightReceiver(self, self._send, self.metrics, relay.Relay(url, self.metrics))

    async def load(self, version, adapter):
        self.loaded[version] = adapter

    async def fetch(self, version):
        async with self._receiver.using(version, pinned=True):
            return self.loaded[version]

    async def _send(self, fetch):
        self._receiver.handle(await self._server.answer(fetch))


@asynccontextmanager
async def learner_behind_a_cache(spoil=None):
    versions = VersionStore()
    for number in (1, 2):
        versions.add(PolicyVersion.exact(number, number, adapter_of(number)))
    metrics = Counters()
    server = WeightServer(versions, metrics)
    port = free_port()
    async with asyncio.TaskGroup() as tasks, HttpCache(f"http://127.0.0.1:{port}", spoil).serving() as url:
        serving = tasks.create_task(server.serve_http("127.0.0.1", port))
        await until(lambda: server._serves_http)
        yield server, url, metrics
        serving.cancel()


async def test_learner_sends_one_copy_for_many_workers():
    async with learner_behind_a_cache() as (server, url, metrics):
        workers = [Worker(server, url) for _ in range(20)]
        for version in (1, 2):
            assert await asyncio.gather(*(each.fetch(version) for each in workers)) == [adapter_of(version)] * 20
    one_copy = len(delta.encode(adapter_of(1))) + len(delta.encode(adapter_of(2), adapter_of(1)))
    assert metrics.totals["weights_sent_bytes_total"] == one_copy


async def flipped(body):
    return web.Response(body=bytes([body[0] ^ 1]) + body[1:])


async def other_weights(body):
    return web.Response(body=delta.encode(adapter_of(99)))


async def cut_short(body):
    return web.Response(body=body[:-1])


async def error_page(body):
    return web.Response(status=502, text="Bad gateway")


async def redirected(body):
    return web.Response(status=302, headers={"Location": "/elsewhere"})


async def hung(body):
    await asyncio.Future()


@pytest.mark.parametrize("spoil", [flipped, other_weights, cut_short, error_page, redirected, hung])
async def test_bad_relay_costs_one_attempt_and_never_the_weights(spoil, monkeypatch):
    if spoil is hung:
        monkeypatch.setattr(relay, "_PATIENCE_SECONDS", 0.2)
    async with learner_behind_a_cache(spoil) as (server, url, _):
        worker = Worker(server, url)
        assert [await worker.fetch(1), await worker.fetch(2)] == [adapter_of(1), adapter_of(2)]
    assert worker.metrics.totals["weights_relay_errors_total"] == 1


async def test_weights_are_served_only_under_the_digest_that_a_key_holder_is_told():
    async with learner_behind_a_cache() as (server, url, _), aiohttp.ClientSession() as session:
        located = await server.answer(Fetch(version=1, base=None, offset=0, by_digest=True))
        statuses = []
        for name in (located.digest, located.checksum, located.digest[:-1], "1", ""):
            async with session.get(f"{url}/weights/{name}") as response:
                statuses.append(response.status)
    assert statuses == [200, 404, 404, 404, 404]


async def test_run_trains_with_its_weights_through_a_cache(project):
    port = free_port()
    cache = HttpCache(f"http://127.0.0.1:{port}")
    async with cache.serving() as url:
        metrics = await project.train(f"learner.weights_port={port}", f"rollout.weights_url={url}", "max_lag=0")
    assert cache.requests >= 3
    assert all(body.result() for body in cache.bodies.values())
    assert max(line.get("logprob_gap") or 0 for line in metrics) < 1e-3
