"""Parses the tool calls in a reply.

There is one parser for each syntax that models use. To support another, write its parser and add it to `PARSERS`:
`ToolCallFormat.of` takes the first that can read what a model's chat template writes. A parser never raises, and
returns an empty list for a reply without a call.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from asyncrl.rendering import harmony
from asyncrl.rendering.python_calls import parse_python_calls

_JSON = json.JSONDecoder(strict=False)  # Models put raw line breaks inside strings.
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# The pieces of Gemma 4's arguments. A string in JSON's own quotes is matched so that nothing in it is rewritten.
# An escape is matched so that each escaped quote of an unclosed string does not start another search.
_GEMMA_PIECE = re.compile(
    r"""<\|"\|>(?P<string>.*?)<\|"\|> | "(?:\\.|[^"\\])*" | (?<=[{,])(?P<key>[^][{},:"<]+): | (?P<none>\bNone\b)
    | \\.""",
    re.DOTALL | re.VERBOSE,
)


@dataclass(frozen=True)
class Call:
    """One tool call that the model wrote."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None
    """Why the call cannot be parsed. The model is shown this."""


ToolCallParser: TypeAlias = Callable[[str], list[Call]]


def tagged_json(text: str) -> list[Call]:
    """Parses JSON in <tool_call> tags: Qwen 2.5 and 3, Hermes, SmolLM3, and models with no syntax of their own."""
    return [call for body in _between("<tool_call>", "</tool_call>", text) for call in _json_calls(body)]


def bare_json(text: str) -> list[Call]:
    """Parses Llama 3's syntax, in which the whole reply is the call."""
    _, tag, body = text.rpartition("<|python_tag|>")
    looks_like_call = body.lstrip().startswith("{") and '"name"' in body and re.search('"(parameters|arguments)"', body)
    return _json_calls(body) if tag or looks_like_call else []


def mistral(text: str) -> list[Call]:
    """Parses Mistral's syntax: [TOOL_CALLS], and then either JSON or NAME[ARGS]JSON."""
    calls = []
    for body in text.split("[TOOL_CALLS]")[1:]:
        head, separator, arguments = body.partition("[ARGS]")
        if separator:
            name, _, _ = head.partition("[CALL_ID]")
            calls.append(_make_call(name, arguments))
        else:
            calls += _json_calls(body)
    return calls


def deepseek(text: str) -> list[Call]:
    """Parses DeepSeek's syntax."""
    calls = []
    for body in _between(f"<{_BAR}tool▁call▁begin{_BAR}>", f"<{_BAR}tool▁call▁end{_BAR}>", text):
        name, _, arguments = body.partition(f"<{_BAR}tool▁sep{_BAR}>")
        if name.strip() == "function":  # R1 and V3 write the name next, and the arguments in a code fence.
            name, _, fenced = arguments.partition("\n")
            arguments = fenced.strip().removeprefix("```json").removesuffix("```")
        calls.append(_make_call(name, arguments))
    return calls


def function_tags(text: str) -> list[Call]:
    """Parses the <function=NAME> syntax of Qwen3-Coder, Qwen 3.5 and Nemotron."""
    return _xml_calls(text, r"\s*<function=([^>]+)>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>")


def key_tags(text: str) -> list[Call]:
    """Parses GLM's <arg_key> syntax."""
    return _xml_calls(text, r"\s*([\w.-]+)", r"<arg_key>(?>(.*?)</arg_key>\s*<arg_value>)(.*?)</arg_value>")


def nemotron(text: str) -> list[Call]:
    """Parses the JSON in <TOOLCALL> tags of Nemotron-H and Nemotron Nano 2."""
    return [call for body in _between("<TOOLCALL>", "</TOOLCALL>", text) for call in _json_calls(body)]


def gpt_oss(text: str) -> list[Call]:
    """Parses gpt-oss's syntax, in which a call is a message to the tool."""
    messages = [message for message in harmony.parse_messages(text) if message.is_call]
    return [_make_call(message.recipient.removeprefix("functions."), message.body) for message in messages]


def gemma(text: str) -> list[Call]:
    """Parses Gemma 4's call:NAME{KEY:VALUE}, in which keys are bare and a token of its own quotes the strings."""
    calls = []
    for body in _between("<|tool_call>", "<tool_call|>", text):
        name, brace, arguments = body.strip().removeprefix("call:").partition("{")
        calls.append(_make_call(name, _GEMMA_PIECE.sub(_gemma_piece_as_json, brace + arguments)))
    return calls


def lfm2(text: str) -> list[Call]:
    """Parses LFM2's syntax: a Python list of calls between two tokens, or JSON if the prompt asks for that."""
    calls = []
    for body in _between("<|tool_call_start|>", "<|tool_call_end|>", text):
        is_json = re.match(r"[\s\[]*\{", body)
        calls += _json_calls(body) if is_json else _python_calls(body)
    return calls


def olmo(text: str) -> list[Call]:
    """Parses Olmo 3's syntax: Python calls in <function_calls> tags, one on each line."""
    return [call for body in _between("<function_calls>", "</function_calls>", text) for call in _python_calls(body)]


def llama4(text: str) -> list[Call]:
    """Parses Llama 4's two syntaxes: the reply is a Python list of calls, or JSON. Either may follow a token."""
    _, tag, body = text.rpartition("<|python_start|>")
    inside, _, after = body.partition("<|python_end|>")
    body = after if after.strip().startswith(("{", "[")) else inside
    if re.match(r"\s*\[\s*[\w.]+\(\s*(\w+\s*=(?!=)|\))", body):  # An answer such as [sqrt(2), 1] is no call.
        return _python_calls(body)
    return _json_calls(body) if tag else bare_json(body)


PARSERS: tuple[ToolCallParser, ...] = (
    tagged_json,
    bare_json,
    mistral,
    deepseek,
    function_tags,
    key_tags,
    nemotron,
    gpt_oss,
    gemma,
    lfm2,
    olmo,
    llama4,
)


def glm4(text: str) -> list[Call]:
    """Parses GLM-4's syntax: the tool's name, where an answer has an empty line, and then JSON.

    It has no marker, so it is not in `PARSERS`, which are also tried on replies from unknown models.
    """
    matches = [re.fullmatch(r"([\w.-]+) *\n\s*(\{.*)", message, re.DOTALL) for message in text.split("<|assistant|>")]
    return [_make_call(match[1], match[2]) for match in matches if match]


def _gemma_piece_as_json(piece: re.Match[str]) -> str:
    if piece["string"] is not None:
        return json.dumps(piece["string"])
    if piece["key"]:
        return json.dumps(piece["key"].strip()) + ":"
    return "null" if piece["none"] else piece[0]


def _python_calls(body: str) -> list[Call]:
    try:
        calls = [Call(name, arguments) for name, arguments in parse_python_calls(body)]
    except ValueError as error:
        return [Call(fault=f"the call is not of the form name(argument=value): {error}.")]
    return calls or [Call(fault="the call is empty.")]


def _between(opening: str, closing: str, text: str) -> list[str]:
    """Returns the text in each pair of tags. The closing tag may be missing, since a stop string can remove it."""
    return [rest.partition(closing)[0] for rest in text.split(opening)[1:]]


def _xml_calls(text: str, name_pattern: str, argument_pattern: str) -> list[Call]:
    calls = []
    for rest in text.split("<tool_call>")[1:]:
        body, closing_tag, _ = rest.partition("</tool_call>")
        name = re.match(name_pattern, body)
        _, *pieces = re.split(r"(?=<parameter=|<arg_key>)", body)
        matches = [re.match(argument_pattern, piece, re.DOTALL) for piece in pieces]
        arguments = [(match[1], match[2]) for match in matches if match]
        if not (closing_tag and name):
            calls.append(Call(fault="the call is not closed, or names no tool."))
        elif len(arguments) < len(pieces):
            calls.append(Call(name[1], fault="an argument is not closed."))
        else:
            calls.append(Call(name[1], dict(arguments)))
    return calls


def _json_calls(body: str) -> list[Call]:
    """Parses JSON objects, which may be in a list or one after another."""
    calls = []
    try:
        for value in _json_values(body):
            items = value if isinstance(value, list) else [value]
            calls += [call_from_json(item) for item in items]
    except (ValueError, RecursionError) as error:
        return [Call(fault=f"the call is not valid JSON ({error}).")]
    return calls or [Call(fault="the call is empty.")]


def _json_values(text: str) -> Iterator[Any]:
    while text := text.lstrip("; \t\r\n"):
        value, end = _JSON.raw_decode(text)
        yield value
        text = text[end:]


def call_from_json(value: Any) -> Call:
    """Returns the call that an object with a "name" and "arguments" stands for."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return Call(fault='the call has no "name".')
    return _make_call(value["name"], value.get("arguments", value.get("parameters", {})))


def _make_call(name: str, arguments: Any) -> Call:
    """Returns the call. `arguments` is an object, or its JSON text."""
    name = name.strip()
    if isinstance(arguments, str):
        try:
            arguments = _JSON.decode(arguments)
        except (ValueError, RecursionError) as error:
            return Call(name, fault=f"the arguments are not valid JSON ({error}).")
    if not isinstance(arguments, dict):
        return Call(name, fault="the arguments are not a JSON object.")
    return Call(name, arguments)
