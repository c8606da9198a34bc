"""Tests that routes which cannot be trusted are never used. test_experts.py tests those of a real server."""

import base64

import numpy as np
import pytest

from asyncrl.engines.sglang.routes import NoRoutes, RouteReader, RouteRecord, routes_fault


@pytest.fixture
def reader(family_files):
    """A reader for a dense layer followed by one that sends each token to 2 of 8 experts."""
    return RouteReader(family_files("glm4_moe"))


def answer(*experts_of_tokens):
    rows = np.array([[[0] * len(experts), experts] for experts in experts_of_tokens], np.int32)
    return {"meta_info": {"routed_experts": base64.b64encode(rows.tobytes()).decode()}}


def test_routes_are_sorted_and_leave_out_dense_layers(reader):
    assert reader.read(answer([7, 1], [0, 3]), tokens=2).tolist() == [[[1, 7]], [[0, 3]]]


@pytest.mark.parametrize(
    "faulty",
    [
        pytest.param({"meta_info": {}}, id="absent"),
        pytest.param(answer([1, 2]), id="too few"),
        pytest.param(answer([1, 2], [0, 0]), id="unrecorded"),
        pytest.param(answer([1, 2], [1, 8]), id="no such expert"),
        pytest.param(answer([1, 2], [-1, 2]), id="negative"),
    ],
)
def test_completion_has_no_routes_if_one_segments_are_faulty(reader, faulty):
    record = RouteRecord(reader)
    record.add(answer([1, 2]), length=2, server_fault=None)
    with pytest.raises(NoRoutes):
        record.add(faulty, length=4, server_fault=None)
    assert record.request_fields(server_fault=None) == {}
    assert record.routes(length=4) is None


def test_unrecorded_routes_are_noticed_where_a_token_has_one_expert(family_files):
    with pytest.raises(NoRoutes):
        RouteReader(family_files("llama4")).read(answer(*[[0]] * 20), tokens=20)


def test_server_with_a_second_cache_is_not_asked_for_routes():
    info = {"enable_return_routed_experts": True}
    assert routes_fault(info) is None
    assert "--enable-hierarchical-cache" in routes_fault(info | {"enable_hierarchical_cache": True})
