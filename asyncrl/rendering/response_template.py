"""Reads replies with the `response_template` that a tokenizer may declare, through transformers' own parser."""

import re
from dataclasses import dataclass
from typing import Any, Self

from asyncrl.data.rows import REASONING_FIELDS, first_value
from asyncrl.rendering.reasoning import SplitReply
from asyncrl.rendering.tool_calls import Call, ToolCallParser, call_from_json
from asyncrl.runtime.errors import UserError, first_line

# transformers raises these for text that does not fit the template.
_PARSE_ERRORS = (ValueError, LookupError, TypeError, RecursionError)
_UNSURE_CHARACTERS = 16  # This many may decode differently at the start of a text that was cut from a longer one.


@dataclass(frozen=True)
class ResponseTemplate:
    """A tokenizer's own description of its model's replies."""

    tokenizer: Any

    @classmethod
    def of(cls, tokenizer: Any) -> Self | None:
        """Returns the tokenizer's response template, if it has one."""
        if not getattr(tokenizer, "response_template", None):
            return None
        try:
            tokenizer.get_response_parser(prefix="")
        except ValueError as error:
            raise UserError(f"The tokenizer's response_template is invalid: {first_line(error)}") from None
        return cls(tokenizer)

    def has_start_of_reply(self, ending: str) -> bool:
        """Returns whether the end of a prompt has the start anchor. The parser ignores all before the last anchor."""
        template = self.tokenizer.response_template
        anchors = template.get("start_anchor", [])
        literals = [anchors] if isinstance(anchors, str) else anchors
        pattern = template.get("start_anchor_pattern") or "|".join(map(re.escape, literals))
        try:
            matches = re.finditer(pattern, ending, re.DOTALL)
        except re.error:  # transformers also takes the syntax of the regex package.
            return False
        return any(match[0] and match.start() >= _UNSURE_CHARACTERS for match in matches)

    def split(self, text: str, prompt: str) -> SplitReply:
        """Splits a reply. Its calls are not parsed here, so that a malformed one cannot hide the reasoning."""
        fields = self._fields()
        fields.pop("tool_calls", None)
        if "content" not in fields:
            return SplitReply(text, None, text)
        try:
            message = self._parse(text, prompt, fields)
        except _PARSE_ERRORS:
            return SplitReply("", None, text)
        answer = message.get("content", "")
        # The parser strips code's indentation, and may put some of the prompt before a reply that has no markers.
        if not isinstance(answer, str) or answer.strip().endswith(text.strip()):
            return SplitReply(text, None, text)
        reasoning = first_value(message, REASONING_FIELDS)
        if isinstance(reasoning, list):
            reasoning = "\n\n".join(reasoning)
        calls_are_in_answer = not fields["content"].keys() & {"open", "open_pattern"}
        return SplitReply(answer, reasoning, answer if calls_are_in_answer else text.replace(reasoning or "", ""))

    def parse_calls(self, text: str) -> list[Call]:
        """A `ToolCallParser` for the syntax that the template declares."""
        try:
            message = self._parse(text, "", self._fields())
            found = message.get("tool_calls", [])
            return [call_from_json(call.get("function", call)) for call in found]
        except (*_PARSE_ERRORS, AttributeError) as error:
            return [Call(fault=f"the call cannot be parsed ({first_line(error)}).")]

    def backed_by(self, parse: ToolCallParser) -> ToolCallParser:
        """Returns a parser that prefers the declared syntax, and uses `parse` for the calls that it does not read.

        `parse` also decides whether a call is malformed, because transformers completes one that was cut off.
        """

        def parse_with_both(text: str) -> list[Call]:
            declared = self.parse_calls(text)
            known = parse(text)
            if len(declared) < len(known) or any(call.fault for call in [*declared, *known]):
                return known
            return declared

        return parse_with_both

    def _fields(self) -> dict[str, Any]:
        """Returns the template's fields. None is required, since a reply may be cut off anywhere."""
        fields = self.tokenizer.response_template["fields"]
        return {name: field | {"optional": True} for name, field in fields.items()}

    def _parse(self, text: str, prompt: str, fields: dict[str, Any]) -> dict[str, Any]:
        template = self.tokenizer.response_template | {"fields": fields}
        message: dict[str, Any] = self.tokenizer.parse_response(text, template, prefix=prompt)
        return message
