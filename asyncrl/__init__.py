"""Asynchronous reinforcement learning for language models. The names below are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncrl.envs.chat import ChatEnv, ChatStep
    from asyncrl.envs.games.game import Game, Seat
    from asyncrl.envs.judges.judge import Judge
    from asyncrl.envs.renderer import Renderer, Reply
    from asyncrl.envs.tokens import Env, EnvGroupBuilder, RLDataset, RLDatasetBuilder, StepResult
    from asyncrl.errors import ProblemError
    from asyncrl.types import Datum, EncodedTextChunk, ModelInput, Trajectory, TrajectoryGroup, Transition

__all__ = [
    "ChatEnv",
    "ChatStep",
    "Datum",
    "EncodedTextChunk",
    "Env",
    "EnvGroupBuilder",
    "Game",
    "Judge",
    "ModelInput",
    "ProblemError",
    "RLDataset",
    "RLDatasetBuilder",
    "Renderer",
    "Reply",
    "Seat",
    "StepResult",
    "Trajectory",
    "TrajectoryGroup",
    "Transition",
]

_HOMES = "errors", "types", "envs.tokens", "envs.renderer", "envs.chat", "envs.games.game", "envs.judges.judge"


def __getattr__(name: str) -> object:
    """A name is imported when it is first used, so that a command starts without what it does not need."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"{__name__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
