"""Converts between the SDK's protobuf messages and our own types. No other module imports the SDK."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from tinker.proto import tinker_public_pb2 as pb

from asyncrl.client.adapter_trainer import ForwardBackwardOutput
from asyncrl.client.sampling import SampledSequence
from asyncrl.runtime.errors import UserError
from asyncrl.tinker_server.messages import InOrder, TargetTokens, unsupported_chunk
from asyncrl.types import Datum, EncodedTextChunk, Floats, ImageChunk, Ints, ModelInput

HEADER_BYTES = 128
"""A request's model id and sequence id are within this many of its first bytes."""

_DTYPES: dict[int, Any] = {pb.DTYPE_FLOAT32: np.float32, pb.DTYPE_INT64: np.int64, pb.DTYPE_INT32: np.int32}
_STOP_REASONS = {"stop": pb.STOP_REASON_STOP, "length": pb.STOP_REASON_LENGTH}
_REQUEST_FIELDS = {"model_id", "seq_id", "data", "loss_fn", "loss_fn_config", "loss_fn_config_v2", "forward_only"}
# Only stable_reinforce reads the spans, and that loss is refused.
_DATUM_FIELDS = {"model_input", "loss_fn_inputs", "model_input_spans", "loss_fn_input_spans"}
_MAX_SPARSE_CELLS = 1 << 26  # What the sparse tensors of one request may expand to.


@dataclass(frozen=True)
class PassRequest:
    """A forward pass, or a forward and a backward pass."""

    data: list[Datum]
    loss: str
    options: dict[str, float | str]


@dataclass(frozen=True)
class PromptScores:
    """What a sampling request asked to know of its prompt."""

    logprobs_T: Floats | None = None
    """NaN stands where a token has no logprob."""
    top: tuple[Ints, Floats] | None = None
    targets: tuple[TargetTokens, Floats] | None = None
    """The table that was asked for, and a logprob for each of its entries."""

    @property
    def are_wanted(self) -> bool:
        return any(part is not None for part in (self.logprobs_T, self.top, self.targets))


def read_place(beginning: bytes) -> InOrder:
    """Returns a pass's place in its client's order from its first bytes, so that one too large to read keeps it."""
    for length in range(min(len(beginning), HEADER_BYTES) + 1):
        with suppress(DecodeError):  # Only a cut between two fields leaves a whole message.
            request = pb.ForwardBackwardRequest.FromString(beginning[:length])
            if request.seq_id > 0:
                return InOrder(model_id=request.model_id, seq_id=request.seq_id)
    raise UserError("The request does not begin with its model_id and seq_id. Use a version of the SDK from 0.38 on.")


def parse_pass(body: bytes) -> pb.ForwardBackwardRequest:
    try:
        request: pb.ForwardBackwardRequest = pb.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise UserError("The request is not a ForwardBackwardRequest in protobuf.") from None
    return request


def read_pass(request: pb.ForwardBackwardRequest) -> PassRequest:
    _refuse_other_fields(request, _REQUEST_FIELDS)
    tensors = [tensor for datum in request.data for tensor in datum.loss_fn_inputs.values()]
    cells = sum(abs(math.prod(tensor.shape[:2])) for tensor in tensors if tensor.HasField("sparse_csr"))
    if cells > _MAX_SPARSE_CELLS:
        raise UserError(f"The sparse tensors have {cells} cells, and the most is {_MAX_SPARSE_CELLS}. Send fewer data.")
    data = []
    for index, datum in enumerate(request.data):
        try:
            _refuse_other_fields(datum, _DATUM_FIELDS)
            model_input = ModelInput(tuple(map(_read_chunk, datum.model_input)))
            inputs = {name: _read_tensor(tensor) for name, tensor in datum.loss_fn_inputs.items()}
        except (ValueError, LookupError, UserError) as error:
            raise UserError(f"Datum {index} cannot be read: {error}") from None
        data.append(Datum(model_input, inputs))
    options: dict[str, float | str] = dict(request.loss_fn_config)
    for name, value in request.loss_fn_config_v2.items():
        options[name] = value.text if value.HasField("text") else value.number
    return PassRequest(data, request.loss_fn, options)


def write_pass(output: ForwardBackwardOutput) -> bytes:
    reply = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=output.metrics)
    for outputs in output.loss_fn_outputs:  # Each datum has a record of its own, since their shapes may differ.
        logprobs = outputs["logprobs"].to_numpy().astype(np.float32)
        tensor = pb.BatchedTensor(
            data=logprobs.tobytes(),
            offsets=np.array([0, logprobs.nbytes], np.int64).tobytes(),
            dtype=pb.DTYPE_FLOAT32,
            trailing_shape=logprobs.shape[1:],
        )
        reply.loss_fn_outputs.add(fields={"logprobs": tensor}, num_datums=1)
    return bytes(reply.SerializeToString())


def write_sample(sequences: Sequence[SampledSequence], scores: PromptScores) -> bytes:
    reply = pb.SampleResponse()
    for sequence in sequences:
        reply.sequences.add(
            stop_reason=_STOP_REASONS[sequence.stop_reason],
            tokens=np.array(sequence.tokens, np.int32).tobytes(),
            logprobs=np.array(sequence.logprobs, np.float32).tobytes(),
        )
    if scores.logprobs_T is not None:
        reply.prompt_logprobs = scores.logprobs_T.tobytes()
    if scores.top:
        tokens_T_K, logprobs_T_K = scores.top
        length, k = tokens_T_K.shape
        top = pb.TopkLogprobs(token_ids=tokens_T_K.tobytes(), logprobs=logprobs_T_K.tobytes(), k=k, length=length)
        reply.topk_prompt_logprobs.CopyFrom(top)
    if scores.targets:
        reply.target_prompt_logprobs.CopyFrom(_in_layout_of(*scores.targets))
    return bytes(reply.SerializeToString())


def _refuse_other_fields(message: Any, known: set[str]) -> None:
    """Refuses a field that is set and would be ignored, also one that only a later SDK than the server's has."""
    others = [field.name for field, _ in message.ListFields() if field.name not in known]
    others += [f"number {field.field_number}" for field in UnknownFieldSet(message)]
    if others:
        raise UserError(f"This server does not have the field {others[0]}. Leave it out.")


def _in_layout_of(table: TargetTokens, values: Floats) -> pb.Tensor:
    if table.sparse_crow_indices is None:
        return pb.Tensor(dense=values.tobytes(), dtype=pb.DTYPE_FLOAT32, shape=table.shape)
    sparse = pb.SparseCsr(
        values=values.tobytes(),
        crow_indices=np.array(table.sparse_crow_indices, np.int64).tobytes(),
        col_indices=np.array(table.sparse_col_indices or [], np.int64).tobytes(),
    )
    return pb.Tensor(sparse_csr=sparse, dtype=pb.DTYPE_FLOAT32, shape=table.shape)


def _read_chunk(chunk: pb.Chunk) -> EncodedTextChunk | ImageChunk:
    kind = chunk.WhichOneof("chunk")
    if kind == "encoded_text":
        return EncodedTextChunk(np.frombuffer(chunk.encoded_text.tokens, np.int32).tolist())
    if kind != "image":
        raise unsupported_chunk(kind)
    image = chunk.image
    if image.HasField("override_dimensions"):
        raise UserError("This server has no override_dimensions. Resize the image, or start it with image_args.")
    return ImageChunk(image.data, image.format, image.expected_tokens if image.HasField("expected_tokens") else None)


def _read_tensor(tensor: pb.Tensor) -> np.ndarray:
    dtype = _DTYPES[tensor.dtype]
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(tuple(tensor.shape) or -1)
    height, width = tensor.shape
    values = np.frombuffer(tensor.sparse_csr.values, dtype)
    counts: np.ndarray = np.diff(np.frombuffer(tensor.sparse_csr.crow_indices, np.int64))
    if len(counts) != height or not ((counts >= 0) & (counts <= len(values))).all() or counts.sum() != len(values):
        raise ValueError("the indices of a sparse tensor do not fit its values.")
    dense = np.zeros((height, width), dtype)
    dense[np.arange(height).repeat(counts), np.frombuffer(tensor.sparse_csr.col_indices, np.int64)] = values
    return dense
