"""Reads messages in the formats of OpenAI, Anthropic, ShareGPT and their variants, and returns standard ones."""

import json
import re
from collections.abc import Iterable
from typing import Any

from asyncrl.data.rows import as_messages
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, Row

PREFILL = "asyncrl_prefill"
"""The key of an assistant's message that holds the start of its content which the prompt gave."""

_ROLES = ("system", "user", "assistant", "tool")
_CALL_ROLES = ("function_call", "tool_call")
_ROLE_ALIASES = {
    **dict.fromkeys(("gpt", "bot", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("function", "observation", "tool_response", "function_response", "ipython"), "tool"),
    "human": "user",
    "developer": "system",
}
# Some chat templates know these roles, so an RL prompt keeps them.
_TEMPLATE_ROLES = ("developer", "function", "ipython", "model")
_THINKING_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_call", "tool_use")
# The text of a message with the role "function_call", once stripped: any reasoning, and then JSON, perhaps in tags.
_REASONING_AND_CALL = re.compile(r"(?:<think>(.*?)</think>)?\s*(?:<tool_call>)?(.*?)(?:</tool_call>)?", re.DOTALL)


def parse_messages(value: Any, keeps_roles: bool = False) -> list[Message]:
    """Returns standard messages. With `keeps_roles`, a role that a chat template may know stays as it is."""
    if not is_list_of_objects(value):
        raise ProblemError('expected a list of messages, each with a "role" and text "content".')
    messages: list[Message] = []
    for original in value:
        for message in _with_results_apart(original):
            parsed = _parse_message(message, keeps_roles)
            if _speaker(message) in _CALL_ROLES and messages and messages[-1]["role"] == "assistant":
                earlier = messages.pop()  # The call belongs to the same turn as the text or the call before it.
                parsed = parsed | earlier | {"tool_calls": [*_listed_calls(earlier), *_listed_calls(parsed)]}
            messages.append(parsed)
    return as_messages(messages)


def with_thinking_parts_moved(message: Message) -> Message:
    """Moves content parts that hold reasoning, as Mistral, Anthropic and Tinker write it, to `reasoning_content`."""
    thoughts, others = _parts_of_types(message, _THINKING_PARTS)
    if not thoughts:
        return message
    reasoning = "".join(map(_text_of, thoughts))
    return message | {"content": others or "", "reasoning_content": reasoning}


def tool_schemas(row: Row) -> list[Message]:
    """Returns the tools that a normalized row lists, in OpenAI's form."""
    tools = row.get("tools") or row.get("functions") or []
    if not is_list_of_objects(tools):
        raise ProblemError('"tools" is not a list of schemas.')
    schemas = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    try:
        return [_without_null_properties(schema) for schema in schemas]
    except RecursionError:
        raise ProblemError('a schema in "tools" is nested too deeply.') from None


def without_undeclared_nulls(messages: list[Message], schemas: list[Message]) -> list[Message]:
    """Removes each null argument that its tool does not have. Arrow adds those of every other call in the data set."""
    declared = {}
    for schema in schemas:
        match schema:
            case {"function": {"name": str(name), "parameters": {"properties": dict(properties)}}}:
                declared[name] = properties

    def cleaned(call: Any) -> Any:
        match call:
            case {"function": dict(function)}:
                return call | {"function": cleaned(function)}
            case {"name": str(name), "arguments": dict(arguments)} if name in declared:
                kept = {key: value for key, value in arguments.items() if value is not None or key in declared[name]}
                return call | {"arguments": kept}
        return call

    return [
        message | {"tool_calls": list(map(cleaned, message["tool_calls"]))}
        if isinstance(message.get("tool_calls"), list)
        else message
        for message in messages
    ]


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _speaker(message: Message) -> str:
    return str(message.get("role") or message.get("from")).lower().replace("-", "_")


def _parse_message(message: Message, keeps_roles: bool) -> Message:
    speaker = _speaker(message)
    role = _ROLE_ALIASES.get(speaker, speaker)
    is_kept = speaker in _TEMPLATE_ROLES or role not in _ROLES
    if keeps_roles and is_kept and isinstance(message.get("role"), str):
        role = message["role"]
    elif role not in _ROLES:
        raise ProblemError("a message's role is not system, user, assistant or tool.")
    content = message["content"] if message.get("content") is not None else message.get("value")
    if speaker in _CALL_ROLES:
        message = message | _calls_in(content)
        content = ""
    if not isinstance(content, str | list | None):
        raise ProblemError("a message's content is not text.")
    if call := message.get("function_call"):  # OpenAI's older format
        message = message | {"tool_calls": [call], "function_call": None}
    kept = {name: value for name, value in message.items() if name not in ("from", "value") and value is not None}
    return _with_standard_parts(kept | {"role": role, "content": content or ""})


def _calls_in(content: Any) -> Message:
    """Returns the `tool_calls`, and any `reasoning_content`, that a call or a list of calls in JSON stands for."""
    fields: Message = {}
    if isinstance(content, str) and (match := _REASONING_AND_CALL.fullmatch(content.strip())):
        if match[1]:
            fields["reasoning_content"] = match[1].strip()
        try:
            content = json.loads(match[2])
        except (ValueError, RecursionError):
            raise ProblemError("a function_call is not JSON.") from None
    calls = content if isinstance(content, list) else [content]
    if not is_list_of_objects(calls):
        raise ProblemError('a function_call has no "name".')
    return fields | {"tool_calls": [call if "function" in call else _as_call(call) for call in calls]}


def _listed_calls(message: Message) -> list[Any]:
    """Returns a copy of the message's `tool_calls`, to which more can be added."""
    calls = message.get("tool_calls") or []
    if not isinstance(calls, Iterable):
        raise ProblemError('a message\'s "tool_calls" is not a list.')
    return list(calls)


def _as_call(function: Message) -> Message:
    return {"type": "function", "function": function}


def _with_standard_parts(message: Message) -> Message:
    """Returns the message with only text and images in its content. Reasoning and calls get their own fields."""
    message = with_thinking_parts_moved(message)
    call_parts, parts = _parts_of_types(message, _CALL_PARTS)
    if not (call_parts or parts):
        return message
    calls = _listed_calls(message)
    for part in call_parts:
        if part["type"] == "tool_use":
            function = {"name": part.get("name"), "arguments": part.get("input") or {}}
            calls.append({"id": part.get("id"), **_as_call(function)})
        else:
            calls += _calls_in(part.get("value") or part.get("tool_call"))["tool_calls"]
    content = []
    for part in parts:
        if part.get("type") in ("image", "image_url") and part.get("value"):
            part = {"type": "image", "image": part["value"]}
        elif part.get("type") == "text":
            part = {"type": "text", "text": _text_of(part)}
        content.append(part)
    return message | {"content": content or ""} | ({"tool_calls": calls} if calls else {})


def _with_results_apart(message: Message) -> list[Message]:
    """Splits a user's message that holds Anthropic's "tool_result" parts into one message for each, and the rest."""
    results, others = _parts_of_types(message, ("tool_result",))
    if not results:
        return [message]
    messages = [
        {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content")} for part in results
    ]
    return [*messages, message | {"content": others}] if others else messages


def _parts_of_types(message: Message, types: tuple[str, ...]) -> tuple[list[Message], list[Message]]:
    """Returns the content's parts that have one of these types, and its other parts."""
    content: Any = message.get("content")
    if not is_list_of_objects(content):
        return [], []
    chosen = [part for part in content if part.get("type") in types]
    return chosen, [part for part in content if part.get("type") not in types]


def _text_of(part: Message) -> str:
    text: Any = next((part[key] for key in (str(part.get("type")), "text", "value", "content") if part.get(key)), "")
    if is_list_of_objects(text):  # Mistral's API nests text parts in a thinking part.
        return "".join(map(_text_of, text))
    return str(text)


def _without_null_properties(schema: Any) -> Any:
    """Removes the properties whose schema is null, which Arrow adds for those of the data set's other tools."""
    if not isinstance(schema, dict):
        return schema
    cleaned = {key: _without_null_properties(value) for key, value in schema.items()}
    if isinstance(cleaned.get("properties"), dict):
        cleaned["properties"] = {key: value for key, value in cleaned["properties"].items() if value is not None}
    return cleaned
