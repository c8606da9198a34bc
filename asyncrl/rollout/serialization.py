"""Converts the trajectories that were played into the `Group` that is sent to the learner.

The learner validates a group when it decodes it, so the group is built here without validation. But the learner cannot
acknowledge a message that it cannot decode, and the worker would resend it for ever. So `_check_sendable` looks for
the faults that an environment or an engine can cause, and fails the attempt with a reason.
"""

import json
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile
from statistics import fmean

import numpy as np

from asyncrl.envs.shaping import is_truncated_episode
from asyncrl.images.chunks import ImageChunk, with_image_indices
from asyncrl.images.token_history import TokenHistory
from asyncrl.model_input import history_of
from asyncrl.protocol.group import (
    FLOAT32,
    INT32,
    MAX_LOGPROB,
    MAX_NAME_LENGTH,
    MAX_NUMBER,
    MAX_UNFOLDED_TOKENS,
    MIN_LOGPROB,
    Episode,
    Group,
    Picture,
    Turn,
)
from asyncrl.rollout.routes import RouteEncoder
from asyncrl.runtime.errors import UserError
from asyncrl.types import Ints, Message, Metrics, Trajectory, TrajectoryGroup, Transition, common_prefix


def to_group(
    played: TrajectoryGroup,
    roles_G: Sequence[str],
    tags: Sequence[str],
    temperature: float,
    decode: Callable[[list[int]], str],
    exclude_truncated: bool = False,
    redact: Callable[[str], str] = str,
) -> Group:
    """Returns the played trajectories as a `Group`. Raises `UserError` if the learner would reject that group.

    `decode` gives a completion's text, and `redact` removes secrets from the episodes' logs and messages.
    """
    encoder = _TurnEncoder(decode)
    episodes = []
    previous_messages: Sequence[Message] = ()
    for trajectory, reward, role, final_metrics in zip(
        played.trajectories_G, played.get_total_rewards(), roles_G, played.metrics_G, strict=True
    ):
        metrics = _mean_step_metrics(trajectory) | final_metrics
        excluded = trajectory.excluded or (exclude_truncated and is_truncated_episode(trajectory))
        kept_messages = _shared_length(previous_messages, trajectory.messages)
        previous_messages = trajectory.messages
        episode = Episode.model_construct(
            turns=[encoder.encode(transition) for transition in trajectory.transitions],
            reward=float(reward),
            role=str(role),
            metrics={str(name): float(value) for name, value in metrics.items()},
            logs=_merged_logs(trajectory, redact),
            excluded=bool(excluded),
            out_of_budget=trajectory.out_of_budget,
            kept_messages=kept_messages,
            added_messages=_as_json(trajectory.messages[kept_messages:], redact) if trajectory.messages else "",
        )
        episodes.append(episode)
    group = Group.model_construct(
        episodes=episodes,
        temperature=float(temperature),
        tags=[str(tag) for tag in tags],
        images=[Picture.of(image) for image in encoder.image_numbers],
    )
    _check_sendable(group)
    return group


class _TurnEncoder:
    """Encodes a group's turns in order. Each leaves out the prefix that its prompt shares with the turn before."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self.image_numbers: dict[ImageChunk, int] = {}
        self._decode = decode
        self._previous_prompt = TokenHistory()
        self._previous_pieces: list[Ints] = []  # Joined, they are that prompt as it is sent.
        self._previous_completion: Ints = np.zeros(0, INT32)
        self._routes = RouteEncoder()

    def encode(self, transition: Transition) -> Turn:
        completion = transition.ac
        prompt = history_of(transition.ob)
        tokens = np.array(completion.tokens, INT32)
        kept, observed = self._split(prompt)
        self._previous_prompt = prompt
        self._previous_completion = tokens
        return Turn.model_construct(
            kept=kept,
            observed=observed.copy(),  # A view would keep every turn's whole prompt in memory.
            tokens=tokens,
            logprobs=np.array(completion.logprobs, FLOAT32),
            versions=np.array(completion.versions, INT32),
            truncated=completion.stop_reason == "length",
            text=self._decode(completion.tokens),
            masked=bool(transition.masked),
            routes=self._routes.encode(completion.routes, kept, length=len(prompt) + len(tokens) - 1),
            kept_set_sizes=completion.kept_sets.sizes if completion.kept_sets else None,
            kept_set_tokens=completion.kept_sets.tokens if completion.kept_sets else None,
        )

    def _split(self, prompt: TokenHistory) -> tuple[int, Ints]:
        """Returns how many tokens a prompt shares with the previous prompt and completion, and its other tokens."""
        if prompt.was_extended_from(self._previous_prompt):
            start = len(self._previous_prompt)
            previous = self._previous_completion
        else:
            start = 0
            previous = np.concatenate([*self._previous_pieces, self._previous_completion])
            self._previous_pieces = []
        if prompt.images:
            rest = np.array(with_image_indices(prompt[start:], self.image_numbers), INT32)
        else:
            rest = prompt.ids[start:].astype(INT32)
        self._previous_pieces.append(rest)
        shared = common_prefix(previous, rest)
        return start + shared, rest[shared:]


def _shared_length(first: Sequence[Message], second: Sequence[Message]) -> int:
    """Returns the number of messages with which both begin."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


def _as_json(messages: Sequence[Message], redact: Callable[[str], str]) -> str:
    text = json.dumps(messages, ensure_ascii=False, separators=(",", ":"), default=str, skipkeys=True)
    return redact(text).encode(errors="replace").decode()  # A lone surrogate could not be sent.


def _mean_step_metrics(trajectory: Trajectory) -> Metrics:
    """Returns each metric's mean over the steps that reported it."""
    values_by_name = defaultdict[str, list[float]](list)
    for transition in trajectory.transitions:
        for name, value in transition.metrics.items():
            values_by_name[name].append(value)
    return {name: fmean(values) for name, values in values_by_name.items()}


def _merged_logs(trajectory: Trajectory, redact: Callable[[str], str]) -> dict[str, str]:
    """Returns the last value that any step logged under each name."""
    logs = {}
    for transition in trajectory.transitions:
        for name, value in transition.logs.items():
            logs[str(name)] = redact(str(value))
    return logs


def _check_sendable(group: Group) -> None:
    """Checks a group's numbers, names and length.

    The engine has already checked each prompt's tokens, and `codec.encode` checks the size of the whole message.
    """
    if not group.episodes or not all(episode.turns or episode.excluded for episode in group.episodes):
        raise UserError("the policy had no turn to train on. Give it one in every episode.")
    names = list(group.tags)
    for episode in group.episodes:
        names += [episode.role, *episode.metrics, *episode.logs]
        for name, number in [("reward", episode.reward), *episode.metrics.items()]:
            if not abs(number) <= MAX_NUMBER:
                raise UserError(f"an episode's {name:.40} is {number:g}. Make it finite, and below {MAX_NUMBER:g}.")
    for name in names:
        if len(name) > MAX_NAME_LENGTH:
            raise UserError(
                f'the tag, role, metric or log "{name:.40}..." has a name of more than {MAX_NAME_LENGTH} characters. '
                "Shorten it."
            )
    for turn in group.turns:
        if not ((turn.logprobs >= MIN_LOGPROB) & (turn.logprobs <= MAX_LOGPROB)).all():
            raise UserError("the engine gave a logprob that is positive or not finite. Check the model and its dtype.")
    if group.unfolded_tokens > MAX_UNFOLDED_TOKENS:
        raise UserError(f"the group's sequences have more than {MAX_UNFOLDED_TOKENS} tokens in all. Lower group_size.")
