"""One problem, played by a policy that says what it is told to, and recorded as a worker would."""

from asyncrl.algorithms.advantages import advantages
from asyncrl.config.schema import Advantage
from asyncrl.envs.play import play_group
from asyncrl.envs.shaping import shaped
from asyncrl.envs.sources import open_sources
from asyncrl.images.chunks import shown
from asyncrl.models.files import ModelFiles
from asyncrl.rollout.serialization import record
from asyncrl.types import Completion
from tests.runs import only_the_cause


def env_keys(*keys):
    return [f"env.letters.{key}" for key in keys]


def by_episode(*scripts):
    """Each episode's replies, in turn."""
    return lambda episode, turn, prompt: scripts[episode][turn]


async def play(project, say, *overrides, held_out=False, host=None, index=0):
    config = project.load("sampling.max_tokens=400", *overrides)
    files = ModelFiles(config.model)
    sources = await open_sources(config, files)
    source = (sources.held_out if held_out else sources.train)["letters"]
    env, end = source.env, source.env.renderer.get_stop_sequences()[0]

    async def policy(episode, turn, observation, stop, most=None):
        said = say(episode, turn, shown(observation.to_ints(), files.tokenizer.decode))
        tokens = [*files.tokenizer.encode(said), end] if isinstance(said, str) else said
        kept = tokens[:most]
        return Completion(kept, [-1.0] * len(kept), [1] * len(kept), "stop" if kept == tokens else "length")

    with only_the_cause():
        async with env.running(host):
            builder = env.builder(index, source.row_json(index), held_out)
            played, roles = await play_group(builder, policy, env.budget(files.context))
    played = shaped(played, env.settings, env.sampling.max_tokens)
    return record(played, roles, [], 1.0, files.reply_text, env.settings.truncation == "exclude")


def table(group):
    """Each episode's role, reward and advantage."""
    found = zip(group.episodes, advantages(group, Advantage()), strict=True)
    return [(each.role, round(each.reward, 6), round(advantage, 6)) for each, advantage in found]


def texts(group, files):
    """Each turn's prompt and reply."""
    return [files.tokenizer.decode(tokens.tolist()) for tokens in group.unfold()]
