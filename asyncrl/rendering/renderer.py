"""Converts between messages and tokens, with the model's own chat template.

Sampled tokens never go back through text. A later turn's prompt is the history's tokens, plus only the text that the
template writes after a reply. That text is found by rendering the conversation with a marker in the reply's place.
"""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from asyncrl.data.rows import REASONING_FIELDS
from asyncrl.images.chunks import shown
from asyncrl.images.messages import MARK, flattened, images_of, is_place
from asyncrl.models.control_tokens import ControlTokens
from asyncrl.models.image_reader import ImageReader
from asyncrl.rendering.reasoning import THINK_CLOSE, THINK_OPEN, split_reasoning
from asyncrl.rendering.template import IMAGE_MARKER, MARKED_REPLY, PROBE_QUESTION, ChatTemplate
from asyncrl.rendering.tool_format import ToolCallFormat
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import Message, ModelInput, StopCondition, TensorData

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
        self._system_prompt = system_prompt
        self._tools: Sequence[Message] = ()
        self._control_tokens = ControlTokens(tokenizer)
        self._template = ChatTemplate(tokenizer, dict(template_args or {}))
        if self.images.is_supported and not self._template.accepts([PROBE_QUESTION]):
            self._template = replace(self._template, needs_content_parts=True)
        self._probe_prompt = self.build_generation_prompt([PROBE_QUESTION])
        self._end_of_turn = self._find_end_of_turn()
        stops = dict.fromkeys([self._end_of_turn, tokenizer.eos_token_id, *stop])
        self._stops = [token_or_text for token_or_text in stops if token_or_text is not None]
        self._closing_tokens = self._find_closing_tokens()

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

    @cached_property
    def tool_format(self) -> ToolCallFormat:
        return ToolCallFormat.of(self._template)

    def with_tools(self, schemas: Sequence[Message]) -> Self:
        """Returns a renderer whose prompts offer these tools."""
        if not schemas:
            return self
        renderer = copy.copy(self)
        renderer.tool_format = self.tool_format  # The template is probed once, for all copies.
        renderer._tools = schemas
        return renderer

    def for_judging(self) -> "Renderer":
        """Returns a renderer without the system prompt and the stops, and with thinking off if the template allows."""
        return Renderer(self.tokenizer, {**self._template.arguments, "enable_thinking": False}, images=self.images)

    def get_stop_sequences(self) -> list[str | int]:
        """Returns the tokens and strings that end a reply."""
        return list(self._stops)

    def build_generation_prompt(self, messages: Sequence[Message]) -> ModelInput:
        """Returns the prompt from which the assistant's next reply is sampled."""
        text = self._render(messages)
        # A template writes its own opening tokens, whereas plain text gets the tokenizer's.
        tokens = self._control_tokens.encode(text, add_special_tokens=not self.tokenizer.chat_template)
        return ModelInput.from_ints(self._insert_images(tokens, messages))

    def continue_prompt(
        self, prompt: ModelInput, action: Sequence[int], history: Sequence[Message], messages: Sequence[Message]
    ) -> ModelInput:
        """Returns the next turn's prompt: `prompt`, which rendered `history`, the sampled `action`, and `messages`."""
        _, text = self._split_at_reply([*history, MARKED_REPLY, *messages])
        suffix = self._control_tokens.encode(text)
        if action and action[-1] in self._closing_tokens:
            # The model has closed its turn, so the template's closing token, first or second here, is dropped.
            for index, token in enumerate(suffix[:2]):
                if token in (action[-1], self._end_of_turn):
                    suffix = suffix[index + 1 :]
                    break
        return ModelInput.from_ints([*prompt.to_ints(), *action, *self._insert_images(suffix, messages)])

    def parse_response(self, tokens: Sequence[int], prompt: ModelInput | None = None) -> tuple[Message, bool]:
        """Returns the assistant's message, with any reasoning as `reasoning_content`, and whether it reached a stop."""
        has_stopped = len(tokens) > 0 and tokens[-1] in self._stops
        if has_stopped:
            tokens = tokens[:-1]
        text: str = self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
        if stop_positions := [text.index(stop) for stop in self._stops if isinstance(stop, str) and stop in text]:
            text = text[: min(stop_positions)]
            has_stopped = True
        answer, reasoning = split_reasoning(text, self.opens_thinking(prompt or self._probe_prompt))
        message: Message = {"role": "assistant", "content": answer}
        if reasoning is not None:
            message["reasoning_content"] = reasoning
        return message, has_stopped

    def opens_thinking(self, prompt: ModelInput) -> bool:
        """Returns whether the prompt ends with <think>. In DeepSeek-R1 it does, except after a tool's result."""
        ending: str = shown(prompt.to_ints()[-16:], self.tokenizer.decode)
        return ending.rstrip().endswith(THINK_OPEN)

    def build_supervised_example(
        self, messages: Sequence[Message], train_on_what: str = "last_assistant_message"
    ) -> tuple[ModelInput, Any]:
        """Returns a whole conversation, and a torch tensor with each token's weight, which is 1 if it is trained on."""
        messages = [flattened(message) for message in messages]
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if str(train_on_what) == "last_assistant_message":
            turns = turns[-1:]
        elif str(train_on_what) != "all_assistant_messages":
            raise UserError('train_on_what is "last_assistant_message" or "all_assistant_messages".')
        if not turns:
            raise ProblemError("no message is the assistant's.")
        [(tokens, weights)] = self.build_sft_sequences(messages, turns, whole=True)
        return ModelInput.from_ints(tokens), TensorData(weights, "float32").to_torch()

    def build_sft_sequences(
        self, messages: Sequence[Message], turns: Sequence[int], whole: bool = False
    ) -> list[tuple[list[int], list[int]]]:
        """Returns (tokens, mask) pairs that train on the assistant's messages at the indices `turns`.

        Each reply follows the prompt that the template gives it. Where the template rewrites the history, for example
        by dropping earlier reasoning, a new sequence begins. With `whole`, the history stays as it was first written,
        and there is one sequence.
        """
        sequences: list[tuple[list[int], list[int]]] = []
        prompt: list[int] = []
        reply: list[int] = []
        previous_turn = 0
        for turn in turns:
            if turn == 0:
                raise ProblemError("it begins with the assistant's message, which so has no prompt.")
            if whole and sequences:
                history = messages[:previous_turn]
                between = messages[previous_turn + 1 : turn]
                prompt = self.continue_prompt(ModelInput.from_ints(prompt), reply, history, between).to_ints()
            else:
                prompt = self.build_generation_prompt(messages[:turn]).to_ints()
            reply = self._encode_reply(messages[:turn], messages[turn])
            previous_turn = turn

            mask: list[int] = []
            if sequences:
                earlier_tokens, earlier_mask = sequences[-1]
                if prompt[: len(earlier_tokens)] == earlier_tokens:  # This turn extends the last sequence.
                    mask = earlier_mask
                    sequences.pop()
            mask += [0] * (len(prompt) - len(mask)) + [1] * len(reply)
            sequences.append((prompt + reply, mask))
        return sequences

    def _encode_reply(self, history: Sequence[Message], message: Message) -> list[int]:
        """Returns the tokens that the model should sample to give this reply.

        The template is not shown the reasoning, so it cannot strip it.
        """
        if message.get("images"):
            raise ProblemError("a reply holds an image, and the model writes only text.")
        reasoning, answer_message = _separate_reasoning(message)
        prompt = self._render(history)
        before, after = self._split_at_reply([*history, MARKED_REPLY], add_generation_prompt=False)
        rendered = self._render([*history, answer_message], add_generation_prompt=False)
        shared_prefix = os.path.commonprefix([before, rendered])  # noqa: RUF071 (they are not paths)
        text = rendered.removeprefix(shared_prefix)
        preamble = _reply_preamble(prompt, before, reasoning)
        if not text.endswith(after):  # This is a tool call, with a closing token of its own.
            return self._control_tokens.encode(preamble + text.rstrip())
        tokens = self._control_tokens.encode(preamble + text.removesuffix(after))
        end_token = self.tokenizer.eos_token_id if self._end_of_turn is None else self._end_of_turn
        if end_token is None:
            return tokens
        if end_token in tokens:
            raise ProblemError("a reply holds the template's own end token. Give the text without the template.")
        return [*tokens, end_token]

    def _find_end_of_turn(self) -> int | None:
        """Returns the added token that the template writes after a reply, if it writes one."""
        _, after = self._template.split_at_reply([PROBE_QUESTION, MARKED_REPLY], add_generation_prompt=False)
        tokens = self._control_tokens.encode(after.strip())
        if tokens and tokens[0] in self.tokenizer.added_tokens_decoder:
            return tokens[0]
        return None

    def _find_closing_tokens(self) -> set[int | None]:
        """Returns the stop tokens that close a turn in the template. Llama 3 has a second one, for tool calls."""
        added_tokens = self.tokenizer.added_tokens_decoder
        source = str(self.tokenizer.chat_template)
        closing_tokens = {self._end_of_turn}
        for stop in self._stops:
            if not isinstance(stop, str) and stop in added_tokens and added_tokens[stop].content in source:
                closing_tokens.add(stop)
        return closing_tokens

    def _insert_images(self, tokens: list[int], messages: Sequence[Message]) -> list[int]:
        """Replaces each placeholder that the template wrote by the tokens of the messages' next image."""
        sources = images_of([flattened(message) for message in messages])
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
        return self._template.render(messages, tools, add_generation_prompt)

    def _split_at_reply(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> tuple[str, str]:
        messages, tools = self._template_inputs(messages)
        return self._template.split_at_reply(messages, tools, add_generation_prompt)

    def _template_inputs(self, messages: Sequence[Message]) -> tuple[list[Message], Sequence[Message]]:
        """Returns the messages and the tools as the template is given them."""
        if self._system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        prepared = []
        for message in messages:
            message = _with_image_markers(flattened(message))
            prepared.append(self._escape_control_tokens(message))
        if self._tools or any(message["role"] == "tool" or message.get("tool_calls") for message in prepared):
            return self.tool_format.template_inputs(prepared, self._tools)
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
        return message | {"content": guard(message["content"], (THINK_OPEN, THINK_CLOSE))}


def _with_image_markers(message: Message) -> Message:
    """Returns the message with `IMAGE_MARKER` in place of each of its images."""
    if not message.get("images"):
        return message
    marked = {key: value for key, value in message.items() if key != "images"}
    marked["content"] = message["content"].replace(MARK, IMAGE_MARKER)
    return marked


def _separate_reasoning(message: Message) -> tuple[str, Message]:
    """Returns a reply's reasoning with its tags, whether it is inline or in a field, and the message without it."""
    content = message["content"]
    answer, _ = split_reasoning(content)
    reasoning = content.removesuffix(answer)
    given = [message[name] for name in REASONING_FIELDS if message.get(name)]
    if given:
        reasoning = f"{THINK_OPEN}\n{str(given[0]).strip()}\n{THINK_CLOSE}\n\n{reasoning}"
    answer_message = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    answer_message["content"] = answer
    return reasoning, answer_message


def _reply_preamble(prompt: str, before_answer: str, reasoning: str) -> str:
    """Returns what the model writes between the generation prompt and its answer.

    `before_answer` is the template's text up to the answer of a finished reply. It may go beyond the generation
    prompt, for example with an empty pair of thinking tags.
    """
    if prompt.rstrip().endswith(THINK_OPEN):
        return reasoning.lstrip().removeprefix(THINK_OPEN).lstrip("\n") or f"\n{THINK_CLOSE}\n\n"
    preamble = before_answer.removeprefix(prompt) if before_answer.startswith(prompt) else ""
    if not reasoning:
        return preamble
    if prompt.rstrip().endswith(THINK_CLOSE):
        raise ProblemError("it holds reasoning, and template_args switch thinking off. Remove one.")
    before_thinking, _, _ = preamble.partition(THINK_OPEN)
    return before_thinking + reasoning
