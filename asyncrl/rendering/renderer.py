"""Converts between messages and tokens, with the model's own chat template.

Sampled tokens never go back through text. A later turn's prompt is the history's tokens, plus only the text that the
template writes after a reply. That text is found by rendering the conversation with a marker in the reply's place.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from asyncrl.data.messages import with_thinking_parts_moved
from asyncrl.data.rows import REASONING_FIELDS
from asyncrl.images.chunks import shown
from asyncrl.images.messages import MARK, flattened, images_of, is_place
from asyncrl.model_input import continued, last_tokens
from asyncrl.models.control_tokens import ControlTokens
from asyncrl.models.image_reader import ImageReader
from asyncrl.rendering.end_tokens import EndTokens
from asyncrl.rendering.reasoning import (
    PROMPT_END_TOKENS,
    THINK,
    SplitReply,
    TaggedReasoning,
    reasoning_format_of,
    split_reply,
)
from asyncrl.rendering.response_template import ResponseTemplate
from asyncrl.rendering.sft_sequences import build_sft_sequences
from asyncrl.rendering.targets import TargetWriter, with_reasoning_fields
from asyncrl.rendering.template import IMAGE_MARKER, MARKED_REPLY, PROBE_QUESTION, ChatTemplate
from asyncrl.rendering.tool_format import ToolCallFormat
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import Message, ModelInput, StopCondition, TensorData, common_prefix

if TYPE_CHECKING:
    from asyncrl.models.files import ModelFiles


@dataclass(frozen=True)
class Reply:
    """A reply that the model sampled. `text` is the answer alone, with no reasoning and no stop token or string."""

    text: str
    reasoning: str = ""
    truncated: bool = False


class Renderer:
    """Converts between messages and tokens for one model.

    The content of a user's or a tool's message is always tokenized as text: it cannot spell a control token.
    """

    def __init__(
        self,
        tokenizer: Any,
        template_args: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        stop: StopCondition = (),
        history: str = "exact",
        images: ImageReader | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.history = history
        self.images = images or ImageReader(tokenizer.name_or_path)
        self.tools: Sequence[Message] = ()
        self.context: int | None = None
        """The model's context, if a `Conversation` need not tokenise what lies beyond it."""
        self.redact: Callable[[str], str] = str
        """Removes secrets from a message's text before the model sees it."""
        self._system_prompt = system_prompt
        self._reasoning_format = reasoning_format_of(tokenizer)
        self._response_template = ResponseTemplate.of(tokenizer)
        self._control_tokens = ControlTokens(tokenizer)
        self.template = ChatTemplate(tokenizer, dict(template_args or {}))
        if self.images.is_supported and not self.template.accepts([PROBE_QUESTION]):
            self.template = replace(self.template, needs_content_parts=True)
        self.tool_format = ToolCallFormat.of(self.template)
        self._probe_prompt = self.build_generation_prompt([PROBE_QUESTION])
        self._end_tokens = EndTokens.of(self.template, self.tool_format, stop)
        stops = dict.fromkeys([self._end_tokens.answer, tokenizer.eos_token_id, *stop, *self._end_tokens.others])
        self._stops = [token_or_text for token_or_text in stops if token_or_text is not None]

    @classmethod
    def of(
        cls,
        files: "ModelFiles",
        template_args: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        stop: StopCondition = (),
        history: str = "exact",
    ) -> Self:
        """Returns the renderer for a model. It also stops at the end tokens that the model's files name."""
        stop = [*sorted(files.end_tokens), *stop]
        return cls(files.tokenizer, template_args, system_prompt, stop, history, files.images)

    def with_tools(self, schemas: Sequence[Message]) -> Self:
        """Returns a renderer whose prompts offer these tools."""
        if not schemas:
            return self
        renderer = copy.copy(self)
        renderer.tools = schemas
        return renderer

    def for_judging(self) -> "Renderer":
        """Returns a renderer without the system prompt and the stops, and with thinking off if the template allows."""
        return Renderer(self.tokenizer, {**self.template.arguments, "enable_thinking": False}, images=self.images)

    def without_template(self) -> "Renderer":
        """Returns a renderer whose prompt is a message's text as it is, for the model to continue."""
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = None
        tokenizer.response_template = None
        renderer = Renderer(tokenizer, stop=self._stops, history=self.history, images=self.images)
        renderer.context = self.context
        renderer.redact = self.redact
        return renderer

    def with_system_prompt(self, messages: Sequence[Message]) -> list[Message]:
        """Puts the environment's system prompt first, unless the messages begin with their own."""
        if self._system_prompt is not None and messages[0]["role"] != "system":
            return [{"role": "system", "content": self._system_prompt}, *messages]
        return list(messages)

    def get_stop_sequences(self) -> list[str | int]:
        """Returns the tokens and strings that end a reply."""
        return list(self._stops)

    def build_generation_prompt(self, messages: Sequence[Message]) -> ModelInput:
        """Returns the prompt from which the assistant's next reply is sampled."""
        return self.prompt_within(messages, None)

    def prompt_within(self, messages: Sequence[Message], limit: int | None) -> ModelInput:
        """Returns the generation prompt. Of one that has more than `limit` tokens, it may return only such a start."""
        text = self._render(messages)
        # A template writes its own opening tokens, whereas plain text gets the tokenizer's.
        tokens = self._control_tokens.encode(
            text, not self.tokenizer.chat_template, self._unless_images(limit, messages)
        )
        return ModelInput.from_ints(self._insert_images(tokens, messages))

    def encode_text(self, text: str) -> list[int]:
        """Returns the tokens of a piece of a message. What looks like a control token stays text."""
        return self._control_tokens.encode(self._control_tokens.guard(self.redact(text)))

    def tokens_after_user_message(self) -> list[int]:
        """Returns the tokens with which a generation prompt goes on after the text of its last user message."""
        prompts = [self.build_generation_prompt([{"role": "user", "content": text}]).to_ints() for text in ("a", "7")]
        shared = common_prefix(prompts[0][::-1], prompts[1][::-1])
        return prompts[0][len(prompts[0]) - shared :]

    def encode_prefill(self, prompt: ModelInput, text: str) -> list[int]:
        """Returns the tokens with which a reply to `prompt` begins, without a marker that the prompt has written."""
        if self.opens_reasoning(prompt):
            text = re.sub(rf"^\s*{THINK.opening}\n?", "", text)
        return self._control_tokens.encode(text)

    def continue_prompt(
        self, prompt: ModelInput, action: Sequence[int], history: Sequence[Message], messages: Sequence[Message]
    ) -> ModelInput:
        """Returns the next turn's prompt: `prompt`, which rendered `history`, the sampled `action`, and `messages`."""
        return self.continue_with_text(prompt, action, self.text_after_reply(history, messages), messages)

    def text_after_reply(self, history: Sequence[Message], messages: Sequence[Message]) -> str:
        """Returns what the template writes from the end of a reply to `history`, over `messages`, to the next reply."""
        _, text = self.template.split_at_reply(*self._template_inputs([*history, MARKED_REPLY, *messages]))
        return text

    def continue_with_text(
        self,
        prompt: ModelInput,
        action: Sequence[int],
        text: str,
        messages: Sequence[Message],
        limit: int | None = None,
    ) -> ModelInput:
        """Does what `continue_prompt` does, given the result of `text_after_reply`. See `prompt_within` for `limit`."""
        suffix = self._control_tokens.encode(text, limit=self._unless_images(limit, messages))
        if messages and messages[0]["role"] == "tool" and self.tool_format.needs_calls:
            suffix = self._end_tokens.from_end_of_call(suffix)  # The marker was inside a call.
        suffix = self._end_tokens.without_second_ending(action, suffix)
        return continued(prompt, [*action, *self._insert_images(suffix, messages)])

    def parse_response(self, tokens: Sequence[int], prompt: ModelInput | None = None) -> tuple[Message, bool]:
        """Returns the assistant's message, with any reasoning as `reasoning_content`, and whether it reached a stop.

        Calls are given as `tool_calls` if this renderer offers tools, or if the model writes them outside its answer.
        If one is malformed, the message has `tool_call_errors` instead.
        """
        split, has_stopped = self.split_response(tokens, prompt)
        calls = self.tool_format.parse(split.actions) if self.tools or split.actions != split.answer else []
        if errors := [call.fault for call in calls if call.fault]:
            return self.tool_format.reply_message(split, []) | {"tool_call_errors": errors}, has_stopped
        return self.tool_format.reply_message(split, calls), has_stopped

    def split_response(self, tokens: Sequence[int], prompt: ModelInput | None = None) -> tuple[SplitReply, bool]:
        """Returns a sampled reply's text in its parts, and whether it reached a stop."""
        has_stopped = len(tokens) > 0 and tokens[-1] in self._stops
        if has_stopped:
            tokens = tokens[:-1]
        text: str = self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
        if stop_positions := [text.index(stop) for stop in self._stops if isinstance(stop, str) and stop in text]:
            text = text[: min(stop_positions)]
            has_stopped = True
        prompt = prompt or self._probe_prompt
        split = split_reply(text, self._end_of(prompt), self._reasoning_format)
        # Markers that we know come first: many response templates take reasoning that was cut off for the answer.
        if self._response_template and split.reasoning is None and split.answer == text:
            split = self._response_template.split(text, self._last_message_of(prompt, self._response_template))
        return split, has_stopped

    def opens_reasoning(self, prompt: ModelInput) -> bool:
        """Returns whether the prompt ends inside reasoning, so that a reply has to close it before it answers."""
        ending = self._end_of(prompt)
        return self._reasoning_format.is_opened_by(ending) or THINK.is_opened_by(ending)

    def skip_reasoning(self, prompt: ModelInput) -> str:
        """Returns the text to put after the prompt so that the model's next token begins its answer."""
        ending = self._end_of(prompt)
        return self._reasoning_format.skip(ending) or THINK.skip(ending)

    def with_open_reasoning_marked(self, history: Sequence[Message], cut_reply: Message) -> Message:
        """Returns a reply that was cut off, with an opening marker if it ends in reasoning that the prompt began."""
        form = self._reasoning_format
        text = cut_reply["content"]
        is_split_already = any(cut_reply.get(name) for name in REASONING_FIELDS)
        if not history or not isinstance(form, TaggedReasoning) or is_split_already:
            return cut_reply
        if form.split(text).reasoning is not None or not form.is_opened_by(self._render(history)):
            return cut_reply
        return cut_reply | {"content": form.opening + text}

    def _unless_images(self, limit: int | None, messages: Sequence[Message]) -> int | None:
        """Returns the limit, unless a text that is cut short could lose the place of one of its images."""
        return None if self.images.is_supported and images_of(messages) else limit

    def _end_of(self, prompt: ModelInput, length: int = PROMPT_END_TOKENS) -> str:
        return shown(last_tokens(prompt, length), self.tokenizer.decode)

    def _last_message_of(self, prompt: ModelInput, response_template: ResponseTemplate) -> str:
        """Returns enough of the prompt's end to hold all that the response template reads."""
        length = PROMPT_END_TOKENS
        while True:
            ending = self._end_of(prompt, length)
            if length >= prompt.length or response_template.has_start_of_reply(ending):
                return ending
            length *= 4

    def build_supervised_example(
        self, messages: Sequence[Message], train_on_what: str = "last_assistant_message"
    ) -> tuple[ModelInput, Any]:
        """Returns a whole conversation, and a torch tensor with each token's weight, which is 1 if it is trained on."""
        messages = [flattened(with_thinking_parts_moved(message)) for message in messages]
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if str(train_on_what) == "last_assistant_message":
            turns = turns[-1:]
        elif str(train_on_what) != "all_assistant_messages":
            raise UserError('train_on_what is "last_assistant_message" or "all_assistant_messages".')
        if not turns:
            raise ProblemError("no message is the assistant's.")
        [(tokens, weights)] = build_sft_sequences(self, messages, turns, whole=True)
        return ModelInput.from_ints(tokens), TensorData(weights, "float32").to_torch()

    def encode_reply(self, history: Sequence[Message], message: Message) -> list[int]:
        """Returns the tokens that the model should sample to give this reply."""
        if message.get("images"):
            raise ProblemError("a reply holds an image, and the model writes only text.")
        writer = TargetWriter(self._render, self._reasoning_format, self.tool_format)
        target = writer.write(history, message)
        tokens = self._control_tokens.encode(target.text)
        if target.has_own_ending and tokens and tokens[-1] in self._stops:
            return tokens
        end_token = self._end_tokens.call if target.is_call else self._end_tokens.answer
        if end_token is None:
            end_token = self.tokenizer.eos_token_id
        if end_token is None:
            return tokens
        if end_token in tokens:
            raise ProblemError("a reply holds the template's own end token. Give the text without the template.")
        return [*tokens, end_token]

    def _insert_images(self, tokens: list[int], messages: Sequence[Message]) -> list[int]:
        """Replaces each placeholder that the template wrote by the tokens of the messages' next image."""
        sources = images_of([flattened(with_thinking_parts_moved(message)) for message in messages])
        if not sources:
            return tokens
        if any(map(is_place, sources)):
            raise ProblemError('a message has an image part that names no image, and the row has no "images".')
        images = [self.images.measured(source) for source in sources]
        placeholder = self.images.placeholder
        places = tokens.count(placeholder)
        if places != len(images):
            raise ProblemError(f"the model's chat template wrote {places} places for {len(images)} images.")
        remaining_images = iter(images)
        expanded: list[int] = []
        for token in tokens:
            if token == placeholder:
                expanded += next(remaining_images).as_tokens()
            else:
                expanded.append(token)
        return expanded

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        messages, tools = self._template_inputs(messages)
        return self.template.render(messages, tools, add_generation_prompt)

    def _template_inputs(self, messages: Sequence[Message]) -> tuple[list[Message], Sequence[Message]]:
        """Returns the messages and the tools as the template is given them."""
        prepared = []
        for message in self.with_system_prompt(messages):
            message = _with_image_markers(flattened(with_thinking_parts_moved(message)))
            if message["role"] == "assistant":
                message = with_reasoning_fields(message, self._reasoning_format)
            elif isinstance(message.get("content"), str):
                message = message | {"content": self.redact(message["content"])}
            prepared.append(self._escape_control_tokens(message))
        if self.tools or any(message["role"] == "tool" or message.get("tool_calls") for message in prepared):
            return self.tool_format.template_inputs(prepared, self.tools)
        return prepared, ()

    def _escape_control_tokens(self, message: Message) -> Message:
        """Keeps a user's or a tool's text from being tokenized as control tokens.

        A user may name the thinking tags. With no template, the prompt has to write every control token itself.
        """
        guard = self._control_tokens.guard
        if message["role"] == "tool":
            return message | {key: guard(message[key]) for key in ("name", "content") if key in message}
        if message["role"] in ("system", "assistant") or not self.tokenizer.chat_template:
            return message
        return message | {"content": guard(message["content"], (THINK.opening, THINK.closing))}


def _with_image_markers(message: Message) -> Message:
    """Returns the message with `IMAGE_MARKER` in place of each of its images."""
    if not message.get("images"):
        return message
    marked = {key: value for key, value in message.items() if key != "images"}
    marked["content"] = message["content"].replace(MARK, IMAGE_MARKER)
    return marked
