"""Reading tool calls in a reply. There is a reader for each way to write one, and `dialect` finds a model's."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

_JSON = json.JSONDecoder(strict=False)  # models break lines within strings
_BAR = "\N{FULLWIDTH VERTICAL LINE}"


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it cannot be read, for the model


Reader: TypeAlias = Callable[[str], list[Call]]


def tagged_json(text: str) -> list[Call]:
    """Qwen 2.5 and 3, Hermes and SmolLM3, and the plain form."""
    return [call for body in _between("<tool_call>", "</tool_call>", text) for call in _json_calls(body)]


def bare_json(text: str) -> list[Call]:
    """Llama 3, whose whole reply is the call."""
    _, tag, body = text.rpartition("<|python_tag|>")
    is_call = body.lstrip().startswith("{") and '"name"' in body and re.search('"(parameters|arguments)"', body)
    return _json_calls(body) if tag or is_call else []


def mistral(text: str) -> list[Call]:
    bodies = [(body, body.partition("[ARGS]")) for body in text.split("[TOOL_CALLS]")[1:]]
    return [
        call
        for body, (name, mark, arguments) in bodies
        for call in ([_named(name.partition("[CALL_ID]")[0], arguments)] if mark else _json_calls(body))
    ]


def deepseek(text: str) -> list[Call]:
    calls = []
    for body in _between(f"<{_BAR}tool▁call▁begin{_BAR}>", f"<{_BAR}tool▁call▁end{_BAR}>", text):
        name, _, arguments = body.partition(f"<{_BAR}tool▁sep{_BAR}>")
        if name.strip() == "function":  # R1 and V3, which fence the arguments
            name, _, fenced = arguments.partition("\n")
            arguments = fenced.strip().removeprefix("```json").removesuffix("```")
        calls.append(_named(name, arguments))
    return calls


def function_tags(text: str) -> list[Call]:
    """Qwen3-Coder, Qwen 3.5 and Nemotron."""
    return _tag_calls(text, r"\s*<function=([^>]+)>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>")


def key_tags(text: str) -> list[Call]:
    """GLM."""
    return _tag_calls(text, r"\s*([\w.-]+)", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>")


READERS: tuple[Reader, ...] = (tagged_json, bare_json, mistral, deepseek, function_tags, key_tags)


def _between(opening: str, closing: str, text: str) -> list[str]:
    """A stop string may have taken the closing mark."""
    return [rest.partition(closing)[0] for rest in text.split(opening)[1:]]


def _tag_calls(text: str, name: str, argument: str) -> list[Call]:
    calls = []
    for rest in text.split("<tool_call>")[1:]:
        body, closed, _ = rest.partition("</tool_call>")
        if closed and (named := re.match(name, body)):
            calls.append(Call(named[1], dict(re.findall(argument, body, re.DOTALL))))
        else:
            calls.append(Call(fault="the call is not closed, or names no tool."))
    return calls


def _json_calls(body: str) -> list[Call]:
    try:
        calls = [_call(each) for value in _values(body) for each in (value if isinstance(value, list) else [value])]
    except (ValueError, RecursionError) as error:
        return [Call(fault=f"the call is not valid JSON ({error}).")]
    return calls or [Call(fault="the call is empty.")]


def _values(text: str) -> Iterator[Any]:
    while text := text.lstrip("; \t\r\n"):
        value, end = _JSON.raw_decode(text)
        yield value
        text = text[end:]


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return Call(fault='the call has no "name".')
    return _named(value["name"], value.get("arguments", value.get("parameters", {})))


def _named(name: str, arguments: Any) -> Call:
    try:
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        return Call(name.strip(), fault=f"the arguments are not valid JSON ({error}).")
    if not isinstance(arguments, dict):
        return Call(name.strip(), fault="the arguments are not a JSON object.")
    return Call(name.strip(), arguments)
