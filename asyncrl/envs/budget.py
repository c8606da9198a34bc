"""The limits on an episode's turns and tokens."""

from dataclasses import dataclass, field

from asyncrl.config.env import Sampling
from asyncrl.models.image_reader import ImageReader
from asyncrl.types import ModelInput


@dataclass(frozen=True)
class Budget:
    """Decides how long an episode's next completion may be."""

    sampling: Sampling
    context: int
    # It knows how many tokens of the context an image takes.
    images: ImageReader = field(default_factory=lambda: ImageReader("the model"))

    def next_max_tokens(self, turns: int, sampled_tokens: int, observation: ModelInput) -> int:
        """Returns the token limit for the next completion, which is 0 once the budget is spent.

        So far the episode has `turns` completions, with `sampled_tokens` in all. Only those count towards
        `episode_tokens`.
        """
        # If the first prompt fills the context, the problem is at fault, and the engine reports that.
        if turns and (turns == self.sampling.max_turns or observation.length >= self.context):
            return 0
        if self.sampling.episode_tokens is None:
            return self.sampling.max_tokens
        return min(self.sampling.max_tokens, self.sampling.episode_tokens - sampled_tokens)
