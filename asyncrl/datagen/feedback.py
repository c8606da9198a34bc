"""`asyncrl feedback`: samples pairs for people or a judge to compare, and turns comments into ratings."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from asyncrl.config.env import JudgeConfig
from asyncrl.config.stages import FeedbackConfig
from asyncrl.data import chats, preferences, sheet
from asyncrl.datagen.job import DatagenJob, deciding_settings
from asyncrl.envs.judges.prompts import CommentPrompt, JudgePrompt
from asyncrl.envs.kinds import load_kind
from asyncrl.monitoring.terminal import say
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.runtime.tasks import gather
from asyncrl.store.result_cache import key_of
from asyncrl.types import Message, Row

_SAMPLING_ROUNDS = 4
_COMMENT_FIELDS = ("comment", "feedback")
_TIE = 0.5


@dataclass(frozen=True)
class _FeedbackItem:
    """An input row, and the replies in it that are to be labelled."""

    row: Row
    """Its "prompt" is a list of messages."""
    replies: list[str]
    """Two to compare, one that a comment is about, or none if two are to be sampled."""
    has_verdict: bool = False

    @property
    def is_comment(self) -> bool:
        return len(self.replies) == 1


class FeedbackGenerator:
    """Writes labelled pairs and ratings with a judge, or else a sheet of pairs for people to label."""

    def __init__(self, config: FeedbackConfig) -> None:
        self._judge_config = config.judge
        self.job = DatagenJob(config)
        self.rows = self.job.read_rows(self._parse_row)
        if config.judge:
            self._add_judge(config.judge, config.system_prompt)

    async def run(self) -> None:
        judge = self._judge_config
        needs_samples = any(not row.content.replies for row in self.rows)
        is_judged_by_base_model = judge is not None and judge.model == "base" and not judge.url
        async with self.job.running(needs_policy=needs_samples or is_judged_by_base_model):
            results = await self.job.map_rows(self._label, self.rows)
            if judge is None:
                self._write_sheet(results)
                return
            pairs = [row for row in results if "chosen" in row]
            ratings = [row for row in results if "rating" in row]
            self.job.write_jsonl("pairs.jsonl", pairs, "labelled pairs")
            self.job.write_jsonl("ratings.jsonl", ratings, "ratings")
        ties = sum(1 for pair in pairs if pair["tie"])
        if ties > len(pairs) / 2:
            say(f"{ties} are ties. A judge that goes by the order of the replies gives only ties.", "yellow", "warning")

    def _add_judge(self, settings: JudgeConfig, system_prompt: str | None) -> None:
        kind = load_kind(settings.function, Path.cwd()) if settings.function else None
        has_comments = any(row.content.is_comment for row in self.rows)
        if has_comments and settings.classifier:
            raise UserError("a classifier cannot read comments. Set judge.url, judge.model or judge.function.")
        prompt_class = CommentPrompt if has_comments else JudgePrompt
        self._judge = self.job.aux_models.judge(prompt_class(settings, system_prompt), kind.target if kind else None)
        self._judge_key = key_of(deciding_settings(settings), kind.source_hash if kind else None)

    def _parse_row(self, row: Row) -> _FeedbackItem:
        """Reads a row as a pair of replies, or else as a comment on a reply, or else as a prompt to sample for."""
        pair = preferences.pair_in(row)
        if pair:
            replies = [str(reply) for reply in pair]
            if replies[0] == replies[1] or not all(reply.strip() for reply in replies):
                raise ProblemError("the replies are identical, or one is empty.")
            prompt = chats.prompt_in(row)
            return _FeedbackItem(row | {"prompt": prompt}, replies, has_verdict=bool(row.get(sheet.VERDICT)))
        for name in _COMMENT_FIELDS:
            if name in row:
                return self._parse_comment(row, str(row[name]).strip())
        prompt = chats.prompt_in(row)
        return _FeedbackItem(row | {"prompt": prompt}, replies=[])

    def _parse_comment(self, row: Row, comment: str) -> _FeedbackItem:
        if not comment:
            raise ProblemError("the comment is empty.")
        if self._judge_config is None:
            raise ProblemError("it has a comment, which only a judge can turn into a rating. Set [judge].")
        *messages, reply = chats.chats(row)[0][0]
        prompt = chats.prompt_in({"prompt": messages})
        return _FeedbackItem(row | {"prompt": prompt, "comment": comment}, [reply["content"]])

    async def _label(self, row_key: str, item: _FeedbackItem) -> Row:
        """Returns the item's output row: a rating, a labelled pair, or without a judge a row of the sheet."""
        problem = item.row
        replies = item.replies
        if not replies:
            sample_key = key_of(self.job.policy_key, row_key)
            replies = await self.job.cached(sample_key, partial(self._sample_pair, problem["prompt"], row_key))
        output: Row = {"prompt": self.job.output_prompt(problem["prompt"])}
        if self._judge_config is None:
            return output | dict(zip(sheet.REPLIES, replies, strict=True))

        verdict_key = key_of(self._judge_key, row_key, replies)
        provenance = _provenance(self._judge_config)
        if item.is_comment:
            rating = await self.job.cached(verdict_key, partial(self._judge.score, replies[0], problem))
            return output | {"completion": replies[0], "comment": problem["comment"], "rating": rating} | provenance

        # The preference is 1 if the first reply is the better one, and 0 if the second is.
        first, second = replies
        if item.has_verdict:
            first_rank, second_rank = preferences.ranking(problem).ranks
            preference = (1 + second_rank - first_rank) / 2
            provenance = {"labels": "given"}
        else:
            preference = await self.job.cached(verdict_key, partial(self._judge.compare, first, second, problem))
        if preference >= _TIE:
            output |= {"chosen": first, "rejected": second}
        else:
            output |= {"chosen": second, "rejected": first}
        return output | {"tie": preference == _TIE} | provenance

    async def _sample_pair(self, prompt: list[Message], row_key: str) -> list[str]:
        """Samples two replies at a time, until it has two that differ and are not empty."""
        texts: list[str] = []
        for round_number in range(_SAMPLING_ROUNDS):
            seeds = [self.job.seed(row_key, round_number, number) for number in range(2)]
            for reply in await gather(self.job.policy.reply(prompt, seed) for seed in seeds):
                text = reply.text.strip()
                if text and text not in texts:
                    texts.append(text)
            if len(texts) >= 2:
                return texts[:2]
        raise ProblemError(f"{2 * _SAMPLING_ROUNDS} replies held no two that differ. Raise sampling.temperature.")

    def _write_sheet(self, rows: list[Row]) -> None:
        """Writes sheet.csv, or sheet-2.csv and so on. It never replaces a sheet that someone may have filled in."""
        data = sheet.written(rows)
        path = self.job.folder / "sheet.csv"
        number = 1
        while path.exists() and path.read_bytes() != data:
            number += 1
            path = self.job.folder / f"sheet-{number}.csv"
        write_atomically(path, data)
        say(
            f'Wrote {len(rows)} pairs to {path}. Fill in "{sheet.VERDICT}" with A, B or tie, and name the file as data.'
        )


def _provenance(judge: JudgeConfig) -> Row:
    """Returns the fields that say what labelled a row. They may be published, so they hold no path or address."""
    name = judge.function or judge.classifier or judge.model or "an endpoint"
    if Path(name).is_absolute():
        name = Path(name).name
    labels = "function-labelled" if judge.function else "model-labelled"
    return {"labels": labels, "judge": name}
