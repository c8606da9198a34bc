"""Makes the prompt that a request's options call for, and reads the tokens that are sampled after it as a reply."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from asyncrl.gateway.chat import ApiError, ChatReply, ContextFull, ReplyCall, ReplyOptions, new_id
from asyncrl.model_input import continued
from asyncrl.rendering.arguments import with_declared_types
from asyncrl.rendering.renderer import Renderer
from asyncrl.rendering.tool_calls import Call
from asyncrl.types import Completion, ModelInput

_MAX_STOP_STRINGS = 16
_MAX_STOP_LENGTH = 200


@dataclass(frozen=True)
class ReplyPrompt:
    """The prompt for one reply: the rendered chat, and any tokens with which the reply is made to begin."""

    renderer: Renderer  # It offers the request's tools.
    options: ReplyOptions
    chat: ModelInput
    prefill: list[int]

    @classmethod
    def of(cls, renderer: Renderer, options: ReplyOptions, chat: ModelInput) -> "ReplyPrompt":
        """A required tool call is begun in the prompt, so the sampled tokens still follow the policy's distribution."""
        if len(options.stop) > _MAX_STOP_STRINGS or any(len(stop) > _MAX_STOP_LENGTH for stop in options.stop):
            raise ApiError(f"Send at most {_MAX_STOP_STRINGS} stop strings, of {_MAX_STOP_LENGTH} characters each.")
        names = [tool["function"]["name"] for tool in renderer.tools]
        text = options.prefill
        if options.tool_choice == "required":
            if not names or options.required_tool not in (None, *names):
                raise ApiError("tool_choice requires a tool that the request does not offer.")
            text = renderer.tool_format.start_of_call(options.required_tool)
        if not text:
            return cls(renderer, options, chat, [])
        if options.prefill or renderer.opens_reasoning(chat):
            text = renderer.skip_reasoning(chat) + text
        return cls(renderer, options, chat, renderer.encode_prefill(chat, text))

    @cached_property
    def tokens(self) -> ModelInput:
        return continued(self.chat, self.prefill) if self.prefill else self.chat

    @property
    def stop(self) -> list[str | int]:
        return [*self.renderer.get_stop_sequences(), *self.options.stop]

    def require_room(self, context: int) -> None:
        if self.tokens.length >= context:
            raise ContextFull(self.tokens.length, context)

    def read(self, completion: Completion) -> ChatReply:
        """Returns the reply. If one of its calls is malformed, it has none, and its text is all that was written."""
        split, _ = self.renderer.split_response([*self.prefill, *completion.tokens], self.chat)
        sampled_text = split.answer.removeprefix(self.options.prefill)
        stops = [stop for stop in self.options.stop if stop in sampled_text]
        stop_string = min(stops, key=sampled_text.index, default=None)
        text = sampled_text.partition(stop_string)[0] if stop_string else sampled_text
        calls = self._calls_in(split.actions)
        if calls:
            text = self.renderer.tool_format.reply_message(split, calls)["content"].removeprefix(self.options.prefill)
        return ChatReply(
            text=text,
            reasoning=split.reasoning or "",
            calls=tuple(ReplyCall(f"call_{new_id()}", call.name, call.arguments) for call in calls),
            is_truncated=completion.stop_reason == "length",
            stop_string=stop_string,
            prompt_tokens=self.tokens.length,
            completion_tokens=len(completion.tokens),
        )

    def _calls_in(self, text: str) -> Sequence[Call]:
        if not self.renderer.tools or self.options.tool_choice == "none":
            return []
        calls = self.renderer.tool_format.parse(text)
        if self.renderer.tool_format.has_untyped_arguments:
            calls = [with_declared_types(call, self.renderer.tools) for call in calls]
        if any(call.fault or not _is_strict_json(call) for call in calls):
            return []
        return calls if self.options.allows_parallel_calls else calls[:1]


def _is_strict_json(call: Call) -> bool:
    """Returns whether every client could read the call. Python's parser also takes NaN and lone surrogates."""
    try:
        json.dumps([call.name, call.arguments], allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError):
        return False
    return True
