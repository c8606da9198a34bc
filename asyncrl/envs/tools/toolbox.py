"""One episode's tools."""

from collections.abc import Sequence
from typing import Any

from asyncrl.envs.tools.tool import Misuse, Tool
from asyncrl.rendering.tool_calls import Call
from asyncrl.rendering.tool_format import result_message
from asyncrl.runtime.errors import UserError, shortened
from asyncrl.types import Message, Metrics

_LONGEST_RESULT = 1 << 20  # characters. It is tokenised on the event loop.


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise UserError(f"two tools have the same name ({', '.join(tool.name for tool in tools)}). Rename one.")
        self.schemas = [tool.schema for tool in tools]
        self.metrics: Metrics = {"tool_calls": 0.0, "tool_errors": 0.0} if tools else {}

    async def answer(self, calls: Sequence[Call]) -> list[Message]:
        """In order, because a call may depend on what the one before it did."""
        return [result_message(call.name, await self._run(call), number) for number, call in enumerate(calls)]

    async def _run(self, call: Call) -> str | list[Any]:
        self.metrics["tool_calls"] += 1
        try:
            if call.fault or call.name not in self._tools:
                raise Misuse(call.fault or f'there is no tool "{call.name}". There are: {", ".join(self._tools)}.')
            result = await self._tools[call.name](call.arguments)
            return shortened(result, _LONGEST_RESULT) if isinstance(result, str) else result
        except Misuse as error:
            self.metrics["tool_errors"] += 1
            return shortened(f"Error: {error}", _LONGEST_RESULT)
