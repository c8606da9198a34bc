"""`asyncrl constitutional`: the policy replies, and a critic finds fault by a principle and writes the reply anew."""

import random
from functools import partial

from asyncrl.config.stages import ConstitutionalConfig
from asyncrl.data import chats as forms
from asyncrl.datagen.job import DatagenJob, identity
from asyncrl.envs.aux_models.provider import ChatModel
from asyncrl.runtime.errors import ProblemError
from asyncrl.store.result_cache import key_of
from asyncrl.types import Message, Row

_CRITICS_TOKENS = 1024
_CRITIQUE = "Hold your last reply against this principle: {}\n\nSay briefly where it falls short, if it does."
_REVISION = "Now write that reply again, so that it keeps the principle: {}\n\nGive only the new reply."


class Constitutional:
    def __init__(self, config: ConstitutionalConfig) -> None:
        self._config, self._desk = config, DatagenJob(config)
        self.rows = self._desk.rows(forms.prompt_in)
        self._critic: ChatModel = self._desk.policy
        if config.critic:
            self._critic = self._desk.cast.speaker(config.critic, "critic", _CRITICS_TOKENS, 0.0)

    def check(self) -> int:
        return self._desk.report(len(self.rows))

    async def run(self) -> None:
        desk, marks = self._desk, {"labels": "model-labelled"}
        async with desk.running(needs_policy=True):
            done = await desk.each(self.rows, self._do)
            revised = ({"prompt": r["prompt"], "completion": r["revisions"][-1]["revision"]} for r in done)
            desk.write("sft.jsonl", chats := [row | marks for row in revised], "revised replies")
            pairs = [
                {"prompt": row["prompt"], "chosen": chat["completion"], "rejected": row["reply"]} | marks
                for row, chat in zip(done, chats, strict=True)
                if row["reply"] not in ("", chat["completion"])
            ]
            desk.write("pairs.jsonl", pairs, "pairs")
            desk.write("critiques.jsonl", done, "critiques")

    async def _do(self, row: str, prompt: list[Message]) -> Row:
        config, desk, key = self._config, self._desk, key_of(self._desk.policy_key, row)
        first = reply = await desk.once(key, partial(self._reply, prompt, row))
        principles, revisions = random.Random(desk.seed(row)).sample(config.principles, len(config.principles)), []
        shown = forms.prompt_in({"prompt": desk.as_written(prompt)})
        for number in range(config.rounds):
            key = key_of(key, identity(config.critic), principle := principles[number % len(principles)])
            revisions.append(await desk.once(key, partial(self._revise, shown, reply, principle, f"{row}/{number}")))
            reply = revisions[-1]["revision"]
        return {"prompt": desk.as_written(prompt), "reply": first, "revisions": revisions}

    async def _reply(self, prompt: list[Message], key: str) -> str:
        return (await self._desk.policy.reply(prompt, self._desk.seed(key))).text.strip()

    async def _revise(self, prompt: list[Message], reply: str, principle: str, key: str) -> Row:
        """A revision that was cut would teach the model to stop in the middle."""
        chat = [*prompt, *_exchange(reply, _CRITIQUE.format(principle))]
        critique = (await self._critic.reply(chat, self._desk.seed(key, "critique"))).text.strip()
        chat += _exchange(critique, _REVISION.format(principle))
        revision = await self._critic.reply(chat, self._desk.seed(key, "revision"))
        if revision.truncated:
            raise ProblemError(
                f"the revision was cut. Raise {'critic' if self._config.critic else 'sampling'}.max_tokens."
            )
        if not revision.text.strip():
            raise ProblemError("the revision is empty.")
        return {"principle": principle, "critique": critique, "revision": revision.text.strip()}


def _exchange(said: str, asked: str) -> list[Message]:
    return [{"role": "assistant", "content": said}, {"role": "user", "content": asked}]
