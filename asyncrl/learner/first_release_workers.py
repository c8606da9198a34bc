"""Decides whether a worker of the first release may serve a run, and gives it a config that it can read.

Such a worker refuses a config with a key that it does not know. Leaving a key out would be worse where the key matters:
the worker would then sample or score something else than the others, and nothing would crash.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from asyncrl.config import Config
from asyncrl.config.env import EnvConfig, EnvExtras
from asyncrl.data.prompts import ProblemRow, prompt_field_of, prompt_of, shown_tools
from asyncrl.data.rows import PROMPT_FIELDS, find_field
from asyncrl.envs.chat import ChatEnv
from asyncrl.envs.environment import Environment
from asyncrl.envs.kind_versions import VERSIONS, is_as_in_first_release
from asyncrl.envs.sources import Sources
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.protocol.messages import Welcome
from asyncrl.runtime.errors import ProblemError
from asyncrl.session.first_release import has_first_release_tool_format
from asyncrl.types import Problem

# The keys that the first release's worker both knows and reads. Never add to these.
_TOP_KEYS = ("model", "revision", "dtype", "run_dir", "seed", "template_args", "image_args")
_SIZE_KEYS = ("groups_per_step", "group_size", "max_lag")
_SAMPLING_KEYS = ("max_tokens", "temperature", "stop", "max_turns", "episode_tokens", "history")
_EVAL_KEYS = ("every", "limit", "temperature")
_SGLANG_KEYS = ("command", "args", "tensor_parallel", "segment_tokens", "start_timeout", "stall_timeout")
_ROLLOUT_KEYS = (
    *("device", "memory_fraction", "metrics_host", "metrics_port", "health_timeout", "engine", "url"),
    *("model_path", "code_dir", "max_groups", "max_sequences", "patience", "block_timeout"),
)


class FirstReleaseWorkers:
    def __init__(self, files: ModelFiles, sources: Sources, config: Config) -> None:
        self.config = config
        self._files = files
        self._sources = sources

    def refusal(self) -> str | None:
        """Returns why such a worker cannot serve this run, or None if it can."""
        feature = next(self._newer_features(), None)
        return None if feature is None else _upgrade_because(f"this run uses {feature}")

    def refusal_of(self, problem: Problem) -> str | None:
        """Returns why such a worker cannot play this problem as the others would, or None if it can."""
        source = self._sources.of(problem)
        if source.env.settings.data is None or _has_first_release_prompt(problem.row, source.env.settings):
            return None
        return _upgrade_because(f"it would make another prompt of {source.where(problem.index)}")

    def welcome(self, welcome: Welcome) -> Welcome:
        """Returns the message with a config of only the keys that such a worker knows."""
        tree = self.config.resolved()
        config = _only(tree, (*_TOP_KEYS, *_SIZE_KEYS))
        lora = AdapterSpec(self._files, self.config.lora).explicit_lora  # An empty list of targets meant other layers.
        config["lora"] = {"rank": lora.rank, "alpha": lora.alpha, "targets": lora.targets}
        config["sampling"] = _only(tree["sampling"], _SAMPLING_KEYS)
        config["eval"] = _only(tree["eval"], _EVAL_KEYS)
        config["rollout"] = _only(tree["rollout"], _ROLLOUT_KEYS)
        config["rollout"]["sglang"] = _only(tree["rollout"]["sglang"], _SGLANG_KEYS)
        config["env"] = {}
        for name, table in tree["env"].items():
            kept = {key: value for key, value in table.items() if key not in ("asyncrl", "weight")}
            config["env"][name] = kept | {"sampling": _only(table["sampling"], _SAMPLING_KEYS)}
        return welcome.model_copy(update={"config": json.dumps(config)})

    def _newer_features(self) -> Iterator[str]:
        config = self.config
        layout = AdapterSpec(self._files, config.lora).layout
        if layout.experts or layout.recurrent:
            yield "a mixture of experts or a hybrid model"
        if config.teachers:
            yield "a teacher"
        for name, settings in config.env.items():
            sampling = config.sampling_for(name)
            if sampling.top_p < 1 or sampling.top_k > 0:
                yield "sampling.top_p or sampling.top_k"
            if settings.kind in VERSIONS and not is_as_in_first_release(settings.kind):
                yield f'a newer version of the kind "{settings.kind}"'
            for key in settings.extras.model_dump(exclude_defaults=True, exclude={"extra_fields"}):
                yield f"env.{name}.asyncrl.{key}"
        for source in (*self._sources.train.values(), *self._sources.held_out.values()):
            yield from self._newer_features_of(source.env)

    def _newer_features_of(self, env: Environment) -> Iterator[str]:
        if env.code.episode_parameters:
            yield f"a reward that takes the episode, in env.{env.name}"
        may_have_tools = env.settings.tools or env.code.is_a(ChatEnv)
        if may_have_tools and not has_first_release_tool_format(self._files, self.config.template_args):
            yield f"a newer format of tool calls, in env.{env.name}"


def _upgrade_because(reason: str) -> str:
    return f"it has the first release of asyncrl, and {reason}. Upgrade this worker."


def _only(table: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: table[key] for key in keys if key in table}


def _has_first_release_prompt(row_json: str, settings: EnvConfig) -> bool:
    """Returns whether the prompt is the row's main field alone: a text, or plain messages that await a reply."""
    fields = json.loads(row_json)
    without_extras = settings.model_copy(update={"asyncrl": EnvExtras(extra_fields=False)})
    try:
        row = ProblemRow.of(fields, settings)
        prompt = prompt_of(row)
    except ProblemError:
        return True  # No release makes a prompt of it. The environment may do so itself.
    name = prompt_field_of(row)
    if name not in PROMPT_FIELDS or shown_tools(row) or prompt != prompt_of(ProblemRow.of(fields, without_extras)):
        return False
    value = find_field(row, [name], "prompt_field")
    if isinstance(value, str):
        return True
    roles = [message.get("role") for message in value]
    return roles == [message["role"] for message in prompt] and roles[-1] != "assistant"
