"""Asynchronous reinforcement learning for language models. The names below are the public API."""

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
