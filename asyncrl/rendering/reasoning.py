"""Separates a reply's reasoning from its answer, in each form that models use.

To support another pair of markers, add a `TaggedReasoning` to `_FORMATS`. A model gets the format whose marker is in
its chat template. Any model may also be prompted to use <think>, so that is always recognised.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from asyncrl.rendering import harmony

PROMPT_END_TOKENS = 32
"""How many of a prompt's last tokens are enough to show whether it has opened the reasoning."""


class SplitReply(NamedTuple):
    """A reply's text in its parts. If the reasoning is never closed, the answer is empty."""

    answer: str
    reasoning: str | None
    actions: str
    """The text in which to look for tool calls. It holds no reasoning, and in most formats it is the answer."""


@dataclass(frozen=True)
class TaggedReasoning:
    """Reasoning between two markers."""

    marker: str
    closing: str
    label: str = ""
    """A word that follows the opening marker."""
    newline_inside: str = "\n"
    space_after: str = ""
    may_be_quoted: bool = False
    """Whether an answer may mention the marker, which then opens reasoning only at the start of a line of prose."""

    @property
    def opening(self) -> str:
        return self.marker + self.label

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def begins(self, text: str) -> bool:
        return text.lstrip().startswith(self.marker)

    def split(self, text: str, prompt: str = "") -> SplitReply:
        blocks = []
        rest = text
        if self.is_opened_by(prompt) or self.begins(text) or self.closing in text:
            block, rest = self._take_block(text)
            blocks.append(block)
        answer = ""
        while (start := self._find_opening(rest)) is not None:
            answer += rest[:start]
            block, rest = self._take_block(rest[start:])
            blocks.append(block)
        answer += rest
        reasoning = "\n\n".join(filter(None, blocks)) if blocks else None
        return SplitReply(answer, reasoning, answer)

    def write(self, reasoning: str) -> str:
        """Returns the reasoning between its markers."""
        return f"{self.opening}{self.newline_inside}{reasoning}{self.newline_inside}{self.closing}{self.space_after}"

    def skip(self, prompt: str) -> str:
        """Returns the text that leads from the prompt straight to the answer."""
        return f"{self.newline_inside}{self.closing}{self.space_after}" if self.is_opened_by(prompt) else ""

    def _take_block(self, text: str) -> tuple[str, str]:
        """Returns the reasoning with which the text begins, and the text after it."""
        block, _, rest = text.partition(self.closing)
        block = block.strip()
        if block.startswith(self.marker):
            block = block.removeprefix(self.marker).removeprefix(self.label).strip()
        return block, re.sub(r"^\s*\n|^ (?! )", "", rest)  # This keeps the indentation of code.

    def _find_opening(self, text: str) -> int | None:
        line_start = "^" if self.may_be_quoted else ""
        for match in re.finditer(line_start + re.escape(self.marker), text, re.MULTILINE):
            is_quoted = self.may_be_quoted and text.count("```", 0, match.start()) % 2 == 1
            if not is_quoted:
                return match.start()
        return None


class ChannelReasoning:
    """gpt-oss's format. Only the final channel is the answer, and any other message but a call is reasoning."""

    marker = harmony.CHANNEL

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.endswith(f"{harmony.CHANNEL}analysis{harmony.MESSAGE}")

    def begins(self, text: str) -> bool:
        return harmony.begins_with_header(text)

    def split(self, text: str, prompt: str = "") -> SplitReply:
        _, _, last_message = prompt.rpartition("<|start|>")
        if harmony.CHANNEL in last_message and harmony.END_OF_MESSAGE not in last_message:
            text = last_message + text  # The prompt has written the first header.
        if harmony.CHANNEL not in text and harmony.MESSAGE not in text:
            return SplitReply(text, None, text)
        messages = harmony.parse_messages(text)
        answers = [message.body for message in messages if message.is_answer]
        calls = [message.source for message in messages if message.is_call]
        thoughts = [message.body.strip() for message in messages if not (message.is_answer or message.is_call)]
        reasoning = "\n\n".join(thoughts) if thoughts else None
        return SplitReply("\n\n".join(answers), reasoning, harmony.END_OF_MESSAGE.join(calls))

    def skip(self, prompt: str) -> str:
        """Returns the text that leads from the prompt straight to the answer."""
        header = f"{harmony.CHANNEL}final{harmony.MESSAGE}"
        if self.is_opened_by(prompt):
            return f"{harmony.END_OF_MESSAGE}<|start|>assistant{header}"
        return "" if prompt.endswith(header) else header


ReasoningFormat: TypeAlias = TaggedReasoning | ChannelReasoning

THINK = TaggedReasoning("<think>", "</think>", space_after="\n\n", may_be_quoted=True)
GEMMA = TaggedReasoning("<|channel>", "<channel|>", label="thought")
MISTRAL = TaggedReasoning("[THINK]", "[/THINK]", newline_inside="")
HARMONY = ChannelReasoning()
_FORMATS: tuple[ReasoningFormat, ...] = (HARMONY, GEMMA, MISTRAL, THINK)


def reasoning_format_of(tokenizer: Any) -> ReasoningFormat:
    """Returns the format that the chat template writes, or else the one that the vocabulary has markers for."""
    if not tokenizer.chat_template:
        return THINK
    in_template = [form for form in _FORMATS if form.marker in str(tokenizer.chat_template)]
    added_tokens = tokenizer.get_added_vocab()
    in_vocabulary = [form for form in _FORMATS if isinstance(form, TaggedReasoning) and form.marker in added_tokens]
    return [*in_template, *in_vocabulary, THINK][0]


def split_reply(text: str, prompt: str = "", form: ReasoningFormat | None = None) -> SplitReply:
    """Splits a reply. `prompt` is the text before it, or the end of that, which may have opened the reasoning.

    Where the model is not known, the format is the one that the prompt opens or that the reply begins with.
    """
    if form is None:
        form = next((form for form in _FORMATS if form.is_opened_by(prompt) or form.begins(text)), THINK)
    split = form.split(text, prompt)
    if form is THINK or split.reasoning:
        return split
    inner = THINK.split(split.answer, prompt)
    if inner.reasoning is None:
        return split
    return inner if split.actions == split.answer else inner._replace(actions=split.actions)
