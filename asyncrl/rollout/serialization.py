"""From episodes as they were played to the group that is sent."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from asyncrl.envs.shaping import is_cut
from asyncrl.images.chunks import ImageChunk, numbered
from asyncrl.protocol.group import Episode, Group, Picture, Turn
from asyncrl.types import Metrics, Trajectory, TrajectoryGroup, common_prefix


def record(
    played: TrajectoryGroup,
    roles_G: Sequence[str],
    tags: Sequence[str],
    temperature: float,
    text: Callable[[list[int]], str],
    excludes_cut: bool = False,
    redact: Callable[[str], str] = str,
) -> Group:
    episodes = []
    before, images = np.zeros(0, np.int32), dict[ImageChunk, int]()
    for trajectory, reward, role, metrics in zip(
        played.trajectories_G, played.get_total_rewards(), roles_G, played.metrics_G, strict=True
    ):
        turns = []
        for transition in trajectory.transitions:
            prompt, action = np.array(numbered(transition.ob.to_ints(), images), np.int32), transition.ac
            kept = common_prefix(before, prompt)
            turn = Turn(
                kept=kept,
                observed=prompt[kept:],
                tokens=np.array(action.tokens, np.int32),
                logprobs=np.array(action.logprobs, np.float32),
                versions=np.array(action.versions, np.int32),
                truncated=action.stop_reason == "length",
                text=text(action.tokens),
                masked=transition.masked,
            )
            turns.append(turn)
            before = np.concatenate([prompt, turn.tokens])
        logs = {str(name): redact(str(value)) for each in trajectory.transitions for name, value in each.logs.items()}
        means = _mean_metrics(trajectory) | metrics
        excluded = trajectory.excluded or (excludes_cut and is_cut(trajectory))
        episodes.append(
            Episode(
                turns=turns,
                reward=reward,
                role=str(role),
                metrics=means,
                logs=logs,
                excluded=excluded,
                out_of_budget=trajectory.out_of_budget,
            )
        )
    return Group(
        episodes=episodes, temperature=temperature, tags=list(map(str, tags)), images=list(map(Picture.of, images))
    )


def _mean_metrics(trajectory: Trajectory) -> Metrics:
    values = defaultdict[str, list[float]](list)
    for transition in trajectory.transitions:
        for name, value in transition.metrics.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
