"""What a process lends its environments. They open no engine themselves."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from asyncrl.config.env import OtherModel
from asyncrl.models.files import ModelFiles
from asyncrl.rendering.renderer import Reply
from asyncrl.runtime.errors import UserError
from asyncrl.types import Message, Sampler


class ChatModel(Protocol):
    async def reply(self, messages: Sequence[Message], seed: int | None = None) -> Reply: ...


class ModelProvider(Protocol):
    @property
    def base(self) -> Sampler:
        """The run's model without its adapter."""

    def serve(self, files: ModelFiles, settings: OtherModel) -> AbstractAsyncContextManager[Sampler]: ...


class NeedsWeights(UserError):
    """There is no host, as under `asyncrl check`."""

    def __init__(self) -> None:
        super().__init__("it needs a model's weights, which this command does not load.")


class NoAnswer(UserError):
    """Another model gave nothing that can be used, this time. It is never taken for a tie, a loss or a zero."""
