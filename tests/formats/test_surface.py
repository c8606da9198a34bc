"""The public API, a line for each thing that a user's program may count on.

To add to it: python -m tests.formats.test_surface. That only ever adds lines.
"""

import dataclasses
import inspect
import json
import pkgutil
import re
from pathlib import Path

import typer.main

import asyncrl
from asyncrl.algorithms.losses import LOSSES
from asyncrl.cli import app as cli
from asyncrl.config.agent import GATEWAY_VARIABLES, AgentOptions
from asyncrl.config.env import EnvConfig
from asyncrl.config.loading import RECIPES
from asyncrl.config.stages import STAGES
from asyncrl.config.tinker import TinkerServerConfig
from asyncrl.config.validation import parameters
from asyncrl.envs import builtin
from asyncrl.envs.agents.function import AGENT_ARGUMENTS
from asyncrl.envs.kinds import load_kind
from asyncrl.monitoring import catalogue
from asyncrl.monitoring.status import Status
from docs.generate import settings

FILE = Path(__file__).with_name("surface.txt")
PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()
LISTED = {name: re.findall(r"`(\w+)`", rest) for name, rest in re.findall(r"(?m)^\| `(\w+)` \|([^|]*)\|", PAGE)}
GIVEN = set(re.findall(r"(?m)^\| `(\w+)`", PAGE.partition("You are given")[2].partition("| Functions")[0]))
SUPPLIED = {"completion", "problem", "reasoning", "truncated", "resource", "renderer", "group_size", "seed", "judge"}
SUPPLIED_TO_BUILT_INS = {"config", "base", "number", "named_code", "batch", "episode"}


def signature(name, function):
    """Each parameter on a line of its own, so that one with a default can be added."""
    found = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    needed = [each.name for each in found if each.default is each.empty]
    prefix = "async " if inspect.iscoroutinefunction(function) else ""
    yield f"{prefix}{name}({', '.join(needed)})"
    for place, each in enumerate(found):
        if each.default is not each.empty:
            position = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
            yield f"{name} takes {each.name}={each.default!r}{position}"


def python():
    for name, members in LISTED.items():
        thing = getattr(asyncrl, name)
        if inspect.ismodule(thing):
            assert sorted(members) == sorted(thing.__all__)
            yield from (f"{name}.{member}" for member in members)
            continue
        is_made = inspect.isfunction(thing) or not (name in GIVEN or issubclass(thing, Exception))
        yield from signature(name, thing) if is_made else [name]
        for member in [*members, *(f"{each}_async" for each in members if hasattr(thing, f"{each}_async"))]:
            found = getattr(thing, member, None)
            if callable(found):
                yield from signature(f"{name}.{member}", found)
            else:
                fields = [each.name for each in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
                is_set = re.search(rf"self\.{member}\b|    {member}:", inspect.getsource(thing))
                assert hasattr(thing, member) or member in fields or is_set, f"{name} has no {member}"
                yield f"{name}.{member}"
        if abstract := sorted(getattr(thing, "__abstractmethods__", ()) if is_made else ()):
            yield f"a {name} must define {', '.join(abstract)}"


def commands():
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield f"asyncrl {name} needs {[each.name for each in command.params if each.required]}"
        for each in command.params:
            yield from (f"asyncrl {name} {option}" for option in each.opts if option.startswith("-"))
    yield from (f"status has {name}" for name in Status.model_fields)
    yield from (f"recipe {file.stem}" for file in RECIPES.glob("*.toml"))


def keys():
    of_rl = {key for _, key, _, _ in settings()}
    for stage, schema in STAGES.items():
        own = {key for _, key, _, _ in settings(schema)}
        yield from (f"{stage}: {key}" for key in (own if stage == "rl" else own - of_rl))
        yield from (
            f"{stage}: as rl's {table}" for table in {key.split(".")[0] for key in own & of_rl} if stage != "rl"
        )
    own = [key for _, key, _, _ in settings(TinkerServerConfig) if not key.startswith(("learner.", "rollout."))]
    yield from (f"tinker-server: {key}" for key in own)
    for module in pkgutil.iter_modules(builtin.__path__):
        kind = load_kind(module.name, Path())
        hooks = [getattr(kind.module, name) for name in ("setup", "prompt", "problem") if hasattr(kind.module, name)]
        options = {name for each in (kind.target, *hooks) for name in parameters(each)}
        yield f"kind {module.name}"
        yield from (f"kind {module.name}: {name}" for name in options - SUPPLIED - SUPPLIED_TO_BUILT_INS)
    yield "kind agent"
    yield from (f"kind agent: {name}" for name in AgentOptions.model_fields)
    yield from (f"an agent gets {name}" for name in (*GATEWAY_VARIABLES, *AGENT_ARGUMENTS))
    for name, loss in LOSSES.items():
        yield f"loss {name}"
        yield from (f"loss {name}: {key}={each.default}" for key, each in list(parameters(loss.terms).items())[1:])
    names = [name for name in EnvConfig.model_fields if not name.startswith("asyncrl")]
    yield f"no option of a user's may be named {json.dumps(sorted(names))}"


def surface():
    meters = (catalogue.LEARNER | catalogue.WORKER | catalogue.TINKER_SERVER).items()
    metrics = (f"{each.kind} asyncrl_{name}{{{','.join(each.labels)}}}" for name, each in meters)
    return {*python(), *commands(), *keys(), *metrics}


def test_manual_lists_exactly_the_names_that_are_exported():
    assert sorted(LISTED) == sorted(asyncrl.__all__)


def test_nothing_that_was_public_has_gone_or_changed():
    assert set(FILE.read_text().splitlines()) - surface() == set()


def test_nothing_has_become_public_unnoticed():
    assert surface() - set(FILE.read_text().splitlines()) == set()


if __name__ == "__main__":
    FILE.touch()
    FILE.write_text("".join(f"{line}\n" for line in sorted({*FILE.read_text().splitlines(), *surface()})))
