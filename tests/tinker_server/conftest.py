"""A server that the tests share, and clients of the real SDK."""

import pytest

from benchmarks.harness.tinker_server import TinkerServer


@pytest.fixture(scope="session")
def server(tmp_path_factory, files):
    limits = [
        "tinker.max_request_mb=0.2",
        "tinker.max_snapshots=3",
        "tinker.reorder_timeout=3",
        "tinker.names=['tiny']",
    ]
    with TinkerServer(tmp_path_factory.mktemp("tinker"), files.name, *limits) as server:
        yield server


@pytest.fixture
def service(server):
    with server.service_client() as service:
        yield service


@pytest.fixture
def client(service, server):
    return service.create_lora_training_client(server.model, rank=4, seed=0).result()
