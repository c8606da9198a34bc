"""Sums of two two-digit numbers. The reward is 1 if the reply's last number is right."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.graders.numbers import last_number
from asyncrl.envs.groups import RowGroup
from asyncrl.envs.tokens import EnvGroupBuilder, RLDataset, RLDatasetBuilder
from asyncrl.rendering.renderer import Renderer, Reply

_HELD_OUT = 200


class Sum(ChatEnv):
    async def respond(self, reply: Reply) -> ChatStep:
        return ChatStep(float(last_number(reply.text) == self.problem["answer"]))


@dataclass(frozen=True)
class Sums(RLDataset):
    terms: Sequence[tuple[int, int]]
    group_size: int
    renderer: Renderer

    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        a, b = self.terms[index]
        return [RowGroup({"question": f"What is {a} + {b}?", "answer": a + b}, self.group_size, Sum, self.renderer)]

    def __len__(self) -> int:
        return len(self.terms)


@dataclass(frozen=True)
class Arithmetic(RLDatasetBuilder):
    renderer: Renderer
    group_size: int
    seed: int

    async def __call__(self) -> tuple[RLDataset, RLDataset]:
        """The held-out sums are the same for every seed, and are trained on in neither order."""
        pairs = list(combinations_with_replacement(range(10, 100), 2))
        random.Random(0).shuffle(pairs)
        held_out = [(a, b) if index % 2 else (b, a) for index, (a, b) in enumerate(pairs[:_HELD_OUT])]
        train = sorted({terms for a, b in pairs[_HELD_OUT:] for terms in ((a, b), (b, a))})
        random.Random(self.seed).shuffle(train)
        return Sums(train, self.group_size, self.renderer), Sums(held_out, 1, self.renderer)


KIND = Arithmetic
