"""A prompt as the model sees it, in chunks of text and images. A later turn extends it without copying it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

from asyncrl.images.chunks import ImageChunk, image_of
from asyncrl.images.token_history import TokenHistory
from asyncrl.runtime.errors import ProblemError


@dataclass(frozen=True)
class EncodedTextChunk:
    """A run of text tokens within a `ModelInput`."""

    tokens: Sequence[int]

    @property
    def length(self) -> int:
        if "_span" in vars(self):
            _, start, end = vars(self)["_span"]
            return int(end - start)
        return len(self.tokens)

    @classmethod
    def _within(cls, history: TokenHistory, start: int, end: int) -> Self:
        """Returns a chunk of a history's tokens. They are copied into a tuple only if `tokens` is read."""
        chunk = object.__new__(cls)
        vars(chunk)["_span"] = (history, start, end)
        return chunk

    if not TYPE_CHECKING:  # A type checker would otherwise accept any attribute.

        def __getattr__(self, name: str) -> tuple[int, ...]:
            if name != "tokens" or "_span" not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            history, start, end = vars(self)["_span"]
            vars(self)["tokens"] = tuple(history[start:end])
            return self.tokens


@dataclass(frozen=True)
class ModelInput:
    """Everything that the model sees before it replies."""

    chunks: Sequence[EncodedTextChunk | ImageChunk] = ()

    @classmethod
    def from_ints(cls, tokens: Iterable[int]) -> Self:
        """Builds an input from tokens. It is the inverse of `to_ints`, for images too."""
        tokens = list(tokens)
        plain = tuple(map(int, tokens))
        if min(plain, default=0) >= 0:
            return cls((EncodedTextChunk(plain),))
        chunks: list[EncodedTextChunk | ImageChunk] = []
        for image, group in groupby(tokens, key=image_of):
            run = list(group)
            if image is None:
                chunks.append(EncodedTextChunk(tuple(map(int, run))))
                continue
            repeats = len(run) // image.length
            if run == image.as_tokens() * repeats:
                chunks += [image] * repeats
            elif run[0] == image.first_token:  # The sequence was cut within the image, so its tokens stay as they are.
                chunks.append(EncodedTextChunk(tuple(run)))
            else:
                raise ProblemError("the tokens begin within an image. Keep all of it, or none.")
        return cls(tuple(chunks))

    @classmethod
    def empty(cls) -> Self:
        return cls()

    def append(self, chunk: EncodedTextChunk | ImageChunk) -> Self:
        return type(self)((*self.chunks, chunk))

    def append_int(self, token: int) -> Self:
        return self.append(EncodedTextChunk((token,)))

    def to_ints(self) -> list[int]:
        """Returns the tokens. An image gives negative numbers, which refer to it as long as they stay in a list."""
        if (history := _kept_history(self)) is not None:
            return history[:]
        tokens: list[int] = []
        for chunk in self.chunks:
            tokens.extend(chunk.as_tokens() if isinstance(chunk, ImageChunk) else chunk.tokens)
        return tokens

    @property
    def length(self) -> int:
        if (history := _kept_history(self)) is not None:
            return len(history)
        return sum(chunk.length for chunk in self.chunks)


def continued(prompt: ModelInput, tokens: Sequence[int]) -> ModelInput:
    """Returns `ModelInput.from_ints([*prompt.to_ints(), *tokens])`, at the cost of the new tokens alone.

    The result keeps a `TokenHistory` beside its chunks, which `history_of` returns.
    """
    history = _kept_history(prompt)
    if history is None or not history or history[-1] < 0 or not tokens:
        whole = ModelInput.from_ints([*prompt.to_ints(), *tokens])
        return _with_history(whole.chunks, TokenHistory.of(whole.to_ints()))
    added = ModelInput.from_ints(tokens)
    longer = history.extended(added.to_ints())
    if image_of(tokens[0]):
        return _with_history((*prompt.chunks, *added.chunks), longer)
    start = len(history) - prompt.chunks[-1].length
    end = len(history) + added.chunks[0].length
    joined_text = EncodedTextChunk._within(longer, start, end)
    return _with_history((*prompt.chunks[:-1], joined_text, *added.chunks[1:]), longer)


def history_of(prompt: ModelInput) -> TokenHistory:
    """Returns the prompt's tokens. For a prompt that `continued` made, this takes no time."""
    history = _kept_history(prompt)
    return TokenHistory.of(prompt.to_ints()) if history is None else history


def last_tokens(prompt: ModelInput, count: int) -> list[int]:
    """Returns `prompt.to_ints()[-count:]`, and copies no others from a prompt that `continued` made."""
    return (_kept_history(prompt) or prompt.to_ints())[-count:]


def _with_history(chunks: Sequence[EncodedTextChunk | ImageChunk], history: TokenHistory) -> ModelInput:
    prompt = ModelInput(chunks)
    vars(prompt)["_history"] = history  # It is no field, so that `==`, `repr` and `replace` see only the chunks.
    return prompt


def _kept_history(prompt: ModelInput) -> TokenHistory | None:
    return vars(prompt).get("_history")


def as_model_input(model_input: Any) -> ModelInput:
    """Converts a `ModelInput` of Tinker's, or one of ours, into one of ours."""
    chunks: list[EncodedTextChunk | ImageChunk] = []
    for chunk in model_input.chunks:
        if hasattr(chunk, "tokens"):
            chunks.append(EncodedTextChunk(tuple(chunk.tokens)))
        else:
            chunks.append(ImageChunk(chunk.data, chunk.format, chunk.expected_tokens))
    return ModelInput(tuple(chunks))
