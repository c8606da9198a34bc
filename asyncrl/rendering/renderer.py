"""Between messages and tokens, by the model's own chat template.

Sampled tokens never go back through text: a later turn is the history's tokens plus only the template's text that
follows a reply, which is found by rendering the conversation with a marker in the reply's place.
"""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from asyncrl.images.chunks import shown
from asyncrl.images.messages import MARK, flattened, images_of, is_place
from asyncrl.models.control_tokens import ControlTokens
from asyncrl.models.image_reader import ImageReader
from asyncrl.rendering.reasoning import CLOSE, OPEN, split_reasoning
from asyncrl.rendering.template import ANY_REPLY, IMAGE, QUESTION, Template
from asyncrl.rendering.tool_format import ToolCallFormat
from asyncrl.runtime.errors import ProblemError, UserError
from asyncrl.types import Message, ModelInput, StopCondition, TensorData

if TYPE_CHECKING:
    from asyncrl.models.files import ModelFiles

_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


@dataclass(frozen=True)
class Reply:
    text: str  # the answer: no reasoning, and no stop token or string
    reasoning: str = ""
    truncated: bool = False


class Renderer:
    """What a user's or a tool's message says is only ever text: it cannot spell the template's own tokens."""

    def __init__(
        self,
        tokenizer: Any,
        template_args: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        stop: StopCondition = (),
        history: str = "exact",
        images: ImageReader | None = None,
    ) -> None:
        self.tokenizer, self.history, self.images = tokenizer, history, images or ImageReader(tokenizer.name_or_path)
        self._template, self._controls = Template(tokenizer, dict(template_args or {})), ControlTokens(tokenizer)
        if self.images.sees and not self._template.accepts([QUESTION]):
            self._template = replace(self._template, wants_parts=True)
        self._system_prompt = system_prompt
        self._tools: Sequence[Message] = ()
        self._usual_prompt = self.build_generation_prompt([QUESTION])
        closing = self._controls.encode(self._template.around_reply([QUESTION, ANY_REPLY], generate=False)[1].strip())
        added, source = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
        self._turn_end = closing[0] if closing and closing[0] in added else None
        self._stop = [
            each for each in dict.fromkeys([self._turn_end, tokenizer.eos_token_id, *stop]) if each is not None
        ]
        # Llama 3 ends a tool call with another token than a turn.
        self._closers = {self._turn_end, *(id for id in self._stop if id in added and added[id].content in source)}

    @classmethod
    def of(
        cls,
        files: "ModelFiles",
        template_args: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        stop: StopCondition = (),
        history: str = "exact",
    ) -> Self:
        stop = [*sorted(files.end_tokens), *stop]
        return cls(files.tokenizer, template_args, system_prompt, stop, history, files.images)

    @cached_property
    def dialect(self) -> ToolCallFormat:
        return ToolCallFormat.of(self._template)

    def with_tools(self, schemas: Sequence[Message]) -> Self:
        if not schemas:
            return self
        dialect, other = self.dialect, copy.copy(self)
        other.dialect, other._tools = dialect, schemas
        return other

    def for_judging(self) -> "Renderer":
        """Without the environment's own prompt and stops, and with no thinking where the template can do without."""
        return Renderer(self.tokenizer, {**self._template.arguments, "enable_thinking": False}, images=self.images)

    def get_stop_sequences(self) -> list[str | int]:
        return list(self._stop)

    def build_generation_prompt(self, messages: Sequence[Message]) -> ModelInput:
        # A template writes its own opening tokens; plain text gets the tokenizer's.
        text = self._template.render(*self._arranged(messages))
        return ModelInput.from_ints(
            self._filled(self._controls.encode(text, not self.tokenizer.chat_template), messages)
        )

    def continue_prompt(
        self, prompt: ModelInput, action: Sequence[int], history: Sequence[Message], messages: Sequence[Message]
    ) -> ModelInput:
        """The next turn's prompt: `prompt` (which rendered `history`), the reply as sampled, and then `messages`."""
        _, text = self._template.around_reply(*self._arranged([*history, ANY_REPLY, *messages]))
        bridge = self._controls.encode(text)
        if action and action[-1] in self._closers:  # which must not be written twice
            closed = [place for place, token in enumerate(bridge[:2], 1) if token in (action[-1], self._turn_end)]
            bridge = bridge[min(closed, default=0) :]
        return ModelInput.from_ints([*prompt.to_ints(), *action, *self._filled(bridge, messages)])

    def build_supervised_example(
        self, messages: Sequence[Message], train_on_what: str = "last_assistant_message"
    ) -> tuple[ModelInput, Any]:
        """A whole conversation, and a torch tensor with a weight for each token: 1 where it is trained on."""
        messages = list(map(flattened, messages))
        turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        if (kind := str(train_on_what)) not in ("last_assistant_message", "all_assistant_messages"):
            raise UserError('train_on_what is "last_assistant_message" or "all_assistant_messages".')
        if not turns:
            raise ProblemError("no message is the assistant's.")
        ((tokens, weights),) = self.build_sft_sequences(
            messages, turns[-1:] if kind.startswith("last") else turns, whole=True
        )
        return ModelInput.from_ints(tokens), TensorData(weights, "float32").to_torch()

    def build_sft_sequences(
        self, messages: Sequence[Message], turns: Sequence[int], whole: bool = False
    ) -> list[tuple[list[int], list[int]]]:
        """Sequences in which the messages at `turns` are replies, each with a mask of those replies' tokens.

        A reply follows the prompt that the template gives it. Where that rewrites the history, as by dropping earlier
        reasoning, a new sequence begins. With `whole` the history stays as it was written, in one sequence.
        """
        found: list[tuple[list[int], list[int]]] = []
        reply, last = list[int](), 0
        for turn in turns:
            if turn == 0:
                raise ProblemError("it begins with the assistant's message, which so has no prompt.")
            tokens, mask = found[-1] if found else ([], [])
            if whole and found:
                before = ModelInput.from_ints(tokens[: -len(reply)])
                prompt = self.continue_prompt(before, reply, messages[:last], messages[last + 1 : turn]).to_ints()
            else:
                prompt = self.build_generation_prompt(messages[:turn]).to_ints()
            if not found or prompt[: len(tokens)] != tokens:
                tokens, mask = [], []
                found.append((tokens, mask))
            reply, last = self._written(messages[:turn], messages[turn]), turn
            mask += [0] * (len(prompt) - len(tokens)) + [1] * len(reply)
            tokens[:] = prompt + reply
        return found

    def parse_response(self, tokens: Sequence[int], prompt: ModelInput | None = None) -> tuple[Message, bool]:
        """The assistant's message, with any reasoning under `reasoning_content`, and whether it reached a stop."""
        ended = len(tokens) > 0 and tokens[-1] in self._stop
        text: str = self.tokenizer.decode(list(tokens[:-1] if ended else tokens), clean_up_tokenization_spaces=False)
        if found := [text.index(stop) for stop in self._stop if isinstance(stop, str) and stop in text]:
            text, ended = text[: min(found)], True
        answer, reasoning = split_reasoning(text, self.opens_thinking(prompt or self._usual_prompt))
        thought = {} if reasoning is None else {"reasoning_content": reasoning}
        return {"role": "assistant", "content": answer, **thought}, ended

    def opens_thinking(self, prompt: ModelInput) -> bool:
        """It may differ from turn to turn: DeepSeek-R1's template opens none after a tool's result."""
        return bool(shown(prompt.to_ints()[-16:], self.tokenizer.decode).rstrip().endswith(OPEN))

    def _filled(self, tokens: list[int], messages: Sequence[Message]) -> list[int]:
        """With the messages' images in the places that the template wrote for them."""
        if not (sources := images_of(list(map(flattened, messages)))):
            return tokens
        if any(map(is_place, sources)):
            raise ProblemError('a message has an image part that names no image, and the row has no "images".')
        images = [self.images.measured(source) for source in sources]
        if (places := tokens.count(placeholder := self.images.placeholder)) != len(images):
            raise ProblemError(f"the model's chat template wrote {places} places for {len(images)} images.")
        left = iter(images)
        return [each for token in tokens for each in (next(left).as_tokens() if token == placeholder else [token])]

    def _written(self, history: Sequence[Message], message: Message) -> list[int]:
        """A reply as the model should sample it. The template is not shown the reasoning, so it cannot strip it."""
        if message.get("images"):
            raise ProblemError("a reply holds an image, and the model writes only text.")
        answer, _ = split_reasoning(content := message["content"])
        thought = content[: len(content) - len(answer)]
        if reasoning := next(filter(None, map(message.get, _REASONING_FIELDS)), None):
            thought = f"{OPEN}\n{str(reasoning).strip()}\n{CLOSE}\n\n{thought}"
        plain = {key: value for key, value in message.items() if key not in _REASONING_FIELDS} | {"content": answer}
        prompt = self._template.render(*self._arranged(history))
        before, after = self._template.around_reply(*self._arranged([*history, ANY_REPLY]), generate=False)
        text = self._template.render(*self._arranged([*history, plain]), generate=False)
        body = text[len(os.path.commonprefix([before, text])) :]  # noqa: RUF071 (they are no paths)
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if prompt.rstrip().endswith(OPEN):
            lead = thought.lstrip().removeprefix(OPEN).lstrip("\n") or f"\n{CLOSE}\n\n"
        elif thought and prompt.rstrip().endswith(CLOSE):
            raise ProblemError("it holds reasoning, and template_args switch thinking off. Remove one.")
        elif thought:
            lead = lead.partition(OPEN)[0] + thought
        if not body.endswith(after):  # a tool call, with a closing token of its own
            return self._controls.encode(lead + body.rstrip())
        closer = self.tokenizer.eos_token_id if self._turn_end is None else self._turn_end
        if closer in (tokens := self._controls.encode(lead + body.removesuffix(after))):
            raise ProblemError("a reply holds the template's own end token. Give the text without the template.")
        return [*tokens, *[closer] * (closer is not None)]

    def _arranged(self, messages: Sequence[Message]) -> tuple[list[Message], Sequence[Message]]:
        if self._system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        guarded = [self._guarded(_marked(flattened(message))) for message in messages]
        if self._tools or any(message["role"] == "tool" or message.get("tool_calls") for message in guarded):
            return self.dialect.arrange(guarded, self._tools)
        return guarded, ()

    def _guarded(self, message: Message) -> Message:
        """A prompt may name the thinking tags. With no template, it has to write every such token itself."""
        if message["role"] == "tool":
            return message | {key: self._controls.guard(message[key]) for key in message.keys() & {"name", "content"}}
        if message["role"] in ("system", "assistant") or not self.tokenizer.chat_template:
            return message
        return message | {"content": self._controls.guard(message["content"], (OPEN, CLOSE))}


def _marked(message: Message) -> Message:
    """With its images' places under a mark that no text can spell."""
    if not message.get("images"):
        return message
    return {key: value for key, value in message.items() if key != "images"} | {
        "content": message["content"].replace(MARK, IMAGE)
    }
