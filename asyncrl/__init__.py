"""Asynchronous reinforcement learning for language models. The names below are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncrl.client.futures import APIFuture
    from asyncrl.client.runs import Run, start_run
    from asyncrl.client.sampling import SamplingClient
    from asyncrl.client.service import ServiceClient, get_renderer, get_tokenizer
    from asyncrl.client.training import TrainingClient
    from asyncrl.envs.chat import ChatEnv, ChatStep
    from asyncrl.envs.games.game import Game, Seat
    from asyncrl.envs.judges.judge import Judge
    from asyncrl.envs.renderer import Renderer, Reply
    from asyncrl.envs.supervised import SupervisedDataset, SupervisedDatasetBuilder
    from asyncrl.envs.tokens import Env, EnvGroupBuilder, RLDataset, RLDatasetBuilder, StepResult
    from asyncrl.errors import ProblemError, UserError
    from asyncrl.images.reading import open_image
    from asyncrl.types import (
        AdamParams,
        Datum,
        EncodedTextChunk,
        ImageChunk,
        ModelInput,
        SamplingParams,
        TensorData,
        Trajectory,
        TrajectoryGroup,
        Transition,
    )

__all__ = [
    "APIFuture",
    "AdamParams",
    "ChatEnv",
    "ChatStep",
    "Datum",
    "EncodedTextChunk",
    "Env",
    "EnvGroupBuilder",
    "Game",
    "ImageChunk",
    "Judge",
    "ModelInput",
    "ProblemError",
    "RLDataset",
    "RLDatasetBuilder",
    "Renderer",
    "Reply",
    "Run",
    "SamplingClient",
    "SamplingParams",
    "Seat",
    "ServiceClient",
    "StepResult",
    "SupervisedDataset",
    "SupervisedDatasetBuilder",
    "TensorData",
    "TrainingClient",
    "Trajectory",
    "TrajectoryGroup",
    "Transition",
    "UserError",
    "get_renderer",
    "get_tokenizer",
    "open_image",
    "start_run",
]

_HOMES = [
    "errors",
    "types",
    "images.reading",
    "envs.tokens",
    "envs.supervised",
    "envs.renderer",
    "envs.chat",
    "envs.games.game",
]
_HOMES += ["envs.judges.judge", "client.runs", "client.service"]


def __getattr__(name: str) -> object:
    """A name is imported when it is first used, so that a command starts without what it does not need."""
    if name == "types":
        return import_module(f"{__name__}.types")
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"{__name__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
