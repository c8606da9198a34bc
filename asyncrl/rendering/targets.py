"""Writes the text that a model should sample to give a reply from the data, with its reasoning and its calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncrl.data.rows import REASONING_FIELDS
from asyncrl.rendering.reasoning import HARMONY, THINK, ReasoningFormat, TaggedReasoning, split_reply
from asyncrl.rendering.template import MARKED_REPLY, PROBE_QUESTION, split_at_marker, without_shared_start
from asyncrl.rendering.tool_format import ToolCallFormat
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message


class Target(NamedTuple):
    """The text of a reply, without the ending that the template gives an answer."""

    text: str
    is_call: bool
    has_own_ending: bool = False
    """Whether the template ends it otherwise than an answer, so that the text may include its end token."""


def with_reasoning_fields(message: Message, form: ReasoningFormat) -> Message:
    """Returns an assistant's message with its reasoning under every name by which a template may look for it.

    Reasoning that the content has in the model's own tags stays there. In another family's form, it is moved.
    """
    content = message.get("content") or ""
    thoughts = [str(message[name]) for name in REASONING_FIELDS if message.get(name)][:1]
    if form is HARMONY or not (form is THINK or form.begins(content)):
        split = split_reply(content)
        content = split.answer
        thoughts += filter(None, [split.reasoning])
    if form is HARMONY and message.get("tool_calls") and content:  # Its template has no other place for such text.
        thoughts.append(content)
        content = ""
    # Some templates take a field's mere presence to mean that it holds something.
    unset = [name for name in ("thinking", "tool_calls") if not message.get(name)]
    kept = {name: value for name, value in message.items() if name not in unset}
    fields = dict.fromkeys(REASONING_FIELDS, "\n\n".join(thoughts)) if thoughts else {}
    return kept | fields | {"content": content}


@dataclass(frozen=True)
class TargetWriter:
    """Writes a reply as the chat template does, and adds the reasoning itself if the template would drop it."""

    render: Callable[[Sequence[Message], bool], str]
    """Renders messages, with or without the generation prompt."""
    form: ReasoningFormat
    tool_format: ToolCallFormat

    def write(self, history: Sequence[Message], message: Message) -> Target:
        """Returns the text that follows the generation prompt for `history`."""
        if self.form is HARMONY:
            if HARMONY.begins(message["content"]) and not message.get("tool_calls"):
                is_call = bool(self.tool_format.parse(message["content"]))
                return Target(message["content"], is_call)
            history = [PROBE_QUESTION]  # An answer makes its template drop the reasoning of the calls before it.
        message = with_reasoning_fields(message, self.form)
        before, after = split_at_marker(self.render([*history, MARKED_REPLY], False))
        text = self._text(history, message, before)

        tool_calls = message.get("tool_calls", [])
        if len(tool_calls) > 1 and text == self._text(history, message | {"tool_calls": tool_calls[:1]}, before):
            raise ProblemError("the model's chat template writes only one of a reply's tool_calls. Split the reply.")
        is_call = bool(tool_calls or self.tool_format.parse(self.form.split(text).actions))
        if text.endswith(after):
            return Target(text.removesuffix(after), is_call)
        return Target(text.rstrip(), is_call, has_own_ending=True)

    def _text(self, history: Sequence[Message], message: Message, before_answer: str) -> str:
        """Returns the reply with the template's ending. `before_answer` is the template's text up to an answer."""
        prompt = self.render(history, True)
        reasoning = message.get("reasoning_content", "").strip()
        answer = self.form.split(message["content"]).answer
        has_inline_reasoning = answer != message["content"] and message["content"].endswith(answer)
        if not has_inline_reasoning:
            answer = message["content"]
        bare = {name: value for name, value in message.items() if name not in REASONING_FIELDS} | {"content": answer}
        without_reasoning = self.render([*history, bare], False)
        displaced_text = answer if message.get("tool_calls") and self._displaces(answer) else ""

        if not (has_inline_reasoning or displaced_text):
            whole = without_reasoning
            if reasoning:
                whole = self.render([*history, bare | dict.fromkeys(REASONING_FIELDS, reasoning)], False)
            keeps_reasoning = not reasoning or whole != without_reasoning
            if keeps_reasoning and whole.startswith(prompt) and not self._leaves_open(prompt, whole):
                return whole.removeprefix(prompt)

        if not isinstance(self.form, TaggedReasoning):
            raise ProblemError("the model's chat template cannot write this reply after its own generation prompt.")
        tagged = self.form.write(reasoning) if reasoning else ""
        tagged += message["content"].removesuffix(answer)
        preamble = _preamble(self.form, prompt, before_answer, tagged)
        return preamble + displaced_text + without_shared_start(without_reasoning, before_answer)

    def _displaces(self, text: str) -> bool:
        """Returns whether the model may write this text before a call, although the template would not put it there."""
        tool_format = self.tool_format
        return not tool_format.writes_text_before_call and bool(tool_format.parse(text + tool_format.example_call))

    def _leaves_open(self, prompt: str, whole: str) -> bool:
        """Returns whether the prompt opens the reasoning, and the template then writes the answer inside it."""
        if not (isinstance(self.form, TaggedReasoning) and self.form.is_opened_by(prompt)):
            return False
        return self.form.closing not in whole.removeprefix(prompt)


def _preamble(form: TaggedReasoning, prompt: str, before_answer: str, tagged_reasoning: str) -> str:
    """Returns what the model writes between the generation prompt and its answer.

    `before_answer` may go beyond the generation prompt, for example with an empty pair of thinking tags.
    """
    if form.is_opened_by(prompt):
        return tagged_reasoning.lstrip().removeprefix(form.opening).lstrip("\n") or form.skip(prompt)
    preamble = before_answer.removeprefix(prompt) if before_answer.startswith(prompt) else ""
    if not tagged_reasoning:
        return preamble
    if prompt.rstrip().endswith(form.closing):
        raise ProblemError(
            "it holds reasoning, and the chat template has thinking switched off. Remove the reasoning, or switch "
            "thinking on in template_args."
        )
    before_thinking, _, _ = preamble.partition(form.marker)
    return before_thinking + tagged_reasoning
