"""How long an episode may go on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from asyncrl.config.env import Sampling
from asyncrl.models.image_reader import ImageReader
from asyncrl.types import ModelInput, Transition


@dataclass(frozen=True)
class Budget:
    sampling: Sampling
    context: int
    images: ImageReader = field(default_factory=lambda: ImageReader("the model"))  # which knows their lengths

    def next_reply(self, so_far: Sequence[Transition], observation: ModelInput) -> int:
        """The most tokens that it may have: 0 once the budget is spent. Only sampled tokens are counted."""
        turns, tokens, most = self.sampling.max_turns, self.sampling.episode_tokens, self.sampling.max_tokens
        # An opening prompt that fills the context is a fault of the problem's, which the engine reports.
        if so_far and (len(so_far) == turns or observation.length >= self.context):
            return 0
        return most if tokens is None else min(most, tokens - sum(len(step.ac.tokens) for step in so_far))
