"""Answers the learner's probe with a few short completions, whose logprobs the learner compares with its own."""

import asyncio

from asyncrl.engines import Engine
from asyncrl.images.chunks import restored
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.messages import Probe, ProbeResult
from asyncrl.rollout.serialization import to_group
from asyncrl.rollout.weights import VersionGone, WeightReceiver
from asyncrl.types import ModelInput, SamplingParams, Trajectory, TrajectoryGroup, Transition

_COMPLETIONS = 4
_MAX_TOKENS = 8


async def answer_probe(probe: Probe, engine: Engine, weights: WeightReceiver, files: ModelFiles) -> ProbeResult:
    images = [picture.chunk for picture in probe.images]
    prompt_ids = restored(probe.prompt.tolist(), images)
    prompt = ModelInput.from_ints(prompt_ids)
    params = SamplingParams(_MAX_TOKENS, probe.temperature)
    try:
        async with weights.using(probe.version, pinned=True) as version:
            requests = [engine.sample(prompt, params, version) for _ in range(_COMPLETIONS)]
            completions = await asyncio.gather(*requests)
    except VersionGone:
        return ProbeResult(version=probe.version, group=None)

    trajectories = []
    for completion in completions:
        transition = Transition(prompt, completion, reward=0.0, episode_done=True)
        trajectories.append(Trajectory([transition], ModelInput()))
    played = TrajectoryGroup(trajectories, [0.0] * _COMPLETIONS, [{} for _ in trajectories])
    group = to_group(
        played, roles_G=[""] * _COMPLETIONS, tags=[], temperature=probe.temperature, decode=files.reply_text
    )
    return ProbeResult(version=probe.version, group=group)
