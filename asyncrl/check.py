"""`asyncrl check`: the config validated and the problems shown as the model will see them, with no weights loaded."""

import json
import textwrap

from asyncrl.config import Config
from asyncrl.envs.sources import Source
from asyncrl.errors import UserError
from asyncrl.learner.service import preflight
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import say

_SHOWN = 3
_CHECKED = 10_000


async def check(config: Config) -> None:
    files, sources = await preflight(config)
    say(f"Model {config.model}: {files.config.model_type}, with a context of {files.context} tokens.")
    unusable = 0
    for name, source in sources.train.items():
        trained: set[tuple[int, ...]] = set()
        for each in filter(None, (source, sources.held_out.get(name))):
            prompts, faults = await _inspect(each, files)
            unusable += faults
            if not each.held_out:
                trained = set(prompts)
            elif shared := sum(prompt in trained for prompt in prompts):
                say(f"  warning: {shared} of these held-out prompts are also among the training problems.", "yellow")
    say(f"\nThe config is valid, but {unusable} problems would be skipped." if unusable else "\nThe config is valid.")


async def _inspect(source: Source, files: ModelFiles) -> tuple[list[tuple[int, ...]], int]:
    """Gives the prompts, and the number of problems that have none."""
    env, checked = source.env, min(source.count, _CHECKED)
    extent = f", of which the first {checked} are checked" if checked < source.count else ""
    use = "held-out" if source.held_out else "training"
    say(f"\nenv.{env.name} ({env.settings.kind}): {source.count} {use} problems{extent}.", "bold")
    prompts, faults = [], []
    for index in range(checked):
        try:
            prompts.append(tuple(await source.first_prompt(index, files)))
        except Exception as error:
            faults.append(f"{source.problems.where(index)}: {env.explain(error)}")
            continue
        if len(prompts) <= _SHOWN:
            say(f"  Problem {index}: {_shorten(json.dumps(source.problems.row(index), ensure_ascii=False))}")
        if len(prompts) == 1:
            say(textwrap.indent(_shorten(files.tokenizer.decode(prompts[0])).rstrip("\n"), "    | ", lambda _: True))
    if not prompts:
        raise UserError(f"env.{env.name} has no usable {use} problem. {faults[0]}")
    lengths = [len(prompt) for prompt in prompts]
    say(f"  Prompts have {min(lengths)} to {max(lengths)} tokens, and replies up to {env.sampling.max_tokens}.")
    if cramped := sum(length + env.sampling.max_tokens > files.context for length in lengths):
        say(f"  warning: after {cramped} prompts the context cuts replies shorter than that.", "yellow")
    for fault in faults[:10]:
        say(f"  warning: {fault}", "yellow")
    if len(faults) > 10:
        say(f"  warning: and {len(faults) - 10} more.", "yellow")
    return prompts, len(faults)


def _shorten(text: str) -> str:
    return text if len(text) <= 1000 else f"{text[:700]} [...] {text[-300:]}"
