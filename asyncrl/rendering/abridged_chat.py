"""Finds the text that a chat template writes after a reply, without rendering the whole chat at every turn.

That text may depend on earlier messages: on whether a tool has answered yet, or on the last "/no_think". So the
template is given the first prompt, and the first and the two latest turns of each kind. Two turns are of one kind if
the template's conditions cannot tell them apart. Turns are left out in pairs, so that what alternates keeps its phase.

A template that numbers its turns or its images needs them all. So the result is compared with the whole chat's the
first few times in each situation, and ever more rarely after that. After one difference, the whole chat is rendered.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property

from asyncrl.rendering.renderer import Renderer
from asyncrl.rendering.template_traits import TemplateTraits
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message

_MAX_TURNS_OF_A_KIND = 4
_FIRST_CHECKS = 4  # Later checks come when a situation's count has doubled, so their cost for each turn is constant.


class AbridgedChat:
    """A chat's messages. A turn is a reply and the messages that follow it."""

    def __init__(self, renderer: Renderer, first_prompt: Sequence[Message]) -> None:
        self._renderer = renderer
        self._first_prompt = list(first_prompt)
        self._messages = list(first_prompt)
        self._kept_turns: list[tuple[Hashable, list[Message]]] = []  # Each with its kind.
        self._omitted_kinds: frozenset[Hashable] = frozenset()
        self._situations = Counter[Hashable]()
        self._has_differed = False

    def add_turn(self, reply: Message, messages: Sequence[Message]) -> str:
        """Adds a turn, and returns the text that the template writes after its reply."""
        turn = [reply, *messages]
        if self._has_differed or self._traits.needs_every_turn:
            text = self._renderer.text_after_reply(self._messages, messages)
        else:
            text = self._text_after_reply(messages)
            self._keep(turn)
        self._messages += turn
        return text

    @cached_property
    def _traits(self) -> TemplateTraits:
        return TemplateTraits.of(self._renderer.template)

    def _text_after_reply(self, messages: Sequence[Message]) -> str:
        if not self._omitted_kinds:
            return self._renderer.text_after_reply(self._messages, messages)
        kept = [*self._first_prompt, *(message for _, turn in self._kept_turns for message in turn)]
        try:
            text = self._renderer.text_after_reply(kept, messages)
        except ProblemError:
            text = None  # The template may refuse only the abridged chat.

        previous_kind, _ = self._kept_turns[-1]
        situation = (self._omitted_kinds, previous_kind, self._traits.kind_of(messages))
        self._situations[situation] += 1
        count = self._situations[situation]
        if text is not None and count > _FIRST_CHECKS and count.bit_count() > 1:
            return text
        whole_text = self._renderer.text_after_reply(self._messages, messages)
        self._has_differed = text != whole_text
        return whole_text

    def _keep(self, turn: list[Message]) -> None:
        """Keeps a turn. If that makes too many of its kind, the second and the third are left out."""
        kind = self._traits.kind_of(turn)
        self._kept_turns.append((kind, turn))
        alike = [index for index, (other_kind, _) in enumerate(self._kept_turns) if other_kind == kind]
        if len(alike) > _MAX_TURNS_OF_A_KIND:
            del self._kept_turns[alike[2]]
            del self._kept_turns[alike[1]]
            self._omitted_kinds |= {kind}
