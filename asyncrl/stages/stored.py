"""The groups that offline RL trains on: an earlier run's, or those that a file of scored replies makes."""

import json
import logging
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from asyncrl.config.stages import OfflineConfig
from asyncrl.data import chats
from asyncrl.images.chunks import ImageChunk, numbered
from asyncrl.images.rows import loaded, unabridged
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Episode, Group, Picture, Turn
from asyncrl.rendering.renderer import Renderer
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.stages.reading import Skips, open_data
from asyncrl.stages.sft import longest, renderer_for
from asyncrl.store.entry import from_store, to_store
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.types import BASE_VERSION, Message, Row

log = logging.getLogger(__name__)

_SCORE_FIELDS = "reward", "score", "rating", "label"


@dataclass(frozen=True)
class Stored:
    """A group, compressed as the ledger has it, and the row that each of its episodes answers."""

    where: str
    rows: list[Row]
    data: bytes

    @property
    def group(self) -> Group:
        return from_store(self.data)

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.data)

    def with_episodes(self, episodes: list[Episode]) -> "Stored":
        return replace(self, data=to_store(self.group.model_copy(update={"episodes": episodes})))


def is_run(config: OfflineConfig) -> bool:
    return RunFolder(str(config.data)).ledger.exists()


def of_run(config: OfflineConfig, files: ModelFiles, skips: Skips) -> list[Stored]:
    source, found = RunFolder.existing(Path(str(config.data))), []
    with Ledger.open(source.ledger) as ledger:
        if ledger.known("stage") != "rl":
            raise UserError(f"data: {source.path} is a stage's run, which stores no rollouts.")
        if (model := ledger.known("model"))["fingerprint"] != files.fingerprint:
            raise UserError(
                f'data: these rollouts are the tokens of another model ("{model["name"]}"). Set model to it, or train '
                f"on their text: asyncrl rollouts {source.path} > replies.jsonl"
            )
        if (first := ledger.known("image_args") or {}) != config.resolved()["image_args"]:
            raise UserError(f"data: these rollouts were sampled with image_args = {json.dumps(first)}. Set the same.")
        if (began := ledger.known("adapter")) and not config.adapter:
            log.warning(
                "These rollouts began from %s, and this run from no adapter. Consider adapter=%s",
                began["path"],
                source.start,
            )
        for entry in ledger.entries():
            if entry.step is not None and not entry.stored:
                skips.add(entry.problem.id, "its group is no longer kept: see keep.groups_mb.")
            elif entry.step is not None and entry.stored and (group := entry.group):
                if any(turn.length > longest(config, files) for turn in group.turns):
                    skips.add(entry.problem.id, "it is longer than max_length.")
                else:
                    rows = [json.loads(unabridged(entry.problem.row, entry.images))] * len(group.episodes)
                    found.append(Stored(entry.problem.id, rows, to_store(group)))
    return found


def of_file(config: OfflineConfig, files: ModelFiles, skips: Skips) -> list[Stored]:
    """Rows with the same prompt are one group. They have no logprobs yet."""
    file, renderer = open_data(str(config.data), "data"), renderer_for(config, files)
    groups: dict[str, tuple[str, list[Row], list[Episode], list[Picture]]] = {}
    for index in file.indices:
        try:
            folder = file.file_of(index).parent
            replies = [
                loaded(row, folder, config.image_fields, files.images.sees) for row in _replies(file.row(index), config)
            ]
            read = [(row, *_episode(row, config, renderer, longest(config, files))) for row in replies]
        except ProblemError as error:
            skips.add(file.where(index), error)
            continue
        for row, prompt, episode, images in read:
            _, rows, episodes, _ = groups.setdefault(json.dumps(prompt), (file.where(index), [], [], images))
            rows.append(row)
            episodes.append(episode)
    return [
        Stored(where, rows, to_store(Group(episodes=episodes, temperature=1.0, images=images)))
        for where, rows, episodes, images in groups.values()
    ]


def _replies(row: Row, config: OfflineConfig) -> list[Row]:
    """A row for each: it may hold several, also as `asyncrl rollouts` and `asyncrl eval` write them."""
    is_ours = isinstance(row.get("problem"), dict) and isinstance(row.get("text"), list)
    tidy = chats.tidied(row["problem"] if is_ours else row, config.prompt_field, config.reply_field)
    lists = row if is_ours else tidy
    texts = next((lists[n] for n in ("text", "completions", "responses") if isinstance(lists.get(n), list)), None)
    if texts is None:
        return [tidy]
    scores = next((lists[name] for name in ("rewards", "scores") if name in lists), [None] * len(texts))
    if not (texts and isinstance(scores, list) and len(scores) == len(texts)):
        raise ProblemError('its replies need "rewards", with a number for each.')
    cuts = lists["truncated"] if isinstance(lists.get("truncated"), list) else []
    return [
        tidy | {"completion": text, "reward": scores[n], "truncated": any(cuts[n : n + 1])}
        for n, text in enumerate(texts)
    ]


def _episode(
    row: Row, config: OfflineConfig, renderer: Renderer, limit: int
) -> tuple[list[Message], Episode, list[Picture]]:
    score = next((row[name] for name in _SCORE_FIELDS if name in row), None)
    if score is None and not config.rescore:
        raise ProblemError('no "reward". Score the replies with [rescore].')
    messages, _ = chats.chats(row)[0]
    if messages[-1]["role"] != "assistant":
        raise ProblemError("no assistant turn.")
    ((tokens, mask),) = renderer.build_sft_sequences(messages, [len(messages) - 1])
    if (start := mask.index(1)) >= limit:
        raise ProblemError(f"its prompt leaves no room for a reply in {limit} tokens.")
    is_cut = str(row.get("truncated")).lower() == "true" and len(tokens) > start + 1
    reply = np.array(tokens[start : min(limit, len(tokens) - is_cut)], np.int32)
    images = dict[ImageChunk, int]()
    turn = Turn(
        kept=0,
        observed=np.array(numbered(tokens[:start], images), np.int32),
        tokens=reply,
        logprobs=np.zeros(len(reply), np.float32),
        versions=np.full(len(reply), BASE_VERSION, np.int32),
        truncated=is_cut,
        text=messages[-1]["content"],
    )
    episode = Episode(turns=[turn], reward=0.0 if config.rescore else chats.parse_score(score))
    return messages[:-1], episode, list(map(Picture.of, images))
