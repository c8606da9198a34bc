"""How one model is offered tools, calls them, and is given their results.

Nothing is looked up by the model's name. Its chat template renders an example call, and the parser that reads that call
back is the model's. If no parser does, tools, calls and results are all written as plain text in ordinary messages.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, Self

from asyncrl.rendering.template import MARKED_REPLY, PROBE_QUESTION, ChatTemplate
from asyncrl.rendering.tool_calls import PARSERS, Call, ToolCallParser, tagged_json
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message

_EXAMPLE_CALL = Call("tool_name", {"argument": "value"})
_EXAMPLE_DESCRIPTION = "A probe."
_EXAMPLE_SCHEMA = {
    "type": "function",
    "function": {
        "name": _EXAMPLE_CALL.name,
        "description": _EXAMPLE_DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {"argument": {"type": "string", "description": "Any."}},
            "required": [],
        },
    },
}


def result_message(name: str, content: str | list[Any], number: int = 0) -> Message:
    """Returns the message with a tool's result. `number` is the call's index within its reply."""
    return {"role": "tool", "name": name, "tool_call_id": _call_id(number), "content": content}


@dataclass(frozen=True)
class ToolCallFormat:
    """What a model's chat template can do with tools, and the parser for the model's calls."""

    parse: ToolCallParser
    example_call: str
    has_system_role: bool
    is_native: bool = False
    """Whether the template itself writes calls and their results."""
    lists_tools: bool = False
    """Whether the template itself writes the tools' schemas."""
    empty_content: str | None = ""
    """What the template expects as the content of a message that only calls tools."""
    arguments_as_text: bool = False
    """Whether the template expects a call's arguments as JSON text, and not as an object."""

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        """Finds the format by having the template render an example."""
        has_system_role = template.accepts([{"role": "system", "content": "A system's."}, PROBE_QUESTION])
        plain_format = cls(tagged_json, _plain_call(_EXAMPLE_CALL), has_system_role)
        with_result = [PROBE_QUESTION, MARKED_REPLY, result_message(_EXAMPLE_CALL.name, "A result.")]
        if not (template.tokenizer.chat_template and template.accepts(with_result)):
            return plain_format
        for empty_content, arguments_as_text in product(("", None), (False, True)):
            with suppress(ProblemError):
                message = _call_message(empty_content, [_EXAMPLE_CALL], arguments_as_text)
                call_text = _render_reply(template, message)
                parsers = [parse for parse in PARSERS if parse(call_text) == [_EXAMPLE_CALL]]
                if parsers:
                    return cls(
                        parse=parsers[0],
                        example_call=call_text,
                        has_system_role=has_system_role,
                        is_native=True,
                        lists_tools=_EXAMPLE_DESCRIPTION in template.render([PROBE_QUESTION], [_EXAMPLE_SCHEMA]),
                        empty_content=empty_content,
                        arguments_as_text=arguments_as_text,
                    )
        return plain_format

    def template_inputs(
        self, messages: Sequence[Message], tools: Sequence[Message]
    ) -> tuple[list[Message], Sequence[Message]]:
        """Returns the messages and tools to give the template. What it cannot write itself goes into the messages."""
        adapted = []
        for message in messages:
            if message.get("tool_calls"):
                message = self._with_calls_adapted(message)
            if message["role"] == "tool":
                message = {"tool_call_id": _call_id(0)} | message
            adapted.append(message)
        if not self.is_native:
            adapted = _results_as_user_messages(adapted)
        if self.lists_tools or not tools:
            return adapted, tools
        return self._with_tools_described(adapted, tools), ()

    def _with_tools_described(self, messages: list[Message], tools: Sequence[Message]) -> list[Message]:
        schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        description = f"You can use these tools:\n{schemas}\nTo call one, reply with:\n{self.example_call}"
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{description}"}, *rest]
        if self.has_system_role:
            return [{"role": "system", "content": description}, *messages]
        return [first | {"content": f"{description}\n\n{first['content']}"}, *rest]

    def _with_calls_adapted(self, message: Message) -> Message:
        """Converts a message with OpenAI's "tool_calls", as in SFT data, to what the template expects."""
        calls = _parse_openai_calls(message["tool_calls"])
        if self.is_native:
            return message | _call_message(message["content"] or self.empty_content, calls, self.arguments_as_text)
        lines = [message["content"], *map(_plain_call, calls)]
        return {"role": "assistant", "content": "\n".join(line for line in lines if line)}


def _parse_openai_calls(tool_calls: Any) -> list[Call]:
    calls = []
    try:
        for tool_call in tool_calls:
            function = tool_call.get("function", tool_call)
            calls += tagged_json(f"<tool_call>{json.dumps(function)}")
    except (AttributeError, TypeError):
        calls = [Call(fault="they are not a list of calls.")]
    for call in calls:
        if call.fault:
            raise ProblemError(f"a message's tool_calls cannot be read: {call.fault}")
    return calls


def _render_reply(template: ChatTemplate, message: Message) -> str:
    """Returns what the template writes for an assistant's message, without the text around every reply."""
    tools = [_EXAMPLE_SCHEMA]
    before, after = template.split_at_reply([PROBE_QUESTION, MARKED_REPLY], tools, add_generation_prompt=False)
    before = before.rstrip()
    text = template.render([PROBE_QUESTION, message], tools, add_generation_prompt=False)
    if not text.startswith(before):
        return ""
    return text.removeprefix(before).removesuffix(after).strip()


def _call_message(content: str | None, calls: Sequence[Call], arguments_as_text: bool) -> Message:
    tool_calls = []
    for number, call in enumerate(calls):
        arguments = json.dumps(call.arguments) if arguments_as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        tool_calls.append({"id": _call_id(number), "type": "function", "function": function})
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's template requires nine characters.


def _plain_call(call: Call) -> str:
    body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>{body}</tool_call>"


def _results_as_user_messages(messages: Sequence[Message]) -> list[Message]:
    """Replaces each run of tool results by one user message."""
    converted: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            content = "\n".join(f"<tool_response>{message['content']}</tool_response>" for message in run)
            converted.append({"role": "user", "content": content})
        else:
            converted += run
    return converted
