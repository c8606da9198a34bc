"""A scored group as it travels and is stored. Arrays are raw little-endian bytes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress, pairwise
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PlainSerializer, PlainValidator, model_validator

from asyncrl.images.chunks import ImageChunk
from asyncrl.types import Floats, Ints

MAX_UNFOLDED_TOKENS, MAX_IMAGES = 1 << 25, 4096


class Record(BaseModel):
    """Unknown fields are ignored, so that a later release may add some."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


def _array(dtype: str, low: float, high: float) -> PlainValidator:
    def read(value: Any) -> Any:
        if not isinstance(value, bytes | np.ndarray):
            raise ValueError("expected raw bytes")
        array = np.frombuffer(value, dtype) if isinstance(value, bytes) else value.astype(dtype)
        if not ((array >= low) & (array <= high)).all():
            raise ValueError(f"a number is not between {low} and {high}")
        return array

    return PlainValidator(read)


_AS_BYTES = PlainSerializer(lambda array: array.tobytes())
Counts = Annotated[Ints, _array("<i4", 0, 2**31 - 1), _AS_BYTES]
Tokens = Annotated[Ints, _array("<i4", -MAX_IMAGES, 2**31 - 1), _AS_BYTES]
"""Tokens, of which each of image k is -(k + 1)."""
Logprobs = Annotated[Floats, _array("<f4", -1e30, 1e-3), _AS_BYTES]
Name = Annotated[str, Field(max_length=200)]
Number = Annotated[float, Field(ge=-1e37, le=1e37)]  # advantages are float32


class Picture(Record):
    """An image's file. Its `data` is left out where the other side has it."""

    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    tokens: Annotated[int, Field(gt=0, le=MAX_UNFOLDED_TOKENS)]
    data: bytes | None

    @classmethod
    def of(cls, image: ImageChunk) -> Self:
        return cls(digest=image.digest, tokens=image.length, data=image.data)

    @property
    def chunk(self) -> ImageChunk:
        return ImageChunk(self.data or b"", expected_tokens=self.tokens)


class Turn(Record):
    """A prompt and its reply. The prompt is the first `kept` tokens of the turn before it, and then `observed`.

    "The turn before" is its prompt and reply, and runs on from one episode to the next. So a history, and a prompt
    that a group shares, are each sent once.
    """

    kept: NonNegativeInt
    observed: Tokens
    tokens: Counts
    logprobs: Logprobs
    versions: Counts
    truncated: bool
    text: str
    masked: bool = False  # its reply is not trained on

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not 0 < len(self.tokens) == len(self.logprobs) == len(self.versions):
            raise ValueError("a reply needs tokens, and a logprob and a version for each")
        if self.kept + len(self.observed) == 0:
            raise ValueError("a reply needs a prompt")
        return self

    @property
    def length(self) -> int:
        return self.kept + len(self.observed) + len(self.tokens)


class Episode(Record):
    turns: Annotated[list[Turn], Field(fail_fast=True)]  # none for a seat whose game ended before its turn
    reward: Number
    role: Name = ""
    metrics: dict[Name, Number] = {}
    logs: dict[Name, str] = {}
    excluded: bool = False  # from the loss, and from the baseline of the others
    out_of_budget: bool = False

    @model_validator(mode="after")
    def _is_trained_only_with_turns(self) -> Self:
        if not (self.turns or self.excluded):
            raise ValueError("an episode needs a turn")
        return self

    @property
    def text(self) -> str:
        return "\n\n".join(turn.text for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return any(turn.truncated for turn in self.turns)

    @property
    def ends(self) -> list[bool]:
        """Whether each turn ends a sequence. One goes on for as long as each prompt extends the turn before it."""
        return [*(following.kept < turn.length for turn, following in pairwise(self.turns)), True][: len(self.turns)]


class Group(Record):
    episodes: Annotated[list[Episode], Field(min_length=1, fail_fast=True)]
    temperature: Annotated[float, Field(ge=0)]
    tags: list[Name] = []
    images: list[Picture] = []

    @model_validator(mode="after")
    def _keeps_only_what_was_sent(self) -> Self:
        before = 0
        for turn in self.turns:
            if turn.kept > before:
                raise ValueError("a turn keeps more tokens than came before it")
            if turn.observed.min(initial=0) < -len(self.images):
                raise ValueError("a turn shows an image that the group lacks")
            before = turn.length
        return self

    @model_validator(mode="after")
    def _unfolds_within_the_limit(self) -> Self:
        """A few bytes can ask for a long prompt again."""
        if sum(turn.length for each in self.episodes for turn in compress(each.turns, each.ends)) > MAX_UNFOLDED_TOKENS:
            raise ValueError(f"its sequences have more than {MAX_UNFOLDED_TOKENS} tokens in all. Lower group_size")
        return self

    @property
    def turns(self) -> Sequence[Turn]:
        return [turn for episode in self.episodes for turn in episode.turns]

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.tokens) for turn in self.turns)

    @property
    def versions(self) -> Ints:
        """Of every sampled token."""
        return np.concatenate([np.zeros(0, np.int32), *(turn.versions for turn in self.turns)])

    def without_images(self, digests: Collection[str]) -> Self:
        images = [each.model_copy(update={"data": None}) if each.digest in digests else each for each in self.images]
        return self.model_copy(update={"images": images})

    def with_images(self, files: Mapping[str, bytes]) -> Self:
        images = [each.model_copy(update={"data": each.data or files.get(each.digest)}) for each in self.images]
        return self.model_copy(update={"images": images})

    def unfold(self) -> Iterator[Ints]:
        """Each turn's whole prompt and reply."""
        tokens = np.zeros(0, np.int32)
        for turn in self.turns:
            tokens = np.concatenate([tokens[: turn.kept], turn.observed, turn.tokens])
            yield tokens
