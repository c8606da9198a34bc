"""Rolls out one problem with a scripted policy, and records the group as a worker would."""

import json

from asyncrl.algorithms.advantages import advantages
from asyncrl.config.schema import Advantage
from asyncrl.envs.play import play_group
from asyncrl.envs.shaping import shaped
from asyncrl.envs.sources import open_sources
from asyncrl.images.chunks import shown
from asyncrl.models.files import ModelFiles
from asyncrl.rollout.serialization import to_group
from asyncrl.types import Completion
from benchmarks.harness.runs import only_the_cause


def env_keys(*keys):
    """Returns overrides for the test project's one environment."""
    return [f"env.letters.{key}" for key in keys]


def by_episode(*scripts):
    """Returns a script for `play`, from each episode's list of replies."""
    return lambda episode, turn, prompt: scripts[episode][turn]


def tool_call(name, **arguments):
    """Returns a tool call as the tiny model's template writes one."""
    call = json.dumps({"name": name, "arguments": arguments})
    return f"<tool_call>{call}</tool_call>"


async def play(project, script, *overrides, held_out=False, host=None, index=0):
    """Returns one recorded group. `script(episode, turn, prompt)` gives each reply, as text or as tokens."""
    config = project.load("sampling.max_tokens=400", *overrides)
    files = ModelFiles(config.model)
    sources = await open_sources(config, files)
    source = sources.held_out["letters"] if held_out else sources.train["letters"]
    env = source.env
    stop_token = env.renderer.get_stop_sequences()[0]

    async def policy(episode, turn, observation, stop, max_tokens=None):
        prompt = shown(observation.to_ints(), files.tokenizer.decode)
        reply = script(episode, turn, prompt)
        tokens = [*files.tokenizer.encode(reply), stop_token] if isinstance(reply, str) else reply
        kept = tokens[:max_tokens]
        stop_reason = "stop" if kept == tokens else "length"
        return Completion(kept, [-1.0] * len(kept), [1] * len(kept), stop_reason)

    with only_the_cause():
        async with env.running(host):
            builder = env.builder(index, source.row_json(index), held_out)
            group, roles = await play_group(builder, policy, env.budget(files.context))
    group = shaped(group, env.settings, env.sampling.max_tokens)
    return to_group(group, roles, [], 1.0, files.reply_text, env.settings.truncation == "exclude")


def table(group):
    """Returns each episode's role, reward and advantage."""
    pairs = zip(group.episodes, advantages(group, Advantage()), strict=True)
    return [(episode.role, round(episode.reward, 6), round(advantage, 6)) for episode, advantage in pairs]


def texts(group, files):
    """Returns each turn's prompt and reply, as one text."""
    return [files.tokenizer.decode(tokens.tolist()) for tokens in group.unfold()]
