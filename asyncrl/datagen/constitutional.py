"""`asyncrl constitutional`: the policy replies, and a critic critiques the reply by a principle and revises it."""

import random
from functools import partial

from asyncrl.config.stages import ConstitutionalConfig
from asyncrl.data import chats
from asyncrl.datagen.job import DatagenJob, deciding_settings
from asyncrl.envs.aux_models.provider import ChatModel
from asyncrl.runtime.errors import ProblemError
from asyncrl.store.result_cache import key_of
from asyncrl.types import Message, Row

_CRITIC_MAX_TOKENS = 1024
_CRITIC_TEMPERATURE = 0.0
_CRITIQUE_REQUEST = "Hold your last reply against this principle: {}\n\nSay briefly where it falls short, if it does."
_REVISION_REQUEST = "Now write that reply again, so that it keeps the principle: {}\n\nGive only the new reply."
_PROVENANCE = {"labels": "model-labelled"}


class ConstitutionalGenerator:
    """Writes the revised replies for SFT, pairs of a revised and a first reply for DPO, and the critiques."""

    def __init__(self, config: ConstitutionalConfig) -> None:
        self._config = config
        self.job = DatagenJob(config)
        self.rows = self.job.read_rows(chats.prompt_in)
        self._critic: ChatModel = self.job.policy
        if config.critic:
            self._critic = self.job.aux_models.chat_model(
                config.critic, "critic", _CRITIC_MAX_TOKENS, _CRITIC_TEMPERATURE
            )

    async def run(self) -> None:
        async with self.job.running(needs_policy=True):
            critiques = await self.job.map_rows(self._reply_and_revise, self.rows)
            revised_replies = []
            pairs = []
            for row in critiques:
                revised = row["revisions"][-1]["revision"]
                revised_replies.append({"prompt": row["prompt"], "completion": revised, **_PROVENANCE})
                if row["reply"] not in ("", revised):
                    pairs.append({"prompt": row["prompt"], "chosen": revised, "rejected": row["reply"], **_PROVENANCE})
            self.job.write_jsonl("sft.jsonl", revised_replies, "revised replies")
            self.job.write_jsonl("pairs.jsonl", pairs, "pairs")
            self.job.write_jsonl("critiques.jsonl", critiques, "critiques")

    async def _reply_and_revise(self, row_key: str, prompt: list[Message]) -> Row:
        """Returns a row of critiques.jsonl: the policy's reply, and its revision in each round."""
        config = self._config
        cache_key = key_of(self.job.policy_key, row_key)
        first_reply = await self.job.cached(cache_key, partial(self._reply, prompt, row_key))

        shuffler = random.Random(self.job.seed(row_key))
        principles = shuffler.sample(config.principles, len(config.principles))
        output_prompt = self.job.output_prompt(prompt)
        critic_prompt = chats.prompt_in({"prompt": output_prompt})
        reply = first_reply
        revisions = []
        for number in range(config.rounds):
            principle = principles[number % len(principles)]
            # A round's key includes that of the round before, whose reply it revises.
            cache_key = key_of(cache_key, deciding_settings(config.critic), principle)
            revise = partial(self._revise, critic_prompt, reply, principle, f"{row_key}/{number}")
            revision = await self.job.cached(cache_key, revise)
            revisions.append(revision)
            reply = revision["revision"]
        return {"prompt": output_prompt, "reply": first_reply, "revisions": revisions}

    async def _reply(self, prompt: list[Message], row_key: str) -> str:
        reply = await self.job.policy.reply(prompt, self.job.seed(row_key))
        return reply.text.strip()

    async def _revise(self, prompt: list[Message], reply: str, principle: str, round_key: str) -> Row:
        """Asks the critic for a critique of the reply, and then for a revision."""
        chat = [*prompt, *_follow_up(reply, _CRITIQUE_REQUEST.format(principle))]
        critique_reply = await self._critic.reply(chat, self.job.seed(round_key, "critique"))
        critique = critique_reply.text.strip()

        chat += _follow_up(critique, _REVISION_REQUEST.format(principle))
        revision_reply = await self._critic.reply(chat, self.job.seed(round_key, "revision"))
        revision = revision_reply.text.strip()
        if revision_reply.truncated:  # It would teach the model to stop in the middle.
            table = "critic" if self._config.critic else "sampling"
            raise ProblemError(f"the revision was cut. Raise {table}.max_tokens.")
        if not revision:
            raise ProblemError("the revision is empty.")
        return {"principle": principle, "critique": critique, "revision": revision}


def _follow_up(reply: str, request: str) -> list[Message]:
    """Returns the assistant's reply and the user's next request, as messages."""
    return [{"role": "assistant", "content": reply}, {"role": "user", "content": request}]
