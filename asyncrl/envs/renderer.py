"""Between messages and tokens, by the model's own chat template.

Sampled tokens never go back through text: a later turn is the history's tokens plus only the template's text that
follows a reply, which is found by rendering the conversation with a marker in the reply's place.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from asyncrl.errors import ProblemError
from asyncrl.types import Message, ModelInput, StopCondition

_MARKER = "ASYNCRL7REPLY7MARKER"
_OPEN, _CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Reply:
    text: str  # the answer: no reasoning, and no stop token or string
    reasoning: str = ""
    truncated: bool = False


def split_reasoning(text: str, is_open: bool = False) -> tuple[str, str | None]:
    """The answer, and any thinking before it. Thinking that never closes has given no answer."""
    if not (is_open or text.lstrip().startswith(_OPEN) or _CLOSE in text):
        return text, None
    reasoning, _, answer = text.partition(_CLOSE)
    answer = re.sub(r"^\s*\n|^ (?! )", "", answer)  # code keeps its indent
    return answer, reasoning.strip().removeprefix(_OPEN).strip()


class Renderer:
    """For a model with no template, a conversation is its messages' text with blank lines between."""

    def __init__(
        self,
        tokenizer: Any,
        template_args: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        stop: StopCondition = (),
    ) -> None:
        self.tokenizer = tokenizer
        self._template_args = dict(template_args or {})
        self._system_prompt = system_prompt
        question = {"role": "user", "content": "Hello."}
        self._opens_thinking = self._render([question]).rstrip().endswith(_OPEN)
        closing = self._encode(self._after_reply([question], [], generate=False).strip())[:1]
        self._turn_end = closing[0] if closing and closing[0] in tokenizer.added_tokens_decoder else None
        self._stop = [
            each for each in dict.fromkeys([self._turn_end, tokenizer.eos_token_id, *stop]) if each is not None
        ]

    def get_stop_sequences(self) -> list[str | int]:
        return list(self._stop)

    def build_generation_prompt(self, messages: Sequence[Message]) -> ModelInput:
        # A template writes its own opening tokens; plain text gets the tokenizer's.
        return ModelInput.from_ints(self._encode(self._render(messages), not self.tokenizer.chat_template))

    def continue_prompt(
        self, prompt: ModelInput, action: Sequence[int], history: Sequence[Message], messages: Sequence[Message]
    ) -> ModelInput:
        """The next turn's prompt: `prompt` (which rendered `history`), the reply as sampled, and then `messages`."""
        bridge = self._encode(self._after_reply(history, messages, generate=True))
        if action and action[-1] == self._turn_end and self._turn_end in bridge:
            bridge = bridge[bridge.index(self._turn_end) + 1 :]
        return ModelInput.from_ints([*prompt.to_ints(), *action, *bridge])

    def parse_response(self, tokens: Sequence[int]) -> tuple[Message, bool]:
        """The assistant's message, with any reasoning under `reasoning_content`, and whether it reached a stop."""
        ended = len(tokens) > 0 and tokens[-1] in self._stop
        text: str = self.tokenizer.decode(list(tokens[:-1] if ended else tokens), clean_up_tokenization_spaces=False)
        if found := [text.index(stop) for stop in self._stop if isinstance(stop, str) and stop in text]:
            text, ended = text[: min(found)], True
        answer, reasoning = split_reasoning(text, self._opens_thinking)
        thought = {} if reasoning is None else {"reasoning_content": reasoning}
        return {"role": "assistant", "content": answer, **thought}, ended

    def _after_reply(self, history: Sequence[Message], messages: Sequence[Message], generate: bool) -> str:
        text = self._render([*history, {"role": "assistant", "content": _MARKER}, *messages], generate)
        if _MARKER not in text:
            raise ProblemError("the model's chat template drops the assistant's replies. Mend the template.")
        return text.partition(_MARKER)[2]

    def _render(self, messages: Sequence[Message], generate: bool = True) -> str:
        if self._system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=generate, **self._template_args
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ProblemError(f"the model's chat template refuses these messages: {error}") from None
        return text

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return tokens
