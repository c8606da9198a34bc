"""The JSON requests that the SDK sends."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError, model_validator

from asyncrl.runtime.errors import UserError, shortened
from asyncrl.types import MAX_KEPT_TOKENS, EncodedTextChunk, ImageChunk, ModelInput

M = TypeVar("M", bound=BaseModel)

SESSION_ID = r"[0-9a-f]{32}"
_MAX_METADATA_BYTES = 64 << 10
_MAX_STOPS = 256
_CENTURY_SECONDS = 100 * 365 * 86400

SessionId = Annotated[str, Field(pattern=f"^{SESSION_ID}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Token = Annotated[int, Field(ge=0, lt=1 << 31)]
Seconds = Annotated[int, Field(gt=0, le=_CENTURY_SECONDS)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]


def parse(schema: type[M], body: bytes) -> M:
    """Returns the validated request, or raises a `UserError` that names its first mistake."""
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        mistake = error.errors(include_input=False)[0]
        place = ".".join(map(str, mistake["loc"])) or "The request"
        raise UserError(shortened(f"{place}: {mistake['msg'].removeprefix('Value error, ')}", 500)) from None


class Message(BaseModel):
    """A request, or a part of one. A field that is not declared is refused, unless its value asks for nothing."""

    model_config = ConfigDict(extra="allow", protected_namespaces=(), frozen=True)

    type: str = ""

    @model_validator(mode="after")
    def _refuse_unknown_options(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value:
                raise ValueError(f'this server does not have the option "{name}". Leave it out.')
        return self


class WithMetadata(Message):
    user_metadata: dict[str, str] | None = None

    @model_validator(mode="after")
    def _limit_metadata(self) -> Self:
        if len(json.dumps(self.user_metadata)) > _MAX_METADATA_BYTES:
            raise ValueError(f"user_metadata may have at most {_MAX_METADATA_BYTES} bytes.")
        return self


class Heartbeat(Message):
    session_id: SessionId


class OfResult(BaseModel):
    request_id: str


class OfModel(Message):
    model_id: str


class OfCheckpoint(Message):
    tinker_path: str


class SetTtl(Message):
    ttl_seconds: Seconds | None = None


class Page(BaseModel):
    limit: Count = 100
    offset: Count = 0


class InOrder(BaseModel):
    """The place of a request in its training client's order. It is read first, so a refused request keeps its place."""

    model_config = ConfigDict(protected_namespaces=())

    model_id: str = ""
    seq_id: Count = 0


class OptimizerConfig(BaseModel):
    type: str = "adamw"

    @model_validator(mode="after")
    def _require_adam(self) -> Self:
        if self.type != "adamw":
            raise ValueError(f'this server has no optimizer "{self.type}". Use Adam, which is the default.')
        return self


class LoraConfig(Message):
    rank: Annotated[int, Field(gt=0)]
    seed: int | None = None
    train_unembed: bool = True
    train_mlp: bool = True
    train_attn: bool = True


class NewModel(WithMetadata):
    session_id: SessionId
    model_seq_id: Count
    optimizer_config: OptimizerConfig | None = None

    @property
    def model_id(self) -> str:
        """The SDK derives this id too, so its form is fixed."""
        return f"{self.session_id}:train:{self.model_seq_id}"


class CreateModel(NewModel):
    base_model: str
    lora_config: LoraConfig


class CreateModelFromState(NewModel):
    base_model: str | None = None
    path: str
    optimizer: bool


class TrainingRequest(WithMetadata):
    model_id: str
    seq_id: int


class LoadState(TrainingRequest):
    """Loads into an existing client. SDK 0.38 has this, and 0.43 does not."""

    path: str
    optimizer: bool
    optimizer_config: OptimizerConfig | None = None


class AdamParams(Message):
    model_config = ConfigDict(allow_inf_nan=False)

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


class OptimStep(TrainingRequest):
    optimizer_params: OptimizerConfig | None = (
        None  # It comes first, so that another optimizer is named as the mistake.
    )
    adam_params: AdamParams


class Save(TrainingRequest):
    path: str | None = None
    ttl_seconds: Seconds | None = None


class SaveState(Save):
    overwrite: bool = False


class SaveForSampler(Save):
    sampling_session_seq_id: Count | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"


class SaveExternal(Save):
    age_encryption_recipients: Annotated[list[str], Field(max_length=64)] | None = None


class CreateSampler(Message):
    session_id: SessionId
    sampling_session_seq_id: Count
    base_model: str | None = None
    model_path: str | None = None


class Chunk(BaseModel):
    type: str = "encoded_text"
    tokens: list[Token] = []
    data: Base64Bytes = b""
    format: str = "png"
    expected_tokens: Token | None = None

    def converted(self) -> EncodedTextChunk | ImageChunk:
        if self.type == "encoded_text":
            return EncodedTextChunk(tuple(self.tokens))
        if self.type == "image":
            return ImageChunk(self.data, self.format, self.expected_tokens)
        raise unsupported_chunk(self.type)


def unsupported_chunk(kind: str | None) -> UserError:
    return UserError(f'This server takes no chunk of the type "{kind}". Use EncodedTextChunk, or ImageChunk.')


class Prompt(Message):
    chunks: list[Chunk]

    def converted(self) -> ModelInput:
        return ModelInput(tuple(chunk.converted() for chunk in self.chunks))


class SamplingParams(Message):
    max_tokens: int | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[Token | StopString], Field(max_length=_MAX_STOPS)] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


class TargetTokens(Message):
    """A table of tokens, dense or in compressed sparse rows. In a dense one, -1 asks for nothing."""

    data: list[Annotated[int, Field(ge=-1, lt=1 << 31)]]
    dtype: str
    shape: tuple[Token, Token]
    sparse_crow_indices: list[Token] | None = None
    sparse_col_indices: list[Token] | None = None

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry of `data`."""
        height, width = self.shape
        if self.sparse_crow_indices is None:
            if len(self.data) != height * width:
                raise UserError("target_prompt_logprobs does not have as many entries as its shape says.")
            return np.arange(len(self.data)) // width
        counts = np.diff(self.sparse_crow_indices)
        has_each_row = len(self.sparse_crow_indices) == height + 1
        has_each_entry = counts.sum() == len(self.data) == len(self.sparse_col_indices or ())
        if not (has_each_row and has_each_entry) or (counts < 0).any():
            raise UserError("The sparse indices of target_prompt_logprobs do not fit its entries.")
        return np.arange(height).repeat(counts)


class OfSampler(BaseModel):
    sampling_session_id: str
    seq_id: Count
    num_samples: Annotated[int, Field(gt=0)] = 1


class Sample(Message, OfSampler):
    prompt: Prompt
    sampling_params: SamplingParams
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Annotated[int, Field(gt=0)] | None = None
    topk_prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_KEPT_TOKENS)] = 0
    target_prompt_logprobs: TargetTokens | None = None
    topk_sample_logprobs: int = 0
    prompt_alt_tokens_k: int = 0
    record_stability_info: Any = None  # Only stable_reinforce reads what this records, and that loss is refused.

    @model_validator(mode="after")
    def _refuse_other_logprobs(self) -> Self:
        if self.topk_sample_logprobs:
            raise ValueError("this server has no topk_sample_logprobs. Send the reply back with topk_prompt_logprobs.")
        if self.prompt_alt_tokens_k:
            raise ValueError("this server has no prompt_alt_tokens_k. Draw from topk_prompt_logprobs instead.")
        return self
