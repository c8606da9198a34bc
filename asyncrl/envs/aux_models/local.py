"""A language model on the worker itself: the run's base model, or another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from asyncrl.envs.aux_models.provider import NeedsWeights, NoAnswer
from asyncrl.rendering.conversation import Conversation
from asyncrl.rendering.renderer import Renderer, Reply
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import Completion, LogprobQuery, Message, ModelInput, Sampler, SamplingParams, common_prefix


@dataclass
class LocalModel:
    max_tokens: int
    temperature: float
    renderer: Renderer | None = None
    sampler: Sampler | None = None
    _requests: int = 0

    @property
    def is_full(self) -> bool:
        return self._requests > 0

    async def reply(self, messages: Sequence[Message], seed: int | None = None) -> Reply:
        if not self.renderer:
            raise NeedsWeights
        conversation = Conversation(self.renderer)
        params = SamplingParams(self.max_tokens, self.temperature, self.renderer.get_stop_sequences(), seed)
        try:
            reply = await self._sample(await conversation.telling(messages), params)
        except NoAnswer:  # its context is full, and it falls silent as the policy would
            if all(message["role"] != "assistant" for message in messages):
                raise
            return Reply("", truncated=True)
        return conversation.hear(reply.tokens, reply.stop_reason == "length")

    async def chances(self, messages: Sequence[Message], replies: Sequence[str]) -> list[float]:
        """Of each of the replies, among themselves. They must be alike up to one token, at which they all differ."""
        if not self.renderer:
            raise NeedsWeights
        prompt = self.renderer.build_generation_prompt(messages)
        unthought = "\n</think>\n\n" * self.renderer.opens_thinking(prompt)
        spelt = [self.renderer.tokenizer.encode(unthought + reply, add_special_tokens=False) for reply in replies]
        shared = min(common_prefix(spelt[0], tokens) for tokens in spelt)
        watched = [tokens[shared] for tokens in spelt if len(tokens) > shared]
        if len(set(watched)) < len(replies):
            raise UserError(f"its tokenizer does not tell {replies} apart by one token. Serve it at a url instead.")
        opened = ModelInput.from_ints([*prompt.to_ints(), *spelt[0][:shared]])
        logprobs = (await self._sample(opened, LogprobQuery(1, 0.0, watched=watched))).watched
        weights = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
        return [weight / sum(weights) for weight in weights]

    async def _sample(self, prompt: ModelInput, params: SamplingParams) -> Completion:
        if self.sampler is None:
            raise NeedsWeights
        self._requests += 1
        try:
            return await self.sampler(prompt, params)
        except ProblemError as error:  # shorter replies may fit, so the problem is not at fault
            raise NoAnswer(f"a judge or another player cannot read this: {error}") from None
        finally:
            self._requests -= 1
