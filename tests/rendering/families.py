"""Each family's chat template, with a byte-level tokenizer that has its markers, and replies as its models write them.

The published templates are read from TRL's installed package. Where it has none, ours imitates the family's.
"""

import re
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import distribution

import pytest

from asyncrl import Renderer
from asyncrl.envs.tools.tool import Tool
from benchmarks.harness.tiny import make_tokenizer
from tests.envs.styles import wide

_MARKER = re.compile(
    r"""<[|\uff5c][^<>\s{}'"]+>|<\|"\|>|<\w+\|>|</?(?:think|tool_call|\w+_of_turn|SPECIAL_\d+)>|\[/?[A-Z_]{4,}\]"""
)

_GLM4 = (
    "{% if tools %}<|system|>\n{{ tools | tojson }}{% endif %}"
    "{% for m in messages if m.role != 'tool' %}"
    "{{ {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>', 'observation': '<|observation|>'}"
    "[m.role] ~ m.get('metadata', '') ~ '\n' ~ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_LLAMA4 = (
    "{% if tools %}<|header_start|>system<|header_end|>\n\n{{ tools | tojson }}<|eot|>{% endif %}"
    "{% for m in messages %}<|header_start|>{{ m.role | replace('tool', 'ipython') }}<|header_end|>\n\n"
    "{% if m.tool_calls %}CALLS{% else %}{{ m.content }}{% endif %}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|header_start|>assistant<|header_end|>\n\n{% endif %}"
)
_LLAMA4_JSON = (
    "<|python_start|>{{ m.content }}<|python_end|>{% for call in m.tool_calls %}"
    "{{ {'name': call.function.name, 'parameters': call.function.arguments} | tojson }}{% endfor %}"
)
_LLAMA4_PYTHONIC = (
    "[{% for call in m.tool_calls %}{{ call.function.name }}({% for name, value in call.function.arguments.items() %}"
    "{{ name }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]"
)
_NEMOTRON_H = (
    "{% if tools %}<SPECIAL_10>System\n{{ tools | tojson ~ '\n' }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}<SPECIAL_11>Assistant\n{{ m.content.split('</think>')[-1] | trim }}"
    "{% if m.tool_calls %}<TOOLCALL>{{ m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>"
    "{% endif %}{{ '\n<SPECIAL_12>\n' }}"
    "{% else %}<SPECIAL_11>User\n{{ m.content ~ '\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<SPECIAL_11>Assistant\n<think>\n{% endif %}"
)


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


SCHEMAS = [Tool(add, {}).schema]


@dataclass(frozen=True)
class Family:
    """`thought` is what a model writes for the reasoning `{}`. `call` calls add(a=2, b=3), and `answer` says 5."""

    template: str
    call: str
    answer: str
    thought: str = ""
    arguments: dict = field(default_factory=dict)
    more_markers: tuple[str, ...] = ()

    def tokenizer(self):
        return _tokenizer(self.template, self.more_markers)

    def renderer(self, **options):
        return Renderer(self.tokenizer(), self.arguments, **options).with_tools(SCHEMAS)

    def thinking(self, reasoning):
        return self.thought.replace("{}", reasoning)


@cache
def _tokenizer(template, more_markers):
    return new_tokenizer(template, more_markers)


def new_tokenizer(template, more_markers=()):
    """Returns a tokenizer for a template, which is given as its source or as the name of one of TRL's."""
    if "{" not in template:
        template = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text("utf-8")
    tokenizer = make_tokenizer(template)
    tokenizer.add_special_tokens({"eos_token": "</s>", "bos_token": "<s>"})
    tokenizer.add_tokens(sorted({*_MARKER.findall(template), *more_markers}))
    return tokenizer


_JSON_CALL = '{"name": "add", "arguments": {"a": 2, "b": 3}}'
_PLAIN_CALL = f"<tool_call>{_JSON_CALL}</tool_call>"
_XML_CALL = (
    "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>\n"
    "</tool_call>"
)
_LFM2_CALL = "<|tool_call_start|>[add(a=2, b=3)]<|tool_call_end|><|im_end|>"
_LFM2_MARKERS = ("<|tool_call_start|>", "<|tool_call_end|>")

FAMILIES = {
    "qwen3": Family(
        "qwen3", f"<tool_call>\n{_JSON_CALL}\n</tool_call><|im_end|>", "5<|im_end|>", "<think>\n{}\n</think>\n\n"
    ),
    "qwen3_5": Family("qwen3_5_think", f"{_XML_CALL}<|im_end|>", "5<|im_end|>", "{}\n</think>\n\n"),
    "gemma3": Family("gemma3", f"{_PLAIN_CALL}<end_of_turn>", "5<end_of_turn>"),
    "phi3": Family("phi3_5", f"{_PLAIN_CALL}<|end|>", "5<|end|>"),
    "olmo3": Family("olmo3_instruct", "<function_calls>add(a=2, b=3)</function_calls></s>", "5</s>"),
    "glm4": Family(_GLM4, 'add\n{"a": 2, "b": 3}<|observation|>', "\n5<|user|>"),
    "glm4_moe": Family(
        "glm4moe",
        "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n<arg_key>b</arg_key>\n"
        "<arg_value>3</arg_value>\n</tool_call><|observation|>",
        "5<|user|>",
        "\n<think>{}</think>\n",
    ),
    "mistral": Family("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}</s>', "5</s>", "[THINK]{}[/THINK]"),
    "gpt_oss": Family(
        "gptoss",
        ' to=functions.add<|channel|>commentary json<|message|>{"a": 2, "b": 3}<|call|>',
        "<|channel|>final<|message|>5<|return|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    ),
    "lfm2": Family("lfm2", _LFM2_CALL, "5<|im_end|>", more_markers=_LFM2_MARKERS),
    "lfm2_5": Family("lfm2_2_5", _LFM2_CALL, "5<|im_end|>", "<think>{}</think>"),
    "gemma4": Family(
        "gemma4_v4",
        "<|tool_call>call:add{a:2,b:3}<tool_call|><|tool_response>",
        "5<turn|>",
        "<|channel>thought\n{}\n<channel|>",
        {"enable_thinking": True},
    ),
    "llama4_json": Family(
        _LLAMA4.replace("CALLS", _LLAMA4_JSON),
        '<|python_start|><|python_end|>{"name": "add", "parameters": {"a": 2, "b": 3}}<|eot|>',
        "5<|eot|>",
    ),
    "llama4_pythonic": Family(_LLAMA4.replace("CALLS", _LLAMA4_PYTHONIC), "[add(a=2, b=3)]<|eot|>", "5<|eot|>"),
    "deepseek_v3": Family(
        "deepseekv3_v5",
        wide(
            '<|tool~calls~begin|><|tool~call~begin|>add<|tool~sep|>{"a": 2, "b": 3}<|tool~call~end|>'
            "<|tool~calls~end|><|end~of~sentence|>"
        ),
        wide("5<|end~of~sentence|>"),
    ),
    "nemotron_h": Family(
        _NEMOTRON_H, f"<TOOLCALL>[{_JSON_CALL}]</TOOLCALL><SPECIAL_12>", "5<SPECIAL_12>", "{}\n</think>\n\n"
    ),
    "nemotron_3": Family("nemotron_3_nano", f"{_XML_CALL}\n<|im_end|>", "5<|im_end|>", "{}\n</think>\n"),
}
_THINKING = {name: family for name, family in FAMILIES.items() if family.thought}
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
every_thinking_family = pytest.mark.parametrize("family", _THINKING.values(), ids=_THINKING)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*arguments, text="", **more):
    """Returns a reply that calls `add` once with each of the arguments."""
    functions = [{"name": "add", "arguments": each} for each in arguments or [{"a": 2, "b": 3}]]
    calls = [{"id": f"call{n:05}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return assistant(text, tool_calls=calls, **more)
