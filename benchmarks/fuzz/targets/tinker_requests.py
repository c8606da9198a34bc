"""The Tinker server's requests. An input's first byte chooses a pass in protobuf, a name, or a kind of JSON request."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as pb

from asyncrl.client.batches import validate_batch
from asyncrl.runtime.errors import UserError
from asyncrl.tinker_server import messages, protobuf
from asyncrl.tinker_server.checkpoints import TinkerPath
from asyncrl.tinker_server.samplers import SamplerSource
from benchmarks.fuzz.model import model_files
from benchmarks.fuzz.mutator import Mutator

_PASS, _PATH, _SAMPLER, _FIRST_JSON = range(4)
_SESSION = "0" * 32
_CHECKPOINT = "tinker://run:train:0/weights/first"
_NEW_MODEL = {"session_id": _SESSION, "model_seq_id": 0, "user_metadata": {"a": "b"}}
_TRAINING = {"model_id": "m", "seq_id": 1}
_DENSE = {"data": [1, 2], "dtype": "int64", "shape": [2, 1]}
_SPARSE = _DENSE | {"sparse_crow_indices": [0, 1, 2], "sparse_col_indices": [0, 0]}
_SAMPLE = {
    "sampling_session_id": "s",
    "seq_id": 0,
    "prompt": {"chunks": [{"tokens": [1, 2, 3]}, {"type": "image", "data": "AAAA", "expected_tokens": 2}]},
    "sampling_params": {"max_tokens": 2, "stop": ["a", 1], "temperature": 1},
}
_REQUESTS = [
    (messages.Sample, _SAMPLE | {"target_prompt_logprobs": _DENSE}),
    (messages.Sample, _SAMPLE | {"target_prompt_logprobs": _SPARSE}),
    (messages.CreateModel, _NEW_MODEL | {"base_model": "b", "lora_config": {"rank": 4}}),
    (messages.CreateModelFromState, _NEW_MODEL | {"path": _CHECKPOINT, "optimizer": True}),
    (messages.OptimStep, _TRAINING | {"adam_params": {"learning_rate": 0.1}, "optimizer_params": {"type": "adamw"}}),
    (messages.SaveForSampler, _TRAINING | {"path": "p", "ttl_seconds": 1, "kind": "inflight"}),
    (messages.SaveExternal, _TRAINING | {"age_encryption_recipients": ["age1"]}),
    (messages.CreateSampler, {"session_id": _SESSION, "sampling_session_seq_id": 0, "model_path": _CHECKPOINT}),
]
_DONORS = [body for _, body in _REQUESTS]
_LOSSES = ["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo"]
_OPTIONS = ["temperature", "clip_low_threshold", "clip_high_threshold", "beta", "name"]
_NUMBERS = [0, 1, -1, 2, 3, 1 << 13, 1 << 24, (1 << 31) - 1]


def _dense(values: Any, dtype: Any) -> pb.Tensor:
    array = np.array(values, dtype)
    code = pb.DTYPE_INT64 if dtype is np.int64 else pb.DTYPE_FLOAT32
    return pb.Tensor(dense=array.tobytes(), dtype=code, shape=array.shape)


def _pass(loss: str, targets: Any, **inputs: pb.Tensor) -> bytes:
    request = pb.ForwardBackwardRequest(model_id="m", seq_id=1, loss_fn=loss, loss_fn_config={"temperature": 1})
    datum = request.data.add(loss_fn_inputs={"target_tokens": _dense(targets, np.int64), **inputs})
    datum.model_input.add().encoded_text.tokens = np.int32([3, 4]).tobytes()
    return bytes([_PASS]) + request.SerializeToString(deterministic=True)


def _seeds() -> list[bytes]:
    ones = _dense([1, 1], np.float32)
    rows = np.int64([0, 1, 2]).tobytes()
    csr = pb.SparseCsr(values=ones.dense, crow_indices=rows, col_indices=np.int64([0, 1]).tobytes())
    source = {"model_name": "b", "model_path": _CHECKPOINT, "saved_at": "2026-01-01T00:00:00Z"}
    return [
        _pass("cross_entropy", [4, 5], weights=ones, mask=ones),
        _pass("cross_entropy", [[4, 5], [5, 6]], weights=pb.Tensor(sparse_csr=csr, dtype=ones.dtype, shape=[2, 2])),
        *(_pass(loss, [4, 5], logprobs=_dense([-1, -1], np.float32), advantages=ones) for loss in _LOSSES[1:]),
        bytes([_PATH]) + _CHECKPOINT.encode(),
        bytes([_SAMPLER]) + json.dumps(source).encode(),
        *(bytes([_FIRST_JSON + index]) + json.dumps(body).encode() for index, body in enumerate(_DONORS)),
    ]


SEEDS = _seeds()


def mutate(data: bytes, mutator: Mutator) -> bytes:
    if data[0] == _PASS and mutator.chance(0.8):
        with suppress(DecodeError):
            request = pb.ForwardBackwardRequest.FromString(data[1:])
            _change_pass(request, mutator)
            return data[:1] + request.SerializeToString(deterministic=True)
    if data[0] in (_PASS, _PATH):
        return data[:1] + mutator.change_bytes(data[1:])
    return data[:1] + mutator.change_json(data[1:], _DONORS)


def _change_pass(request: pb.ForwardBackwardRequest, mutator: Mutator) -> None:
    choose = mutator.random.choice
    datum = choose(request.data) if request.data else request.data.add()
    tensor = datum.loss_fn_inputs[choose([*sorted(datum.loss_fn_inputs), "mask"])]
    match mutator.random.randrange(9):
        case 0:
            request.loss_fn = choose(_LOSSES)
        case 1:
            request.loss_fn_config[choose(_OPTIONS)] = choose([*_NUMBERS, np.nan, np.inf])
        case 2:
            request.loss_fn_config_v2[choose(_OPTIONS)].text = choose(["", "1", "x"])
        case 3:
            tensor.shape[:] = [choose([*_NUMBERS, 1 << 62]) for _ in range(mutator.random.randrange(4))]
        case 4:
            tensor.dtype = mutator.random.randrange(6)
        case 5:
            tensor.dense = mutator.change_bytes(tensor.dense)
        case 6:
            name = choose(["values", "crow_indices", "col_indices"])
            setattr(tensor.sparse_csr, name, np.int64([choose(_NUMBERS) for _ in range(choose(range(4)))]).tobytes())
        case 7:
            datum.model_input.add().encoded_text.tokens = np.int32([choose(_NUMBERS)]).tobytes()
        case _:
            image = datum.model_input.add().image
            image.data = b"png"
            image.expected_tokens = choose(_NUMBERS)


def check(data: bytes) -> None:
    body = data[1:]
    with suppress(UserError), np.errstate(all="ignore"):
        if data[0] == _PASS:
            with suppress(UserError):
                protobuf.read_place(body)
            request = protobuf.read_pass(protobuf.parse_pass(body))
            validate_batch(request.data, request.loss, request.options, model_files(), for_backward=True)
        elif data[0] == _PATH:
            text = body.decode(errors="replace")
            SamplerSource.of(text)
            path = TinkerPath.parse(text)
            assert str(path) == text and ".." not in (path.run, path.name)
        elif data[0] == _SAMPLER:
            SamplerSource.of(f"{_SESSION}:sample:0:{body.hex()}")
        else:
            schema, _ = _REQUESTS[(data[0] - _FIRST_JSON) % len(_REQUESTS)]
            _read_sample(messages.parse(schema, body))


def _read_sample(message: Any) -> None:
    if isinstance(message, messages.Sample):
        message.prompt.converted()
        if table := message.target_prompt_logprobs:
            assert len(table.rows) == len(table.data)
