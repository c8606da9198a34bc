"""Loads the groups that offline RL trains on, from an earlier run or from a file of scored replies."""

import json
import logging
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from asyncrl.config.stages import OfflineConfig
from asyncrl.data.chats import chats, parse_score
from asyncrl.data.datafile import DataFile
from asyncrl.data.rows import REWARD_FIELDS, first_value, normalize_row
from asyncrl.images.chunks import ImageChunk, with_image_indices
from asyncrl.images.rows import loaded, unabridged
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.group import Episode, Group, Picture, Turn
from asyncrl.rendering.renderer import Renderer
from asyncrl.rendering.sft_sequences import build_sft_sequences
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.stages.reading import Skips
from asyncrl.stages.tokenizing import PromptTooLong, max_sequence_length, renderer_for
from asyncrl.store.entry import from_store, to_store
from asyncrl.store.folder import RunFolder
from asyncrl.store.ledger import Ledger
from asyncrl.types import BASE_VERSION, Message, Row

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredGroup:
    """A group, compressed as in the ledger, with the row that each of its episodes answers."""

    where: str
    rows: list[Row]
    compressed: bytes

    def decompress(self) -> Group:
        return from_store(self.compressed)

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.compressed)

    def with_episodes(self, episodes: list[Episode]) -> Self:
        group = self.decompress().model_copy(update={"episodes": episodes})
        return replace(self, compressed=to_store(group))


def is_run_folder(config: OfflineConfig) -> bool:
    return RunFolder(str(config.data)).ledger.exists()


def groups_from_run(config: OfflineConfig, files: ModelFiles, skips: Skips) -> list[StoredGroup]:
    """Returns the groups that an RL run trained on, with their original tokens and logprobs."""
    run = RunFolder.existing(Path(str(config.data)))
    max_length = max_sequence_length(config, files)
    groups = []
    with Ledger.open(run.ledger) as ledger:
        _require_compatible_run(config, files, run, ledger)
        for entry in ledger.entries():
            if entry.step is None:
                continue
            if not entry.stored:
                skips.add(entry.problem.id, "its group is no longer kept: see keep.groups_mb.")
                continue
            group = entry.group
            if not group:
                continue
            if any(turn.length > max_length for turn in group.turns):
                skips.add(entry.problem.id, "it is longer than max_length.")
                continue
            row = json.loads(unabridged(entry.problem.row, entry.images))
            groups.append(StoredGroup(entry.problem.id, [row] * len(group.episodes), to_store(group)))
    return groups


def _require_compatible_run(config: OfflineConfig, files: ModelFiles, run: RunFolder, ledger: Ledger) -> None:
    if ledger.known("stage") != "rl":
        raise UserError(f"data: {run.path} is a stage's run, which stores no rollouts.")
    model = ledger.known("model")
    if model["fingerprint"] != files.fingerprint:
        raise UserError(
            f'data: these rollouts are the tokens of another model ("{model["name"]}"). Set model to it, or train '
            f"on their text: asyncrl rollouts {run.path} > replies.jsonl"
        )
    image_args = ledger.known("image_args") or {}
    if image_args != config.resolved()["image_args"]:
        raise UserError(f"data: these rollouts were sampled with image_args = {json.dumps(image_args)}. Set the same.")
    adapter = ledger.known("adapter")
    if adapter and not config.adapter:
        log.warning(
            "These rollouts began from %s, and this run from no adapter. Consider adapter=%s",
            adapter["path"],
            run.start,
        )


class _TokenizedReply(NamedTuple):
    row: Row
    prompt: list[Message]
    episode: Episode
    images: list[Picture]


@dataclass
class _PromptReplies:
    """The replies to one prompt, and where the first of them is in the file."""

    where: str
    replies: list[_TokenizedReply] = field(default_factory=list)

    def as_group(self) -> StoredGroup:
        episodes = [reply.episode for reply in self.replies]
        group = Group(episodes=episodes, temperature=1.0, images=self.replies[0].images)
        return StoredGroup(self.where, [reply.row for reply in self.replies], to_store(group))


def groups_from_file(file: DataFile, config: OfflineConfig, files: ModelFiles, skips: Skips) -> list[StoredGroup]:
    """Returns one group for each distinct prompt in the file. Their logprobs are all 0, to be filled in later."""
    renderer = renderer_for(config, files)
    max_length = max_sequence_length(config, files)
    by_prompt: dict[str, _PromptReplies] = {}
    for index in file.indices:
        folder = file.file_of(index).parent
        try:
            rows = _one_row_per_reply(file.row(index), config)
            rows = [loaded(row, folder, config.image_fields, files.images.is_supported) for row in rows]
            replies = [_tokenize_reply(row, config, renderer, max_length) for row in rows]
        except ProblemError as error:
            skips.add(file.where(index), error)
            continue
        for reply in replies:
            same_prompt = by_prompt.setdefault(json.dumps(reply.prompt), _PromptReplies(file.where(index)))
            same_prompt.replies.append(reply)
    return [same_prompt.as_group() for same_prompt in by_prompt.values()]


def _one_row_per_reply(row: Row, config: OfflineConfig) -> list[Row]:
    """Splits a row that lists several replies, such as those that `asyncrl rollouts` and `asyncrl eval` write."""
    is_printed_group = isinstance(row.get("problem"), dict) and isinstance(row.get("text"), list)
    problem = normalize_row(row["problem"] if is_printed_group else row, config.prompt_field, config.reply_field)
    if is_printed_group and (prompt := _printed_prompt(row)) and "images" not in problem:
        problem["prompt"] = prompt
    fields = row if is_printed_group else problem
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    texts = first_value(lists, ("text", "completions", "responses"))
    if texts is None:
        return [problem]
    rewards = first_value(fields, ("rewards", "scores"), default=[None] * len(texts))
    if not (texts and isinstance(rewards, list) and len(rewards) == len(texts)):
        raise ProblemError('its replies need "rewards", with a number for each.')
    truncated = lists.get("truncated", [])
    rows = []
    for index, text in enumerate(texts):
        is_truncated = index < len(truncated) and bool(truncated[index])
        rows.append(problem | {"completion": text, "reward": rewards[index], "truncated": is_truncated})
    return rows


def _printed_prompt(row: Row) -> list[Message] | None:
    """Returns the prompt as the model saw it, if a printed group has messages that differ only in their one reply."""
    episodes = row.get("messages")
    if not (isinstance(episodes, list) and episodes and all(isinstance(messages, list) for messages in episodes)):
        return None
    prompt: list[Message] = episodes[0][:-1]
    has_one_reply = all(message.get("role") != "assistant" for message in prompt)
    return prompt if has_one_reply and all(messages[:-1] == prompt for messages in episodes) else None


def _tokenize_reply(row: Row, config: OfflineConfig, renderer: Renderer, max_length: int) -> _TokenizedReply:
    """Returns the row's last message as an episode of one turn."""
    reward = first_value(row, REWARD_FIELDS)
    if reward is None and not config.rescore:
        raise ProblemError('no "reward". Score the replies with [rescore].')
    messages = chats(row)[0].messages
    if messages[-1]["role"] != "assistant":
        raise ProblemError("no assistant turn.")
    is_marked_truncated = str(row.get("truncated")).lower() == "true"
    if is_marked_truncated:
        messages = [*messages[:-1], renderer.with_open_reasoning_marked(messages[:-1], messages[-1])]
    [(tokens, mask)] = build_sft_sequences(renderer, messages, [len(messages) - 1])
    prompt_length = mask.index(1)
    if prompt_length >= max_length:
        raise PromptTooLong(max_length)
    is_truncated = is_marked_truncated and len(tokens) > prompt_length + 1
    if is_truncated:  # The model did not sample the end token that the renderer added.
        tokens = tokens[:-1]
    reply = np.array(tokens[prompt_length:max_length], np.int32)
    images: dict[ImageChunk, int] = {}
    turn = Turn(
        kept=0,
        observed=np.array(with_image_indices(tokens[:prompt_length], images), np.int32),
        tokens=reply,
        logprobs=np.zeros(len(reply), np.float32),
        versions=np.full(len(reply), BASE_VERSION, np.int32),
        truncated=is_truncated,
        text=messages[-1]["content"],
    )
    episode = Episode(turns=[turn], reward=0.0 if config.rescore else parse_score(reward))
    return _TokenizedReply(row, messages[:-1], episode, [Picture.of(image) for image in images])
