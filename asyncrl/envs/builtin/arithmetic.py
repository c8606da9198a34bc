"""Sums of two two-digit numbers. The reward is 1 if the reply's last number is right."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

from asyncrl.envs.chat import ChatEnv, ChatStep
from asyncrl.envs.graders.numbers import last_number
from asyncrl.envs.row_group import RowGroup
from asyncrl.envs.tokens import EnvGroupBuilder, RLDataset, RLDatasetBuilder
from asyncrl.rendering.renderer import Renderer, Reply

_HELD_OUT_COUNT = 200


class AdditionEnv(ChatEnv):
    """One attempt at one sum."""

    async def respond(self, reply: Reply) -> ChatStep:
        is_correct = last_number(reply.text) == self.problem["answer"]
        return ChatStep(1.0 if is_correct else 0.0)


@dataclass(frozen=True)
class AdditionDataset(RLDataset):
    """One problem in each batch, for each pair of terms."""

    terms: Sequence[tuple[int, int]]
    group_size: int
    renderer: Renderer

    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        a, b = self.terms[index]
        row = {"question": f"What is {a} + {b}?", "answer": a + b}
        return [RowGroup(row, self.group_size, AdditionEnv, self.renderer)]

    def __len__(self) -> int:
        return len(self.terms)


@dataclass(frozen=True)
class Arithmetic(RLDatasetBuilder):
    """Splits the sums. The held-out ones are the same for every seed, and are trained on in neither order."""

    renderer: Renderer
    group_size: int
    seed: int

    async def __call__(self) -> tuple[RLDataset, RLDataset]:
        pairs = list(combinations_with_replacement(range(10, 100), 2))
        random.Random(0).shuffle(pairs)
        # Every other held-out sum has its larger term first.
        held_out = [(a, b) if index % 2 == 1 else (b, a) for index, (a, b) in enumerate(pairs[:_HELD_OUT_COUNT])]
        train_pairs = pairs[_HELD_OUT_COUNT:]
        swapped_pairs = [(b, a) for a, b in train_pairs]
        train = sorted({*train_pairs, *swapped_pairs})
        random.Random(self.seed).shuffle(train)
        return AdditionDataset(train, self.group_size, self.renderer), AdditionDataset(held_out, 1, self.renderer)


KIND = Arithmetic
