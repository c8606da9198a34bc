"""What the SDK cannot be made to do on demand: requests that are reordered, repeated or lost, and the limits."""

import random
import secrets
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import tinker
from hypothesis import given
from hypothesis import strategies as st
from tinker.proto.request_conv import forward_backward_request_to_proto

from asyncrl.config.tinker import Tinker
from asyncrl.runtime.errors import UserError
from asyncrl.tinker_server.checkpoints import CheckpointStore
from asyncrl.tinker_server.messages import TargetTokens
from asyncrl.tinker_server.request_order import RequestOrder
from asyncrl.tinker_server.sessions import Sessions
from benchmarks.harness.runs import wait_until
from benchmarks.harness.tinker_server import TinkerServer
from tests import commands
from tests.tinker_server.data import ADAM, make_datum, train, weights_of


class RawClient:
    """A training client that sends each request with the `seq_id` that the test chooses, and no heartbeat."""

    def __init__(self, server):
        self.http = httpx.Client(base_url=f"{server.url}/api/v1/", headers={"X-API-Key": server.key}, timeout=60)
        self.session = secrets.token_hex(16)
        lora = {"rank": 4, "seed": 0}
        self.creation = {"session_id": self.session, "model_seq_id": 0, "base_model": server.model, "lora_config": lora}
        self.model_id = self.result(self.http.post("create_model", json=self.creation)).json()["model_id"]

    def result(self, response):
        return self.http.post("retrieve_future", json={"request_id": response.json()["request_id"]})

    def backward(self, seq_id, data, suffix=b""):
        inputs = tinker.types.ForwardBackwardInput(data=data, loss_fn="cross_entropy")
        request = tinker.types.ForwardBackwardRequest(
            forward_backward_input=inputs, model_id=self.model_id, seq_id=seq_id
        )
        return self.http.post(
            "forward_backward", content=forward_backward_request_to_proto(request).SerializeToString() + suffix
        )

    def post(self, route, seq_id, **fields):
        return self.http.post(route, json={"model_id": self.model_id, "seq_id": seq_id, **fields})

    def step(self, seq_id):
        return self.post("optim_step", seq_id, adam_params=ADAM.model_dump())

    def weights(self, server, seq_id):
        path = self.result(self.post("save_weights_for_sampler", seq_id, path="now")).json()["path"]
        self.http.post(f"sessions/{self.session}/finish")
        return (server.folder_of(path) / "adapter_model.safetensors").read_bytes()


@given(st.lists(st.integers(0, 9)), st.permutations(range(10)))
def test_order_hands_out_each_request_once_in_any_order_of_arrival(repeats, arrivals):
    order = RequestOrder(max_bytes=1000)
    ran = []
    for seq_id in [*repeats, *arrivals, *repeats]:
        if not order.has_seen(seq_id):
            order.add(seq_id, 1, f"request {seq_id}")
        ran += iter(order.pop, None)
    assert ran == [f"request {seq_id}" for seq_id in range(10)]
    assert order.waiting_bytes == 0


def test_shuffled_and_repeated_requests_train_as_ordered_ones_do(server, client):
    raw = RawClient(server)
    sends = []
    for step in range(4):
        for part in (1, 2):
            data = [make_datum([step + 8, part])]
            client.forward_backward(data, "cross_entropy")
            sends.append(partial(raw.backward, 3 * step + part, data))
        client.optim_step(ADAM)
        sends.append(partial(raw.step, 3 * step + 3))
    sends.append(partial(raw.http.post, "create_model", json=raw.creation))
    for send in random.Random(0).sample(sends * 2, 2 * len(sends)):
        send().raise_for_status()
    assert raw.weights(server, 13) == weights_of(client, server).data


def test_step_that_lacks_a_request_is_left_out_and_the_late_request_never_runs(server, client):
    raw = RawClient(server)
    raw.backward(2, [make_datum([1, 2])])
    assert "request 1 of this client never reached" in raw.result(raw.step(3)).json()["error"]
    assert "too late" in raw.result(raw.backward(1, [make_datum([3, 4])])).json()["error"]
    raw.backward(4, [make_datum()])
    raw.step(5)
    train(client)
    assert raw.weights(server, 6) == weights_of(client, server).data


@pytest.mark.parametrize("key", ["", "tml-wrong"])
def test_only_a_key_holder_gets_in(server, key):
    for method, route in (("POST", "create_session"), ("GET", "training_runs"), ("POST", "retrieve_future")):
        assert httpx.request(method, f"{server.url}/api/v1/{route}", headers={"X-API-Key": key}).status_code == 401
    assert (server.checkpoints / "api.key").stat().st_mode & 0o077 == 0


def test_option_of_a_later_sdk_is_refused_by_name_unless_it_asks_for_nothing(server):
    raw = RawClient(server)
    assert "nesterov" in raw.result(raw.post("optim_step", 1, adam_params={"nesterov": True})).json()["error"]
    assert "metrics" in raw.result(raw.post("optim_step", 2, adam_params={"nesterov": False})).json()
    field_number_15 = b"\x78\x01"
    assert "field number 15" in raw.result(raw.backward(3, [make_datum()], field_number_15)).json()["error"]
    raw.weights(server, 4)


def test_limits_refuse_at_once_and_a_silent_session_is_freed(tmp_path, files):
    limits = [
        "tinker.max_adapters=1",
        "tinker.max_queue_mb=0.001",
        "tinker.max_sequences=2",
        "tinker.session_timeout=4",
    ]
    with TinkerServer(tmp_path, files.name, *limits) as server:
        raw = RawClient(server)
        assert "tinker.max_adapters" in raw.http.post("create_model", json=raw.creation | {"model_seq_id": 1}).text
        batch = [make_datum()] * 20
        assert raw.backward(2, batch).status_code == 429
        assert raw.result(raw.backward(1, batch)).headers["Content-Type"] == "application/x-protobuf"
        assert server.metric('tinker_refusals_total{status="429"}') == 1
        assert server.metric('tinker_tokens_total{use="trained"}') == 100
        assert httpx.get(f"{server.metrics_url}/readyz").status_code == 200

        wait_until(lambda: "is freed" in server.log.read_text(), 30)
        with server.service_client() as service:  # The SDK waits out a 429, so small limits only slow it down.
            client = service.create_lora_training_client(files.name, rank=4).result()
            sampler = client.save_weights_and_get_sampling_client().result()
            params = tinker.SamplingParams(max_tokens=50)
            futures = [sampler.sample(tinker.ModelInput.from_ints([5]), 2, params) for _ in range(2)]
            assert [len(future.result().sequences) for future in futures] == [2, 2]
        assert server.metric('tinker_refusals_total{status="429"}') > 1


def test_server_refuses_a_folder_in_use_and_a_key_that_the_sdk_would_not_send(server, files, tmp_path, monkeypatch):
    assert "is running in" in commands.run("tinker-server", files.name, cwd=server.folder).stderr
    monkeypatch.setenv("TINKER_API_KEY", "secret")
    assert '"tml-"' in commands.run("tinker-server", files.name, cwd=tmp_path).stderr


async def test_session_that_has_missed_its_heartbeats_gives_way_to_a_new_client(tmp_path):
    sessions = Sessions(Tinker(max_adapters=1), CheckpointStore(tmp_path))
    sessions.add_run("first", "ended", "model").adapter = SimpleNamespace(free=lambda: None)
    with pytest.raises(UserError, match="max_adapters"):
        sessions.add_run("second", "new", "model")
    sessions.by_id["ended"].last_seen -= 30
    sessions.add_run("second", "new", "model")
    assert list(sessions.runs) == ["second"]
    await sessions.close()


@pytest.mark.parametrize(
    ("data", "shape", "starts", "rows"),
    [
        ([7, 8, 9, 10], (2, 2), None, [0, 0, 1, 1]),
        ([], (3, 0), None, []),
        ([7], (2, 2), [0, 0, 1], [1]),
        ([], (0, 2), [0], []),
    ],
)
def test_each_target_token_is_in_its_row(data, shape, starts, rows):
    table = TargetTokens(
        data=data, dtype="int64", shape=shape, sparse_crow_indices=starts, sparse_col_indices=[0] * len(data)
    )
    assert table.rows.tolist() == rows


@pytest.mark.parametrize(("height", "starts"), [(0, []), (1, []), (1, [0]), (0, [0, 0])])
def test_sparse_targets_without_a_start_for_each_row_are_refused(height, starts):
    table = TargetTokens(data=[], dtype="int64", shape=(height, 2), sparse_crow_indices=starts)
    with pytest.raises(UserError, match="target_prompt_logprobs"):
        table.rows.tolist()
