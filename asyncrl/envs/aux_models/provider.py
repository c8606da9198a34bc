"""The interfaces between an environment and its auxiliary models, and the errors that cross them."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from asyncrl.config.env import OtherModel
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Reply
from asyncrl.runtime.errors import UserError
from asyncrl.types import Message, Sampler


class ChatModel(Protocol):
    """A model that replies to a chat, whether it runs on the worker or at an endpoint."""

    async def reply(self, messages: Sequence[Message], seed: int | None = None) -> Reply: ...


class ModelProvider(Protocol):
    """Runs models on behalf of the environments, which open no engine themselves."""

    @property
    def base(self) -> Sampler:
        """The run's model without its adapter."""

    def serve(self, files: ModelFiles, settings: OtherModel) -> AbstractAsyncContextManager[Sampler]:
        """Loads another model, and serves it until the context ends."""


class NeedsWeights(UserError):
    """A local model was called in a command that has no `ModelProvider`, such as `asyncrl check`."""

    def __init__(self) -> None:
        super().__init__("it needs a model's weights, which this command does not load.")


class NoAnswer(UserError):
    """An auxiliary model gave no usable answer this time. That never counts as a tie, a loss or a zero."""
