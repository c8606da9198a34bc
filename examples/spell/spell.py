"""A token-level environment, with a data set made in code and a reward that depends on the whole group."""

import random
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncrl import Env, EnvGroupBuilder, ModelInput, Renderer, RLDataset, RLDatasetBuilder, StepResult, Trajectory


@dataclass
class NameAWord(Env):
    letter: str
    renderer: Renderer
    answer: str = ""

    async def initial_observation(self) -> tuple[ModelInput, Sequence[str | int]]:
        question = {"role": "user", "content": f"Name one word that starts with {self.letter}."}
        return self.renderer.build_generation_prompt([question]), self.renderer.get_stop_sequences()

    async def step(self, action: list[int], *, extra: Mapping[str, Any]) -> StepResult:
        message, _ = self.renderer.parse_response(action)
        self.answer = message["content"].strip().upper()
        return StepResult(reward=float(self.answer.startswith(self.letter)), episode_done=True)


@dataclass
class Round(EnvGroupBuilder):
    letter: str
    size: int
    renderer: Renderer

    async def make_envs(self) -> Sequence[Env]:
        return [NameAWord(self.letter, self.renderer) for _ in range(self.size)]

    async def compute_group_rewards(
        self, trajectory_group: list[Trajectory], env_group: Sequence[Any]
    ) -> list[tuple[float, dict[str, float]]]:
        """Penalises each answer that another episode of the group also gave."""
        answers = [env.answer for env in env_group]
        repeated = [float(answers.count(answer) > 1) for answer in answers]
        return [(-0.2 * each, {"repeated": each}) for each in repeated]


@dataclass
class Rounds(RLDataset):
    letters: Sequence[str]
    size: int
    renderer: Renderer

    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        return [Round(self.letters[index], self.size, self.renderer)]

    def __len__(self) -> int:
        return len(self.letters)


@dataclass
class Spell(RLDatasetBuilder):
    renderer: Renderer
    group_size: int
    seed: int

    async def __call__(self) -> tuple[RLDataset, RLDataset]:
        letters = random.Random(self.seed).sample(string.ascii_uppercase, 26)
        return Rounds(letters[:20], self.group_size, self.renderer), Rounds(letters[20:], 1, self.renderer)
