"""How one model is told of tools, calls them, and is given their results.

Nothing is looked up by the model's name. Its template is made to write a call, and the reader that reads it back is
the model's. Where none does, all three are plain text in ordinary messages.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, Self

from asyncrl.rendering.template import ANY_REPLY, QUESTION, Template
from asyncrl.rendering.tool_calls import READERS, Call, Reader, tagged_json
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message

_EXAMPLE = Call("tool_name", {"argument": "value"})
_PARAMETERS = {"type": "object", "properties": {"argument": {"type": "string", "description": "Any."}}, "required": []}
_SCHEMA = {
    "type": "function",
    "function": {"name": _EXAMPLE.name, "description": "A probe.", "parameters": _PARAMETERS},
}


def result_message(name: str, content: str | list[Any], number: int = 0) -> Message:
    return {"role": "tool", "name": name, "tool_call_id": _id(number), "content": content}


@dataclass(frozen=True)
class ToolCallFormat:
    read: Reader
    example: str  # of a call
    has_system: bool
    is_native: bool = False  # the template writes calls and their results
    lists_tools: bool = False
    no_content: str | None = ""  # what the template wants as the text of a message that only calls
    arguments_as_text: bool = False

    @classmethod
    def of(cls, template: Template) -> Self:
        has_system = template.accepts([{"role": "system", "content": "A system's."}, QUESTION])
        answered = [QUESTION, ANY_REPLY, result_message(_EXAMPLE.name, "A result.")]
        if template.tokenizer.chat_template and template.accepts(answered):
            for no_content, as_text in product(("", None), (False, True)):
                with suppress(ProblemError):
                    written = _as_written(template, _calling("", [_EXAMPLE], no_content, as_text))
                    if read := next((read for read in READERS if read(written) == [_EXAMPLE]), None):
                        lists_tools = "A probe." in template.render([QUESTION], [_SCHEMA])
                        return cls(read, written, has_system, True, lists_tools, no_content, as_text)
        return cls(tagged_json, _plain_call(_EXAMPLE), has_system)

    def arrange(self, messages: Sequence[Message], tools: Sequence[Message]) -> tuple[list[Message], Sequence[Message]]:
        """The messages and the tools that the template is given."""
        arranged = [self._with_calls(message) if message.get("tool_calls") else message for message in messages]
        arranged = [{"tool_call_id": _id(0)} | each if each["role"] == "tool" else each for each in arranged]
        if not self.is_native:
            arranged = _results_as_users(arranged)
        if self.lists_tools or not tools:
            return arranged, tools
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        offer = f"You can use these tools:\n{listed}\nTo call one, reply with:\n{self.example}"
        first, *rest = arranged
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest], ()
        if self.has_system:
            return [{"role": "system", "content": offer}, *arranged], ()
        return [first | {"content": f"{offer}\n\n{first['content']}"}, *rest], ()

    def _with_calls(self, message: Message) -> Message:
        """A demonstration, in OpenAI's form."""
        try:
            functions = [call.get("function", call) for call in message["tool_calls"]]
            calls = [call for function in functions for call in tagged_json(f"<tool_call>{json.dumps(function)}")]
        except (AttributeError, TypeError):
            calls = [Call(fault="they are not a list of calls.")]
        if fault := next((call.fault for call in calls if call.fault), None):
            raise ProblemError(f"a message's tool_calls cannot be read: {fault}")
        if self.is_native:
            return message | _calling(message["content"], calls, self.no_content, self.arguments_as_text)
        return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *map(_plain_call, calls)]))}


def _as_written(template: Template, message: Message) -> str:
    before, after = template.around_reply([QUESTION, ANY_REPLY], [_SCHEMA], generate=False)
    text = template.render([QUESTION, message], [_SCHEMA], generate=False)
    return text.removeprefix(before.rstrip()).removesuffix(after).strip() if text.startswith(before.rstrip()) else ""


def _calling(content: str, calls: Sequence[Call], no_content: str | None, as_text: bool) -> Message:
    functions = [{"name": c.name, "arguments": json.dumps(c.arguments) if as_text else c.arguments} for c in calls]
    tool_calls = [{"id": _id(n), "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": content or no_content, "tool_calls": tool_calls}


def _id(number: int) -> str:
    return f"call{number:05}"  # Mistral's template wants nine characters


def _plain_call(call: Call) -> str:
    return f"<tool_call>{json.dumps({'name': call.name, 'arguments': call.arguments}, ensure_ascii=False)}</tool_call>"


def _results_as_users(messages: Sequence[Message]) -> list[Message]:
    arranged: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            content = "\n".join(f"<tool_response>{message['content']}</tool_response>" for message in run)
            arranged.append({"role": "user", "content": content})
        else:
            arranged += run
    return arranged
