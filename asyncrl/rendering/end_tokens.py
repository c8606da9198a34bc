"""The tokens with which a model ends a reply, found by having its chat template write some."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from asyncrl.rendering import harmony
from asyncrl.rendering.reasoning import HARMONY, reasoning_format_of
from asyncrl.rendering.template import MARKED_REPLY, PROBE_QUESTION, ChatTemplate
from asyncrl.rendering.tool_format import MARKED_CALL, PROBE_RESULT, ToolCallFormat
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, StopCondition


@dataclass(frozen=True)
class EndTokens:
    """How a model ends a reply.

    Most close it with one token. gpt-oss and Gemma 4 have another for a call. GLM closes nothing, and instead writes
    the role of whoever speaks next: <|user|> after an answer, and <|observation|> after a call.
    """

    answer: int | None
    call: int | None
    others: tuple[int, ...]
    """The tokens besides `answer` at which sampling must stop."""
    sampled_closers: frozenset[int | None]
    """The tokens with which the model may close its turn. Llama 3 has a second one, for calls."""
    template_closers: frozenset[int | None]
    """The tokens with which the template closes a reply, and which are left out if the model has closed it."""

    @classmethod
    def of(cls, template: ChatTemplate, tool_format: ToolCallFormat, stop: StopCondition) -> Self:
        """Finds the end tokens. `stop` has those that the model's files or the user name."""
        tokenizer = template.tokenizer
        _, after_last = template.split_at_reply([PROBE_QUESTION, MARKED_REPLY], add_generation_prompt=False)
        before_question = _text_after(template, tool_format, [MARKED_REPLY, PROBE_QUESTION])
        ends_with_next_role = not after_last and _first_added_token(template, before_question) is not None
        answer = _first_added_token(template, before_question if ends_with_next_role else after_last.strip())
        call = _find_end_of_call(template, tool_format, answer, ends_with_next_role)

        template_closers = set() if ends_with_next_role else {answer}
        others = [call]
        if reasoning_format_of(tokenizer) is HARMONY:  # In the history <|end|> closes a reply, but it is no stop.
            template_closers.add(_first_added_token(template, harmony.END_OF_MESSAGE))
        elif answer is not None:  # Olmo 3 closes the last reply with one token, and earlier ones with another.
            others.append(_first_added_token(template, before_question))

        added_tokens = tokenizer.added_tokens_decoder
        source = str(tokenizer.chat_template)
        sampled_closers = {answer, *others}
        for token in (tokenizer.eos_token_id, *stop):
            if isinstance(token, int) and token in added_tokens and added_tokens[token].content in source:
                sampled_closers.add(token)
        stops = tuple(token for token in others if token is not None)
        return cls(answer, call, stops, frozenset(sampled_closers), frozenset(template_closers))

    def from_end_of_call(self, tokens: list[int]) -> list[int]:
        """Returns the template's tokens from the one that ends a call."""
        if self.call is None or self.call not in tokens:
            raise ProblemError("the model's chat template writes no token between a tool call and its result.")
        return tokens[tokens.index(self.call) :]

    def without_second_ending(self, action: Sequence[int], suffix: list[int]) -> list[int]:
        """Drops the template's end token, which is first or second in `suffix`, if the sampled `action` has its own."""
        if action and action[-1] in self.sampled_closers:
            for index, token in enumerate(suffix[:2]):
                if token == action[-1] or token in self.template_closers:
                    return suffix[index + 1 :]
        return suffix


def _find_end_of_call(
    template: ChatTemplate, tool_format: ToolCallFormat, end_of_answer: int | None, ends_with_next_role: bool
) -> int | None:
    if tool_format.result_role == "user":
        return end_of_answer
    rest_of_call = _text_after(template, tool_format, [MARKED_CALL]).rstrip()
    if ends_with_next_role:
        with_result = _text_after(template, tool_format, [MARKED_CALL, PROBE_RESULT])
        next_role = _first_added_token(template, with_result.removeprefix(rest_of_call).lstrip())
        return end_of_answer if next_role is None else next_role
    tokens: list[int] = template.tokenizer.encode(rest_of_call, add_special_tokens=False)
    # DeepSeek-R1's template leaves a lone call unclosed, so a missing end token alone shows nothing.
    has_own_end = tool_format.needs_calls and end_of_answer not in tokens
    if has_own_end and tokens and tokens[-1] in template.tokenizer.added_tokens_decoder:
        return tokens[-1]
    return end_of_answer


def _text_after(template: ChatTemplate, tool_format: ToolCallFormat, messages: list[Message]) -> str:
    """Returns the text after the marker in a chat of a question and these messages, or "" if the template refuses."""
    try:
        adapted, _ = tool_format.template_inputs([PROBE_QUESTION, *messages], ())
        _, after = template.split_at_reply(adapted, add_generation_prompt=False)
    except ProblemError:
        return ""
    return after


def _first_added_token(template: ChatTemplate, text: str) -> int | None:
    """Returns the text's first token, if that is one of the tokenizer's added tokens and not white space."""
    tokens: list[int] = template.tokenizer.encode(text, add_special_tokens=False)
    if tokens and not text[0].isspace() and tokens[0] in template.tokenizer.added_tokens_decoder:
        return tokens[0]
    return None
