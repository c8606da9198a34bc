"""`asyncrl feedback`: pairs for people or a judge to compare, and ratings from comments."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from asyncrl.config.env import JudgeConfig
from asyncrl.config.stages import FeedbackConfig
from asyncrl.data import chats, preferences, sheet
from asyncrl.datagen.job import DatagenJob, identity
from asyncrl.envs.judges.prompts import CommentPrompt, JudgePrompt
from asyncrl.envs.kinds import load_kind
from asyncrl.monitoring.terminal import say
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.runtime.files import write_atomically
from asyncrl.runtime.tasks import gather
from asyncrl.store.result_cache import key_of
from asyncrl.types import Message, Row

_DRAWS = 4
_COMMENT_FIELDS = "comment", "feedback"


@dataclass(frozen=True)
class _Item:
    row: Row  # with the prompt as messages
    replies: list[str]  # none to sample two, or the one that is commented on
    has_verdict: bool = False


class Feedback:
    def __init__(self, config: FeedbackConfig) -> None:
        self._settings, self._desk = config.judge, DatagenJob(config)
        self.rows = self._desk.rows(self._read)
        if settings := config.judge:
            kind = load_kind(settings.function, Path.cwd()) if settings.function else None
            function = kind.target if kind else None
            rates = any(len(item.replies) == 1 for *_, item in self.rows)
            if rates and settings.classifier:
                raise UserError("a classifier cannot read comments. Set judge.url, judge.model or judge.function.")
            brief = (CommentPrompt if rates else JudgePrompt)(settings, config.system_prompt)
            self._judge = self._desk.cast.judge(brief, function)
            self._judge_key = key_of(identity(settings), kind and kind.source_hash)

    def check(self) -> int:
        return self._desk.report(len(self.rows))

    async def run(self) -> None:
        desk, settings = self._desk, self._settings
        samples = any(not item.replies for *_, item in self.rows)
        async with desk.running(samples or bool(settings and settings.model == "base" and not settings.url)):
            done = await desk.each(self.rows, self._do)
            if settings is None:
                return self._write_sheet(done)
            desk.write("pairs.jsonl", pairs := [row for row in done if "chosen" in row], "labelled pairs")
            desk.write("ratings.jsonl", (row for row in done if "rating" in row), "ratings")
        if 2 * (ties := sum(row["tie"] for row in pairs)) > len(pairs):
            say(f"{ties} are ties. A judge that goes by the order of the replies gives only ties.", "yellow", "warning")

    def _read(self, row: Row) -> _Item:
        if comment := next((str(row[name]).strip() for name in _COMMENT_FIELDS if name in row), None):
            if not (self._settings or preferences.pair_in(row)):
                raise ProblemError("it has a comment, which only a judge can turn into a rating. Set [judge].")
            if not preferences.pair_in(row):
                *prompt, reply = chats.chats(row)[0][0]
                return _Item(
                    row | {"prompt": chats.prompt_in({"prompt": prompt}), "comment": comment}, [reply["content"]]
                )
        elif row.keys() & _COMMENT_FIELDS and not preferences.pair_in(row):
            raise ProblemError("the comment is empty.")
        replies = list(map(str, preferences.pair_in(row) or []))
        if replies and not (all(map(str.strip, replies)) and replies[0] != replies[1]):
            raise ProblemError("the replies are identical, or one is empty.")
        return _Item(row | {"prompt": chats.prompt_in(row)}, replies, bool(replies and row.get(sheet.VERDICT)))

    async def _do(self, key: str, item: _Item) -> Row:
        desk, problem = self._desk, item.row
        sampled = key_of(desk.policy_key, key)
        replies = item.replies or await desk.once(sampled, partial(self._sample, problem["prompt"], key))
        written: Row = {"prompt": desk.as_written(problem["prompt"])}
        if self._settings is None:
            return written | dict(zip(sheet.REPLIES, replies, strict=True))
        judged, marks = key_of(self._judge_key, key, replies), _marks(self._settings)
        if len(replies) == 1:
            rating = await desk.once(judged, partial(self._judge.score, replies[0], problem))
            return written | {"completion": replies[0], "comment": problem["comment"], "rating": rating} | marks
        if item.has_verdict:
            first, second = preferences.ranking(problem).ranks
            preference, marks = (1 + second - first) / 2, {"labels": "given"}
        else:
            preference = await desk.once(judged, partial(self._judge.compare, replies[0], replies[1], problem))
        chosen, rejected = replies if preference >= 0.5 else replies[::-1]
        return written | {"chosen": chosen, "rejected": rejected, "tie": preference == 0.5} | marks

    async def _sample(self, prompt: list[Message], key: str) -> list[str]:
        found: dict[str, None] = {}
        for draw in range(_DRAWS):
            replies = await gather(self._desk.policy.reply(prompt, self._desk.seed(key, draw, n)) for n in range(2))
            found |= dict.fromkeys(text for reply in replies if (text := reply.text.strip()))
            if len(found) >= 2:
                return list(found)[:2]
        raise ProblemError(f"{2 * _DRAWS} replies held no two that differ. Raise sampling.temperature.")

    def _write_sheet(self, rows: list[Row]) -> None:
        """Never over one that someone may have filled in."""
        data, names = sheet.written(rows), (f"sheet{f'-{n}' * (n > 1)}.csv" for n in count(1))
        path = next(p for p in map(self._desk.folder.joinpath, names) if not p.exists() or p.read_bytes() == data)
        write_atomically(path, data)
        say(
            f'Wrote {len(rows)} pairs to {path}. Fill in "{sheet.VERDICT}" with A, B or tie, and name the file as data.'
        )


def _marks(judge: JudgeConfig) -> Row:
    name = judge.function or judge.classifier or judge.model or "an endpoint"
    labels = "function-labelled" if judge.function else "model-labelled"
    return {"labels": labels, "judge": Path(name).name if Path(name).is_absolute() else name}
