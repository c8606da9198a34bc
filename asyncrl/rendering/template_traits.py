"""What a chat template's source shows of how it tells one turn from another."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes

from asyncrl.rendering.template import IMAGE_MARKER, ChatTemplate

_LARGEST_SMALL_NUMBER = 2  # Templates use numbers up to this to find a neighbour, or to alternate.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # It is transformers' own, and changes no text.
_SEARCH_METHODS = {"startswith", "endswith", "split", "rsplit", "partition", "rpartition", "find", "rfind", "count"}
_WHOLE_LIST_FILTERS = {"unique", "groupby", "random"}


@dataclass(frozen=True)
class TemplateTraits:
    """The texts that a template looks for in messages, and whether it may need every one of them."""

    needs_every_turn: bool
    """Whether it may count beyond two, as for a reminder in every tenth turn, or compare two messages' texts."""
    constants: frozenset[str] = frozenset()
    """The texts with which it may compare a whole field."""
    searched: tuple[str, ...] = ()
    """The texts that it may search for within a field, such as "/no_think"."""

    @staticmethod
    def of(template: ChatTemplate) -> "TemplateTraits":
        source = template.arguments.get("chat_template") or template.tokenizer.chat_template or ""
        if isinstance(source, Mapping):  # A tokenizer may have another template for chats with tools.
            source = "".join(source.values())
        arguments = [(name, value) for name, held in template.arguments.items() for value in _scalars_in(held)]
        return _read_traits(source, tuple(arguments))

    def kind_of(self, value: Any) -> Hashable:
        """Returns a summary of some messages. It is equal for any two that the template's conditions treat alike."""
        if isinstance(value, str):
            text = value.strip().lower()
            found = [(part, text.startswith(part), text.endswith(part)) for part in self.searched if part in text]
            constant = text if text in self.constants else None
            return bool(value), bool(text), constant, value.count(IMAGE_MARKER), *found
        if isinstance(value, dict):
            # A call's arguments count as one text, or else nearly every call would be a kind of its own.
            return tuple((key, self.kind_of(str(item) if key == "arguments" else item)) for key, item in value.items())
        if isinstance(value, list | tuple):
            return tuple(map(self.kind_of, value))
        return value if isinstance(value, int | None) else type(value).__name__


class _Binding(NamedTuple):
    """A variable, and a part of the template from which it gets its value."""

    name: str
    source: nodes.Node


@lru_cache(64)
def _read_traits(source: str, arguments: tuple[tuple[str, str | float], ...]) -> TemplateTraits:
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
    except jinja2.TemplateError:
        return TemplateTraits(needs_every_turn=True)
    bindings = [*_bindings(tree), *(_Binding(name, nodes.Const(value)) for name, value in arguments)]
    from_messages = _derived_names({"messages"}, bindings)
    large_numbers = _derived_names({name for name, value in bindings if _has_large_number(value)}, bindings)
    needs_every_turn = any(
        _needs_every_turn(expression, from_messages, large_numbers) for expression in tree.find_all(nodes.Expr)
    )

    needles = list(_needles(tree))
    needle_names = {name for needle in needles for name in _names_in(needle)} - from_messages
    needles += [value for name, value in bindings if name in needle_names]
    constants = _texts_in([tree, *(value for _, value in bindings)])
    return TemplateTraits(needs_every_turn, frozenset(constants), tuple(sorted(_texts_in(needles) - {""})))


def _needs_every_turn(expression: nodes.Expr, from_messages: set[str], large_numbers: set[str]) -> bool:
    """Returns whether an expression may count messages beyond two, or compare one's text with another's."""
    if isinstance(expression, nodes.Getattr) and expression.attr == "cycle":
        return True
    names = _names_in(expression)
    if not names & from_messages:
        return False
    if isinstance(expression, nodes.Filter) and expression.name in _WHOLE_LIST_FILTERS:
        return True
    if isinstance(expression, nodes.Compare):
        sides = [expression.expr, *(operand.expr for operand in expression.ops)]
        if all(_names_in(side) & from_messages for side in sides) and any(map(_is_content, sides)):
            return True
    return _has_large_number(expression) or bool(names & large_numbers)


def _bindings(tree: nodes.Template) -> Iterator[_Binding]:
    """Yields every way in which a variable gets a value. Scopes are ignored, which can only find too many."""
    for assignment in tree.find_all(nodes.Assign):
        yield from (_Binding(name, assignment.node) for name in _names_in(assignment.target))
    for block in tree.find_all(nodes.AssignBlock):
        yield from (_Binding(name, statement) for name in _names_in(block.target) for statement in block.body)
    for scope in tree.find_all(nodes.With):
        for target, value in zip(scope.targets, scope.values, strict=True):
            yield from (_Binding(name, value) for name in _names_in(target))
    for loop in tree.find_all(nodes.For):
        # A namespace that a loop writes to can count the loop's rounds.
        written = {field.name for field in loop.find_all(nodes.NSRef)}
        yield from (_Binding(name, loop.iter) for name in {"loop", *_names_in(loop.target), *written})
    macros = {macro.name: macro for macro in tree.find_all(nodes.Macro)}
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name in macros:
            macro = macros[call.node.name]
            yield from (_Binding(name.name, value) for name, value in zip(macro.args, call.args, strict=False))
            yield from (_Binding(keyword.key, keyword.value) for keyword in call.kwargs)
    for macro in macros.values():
        yield from (
            _Binding(name.name, value) for name, value in zip(macro.args[::-1], macro.defaults[::-1], strict=False)
        )


def _derived_names(names: set[str], bindings: list[_Binding]) -> set[str]:
    """Returns these variables, and all whose values come from them."""
    reads = [(name, _names_in(source)) for name, source in bindings]
    while more := {name for name, read in reads if read & names} - names:
        names = names | more
    return names


def _needles(tree: nodes.Template) -> Iterator[nodes.Node]:
    """Yields the expressions that the template searches for within a text."""
    for comparison in tree.find_all(nodes.Compare):
        if any(operand.op in ("in", "notin") for operand in comparison.ops):
            yield comparison.expr
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCH_METHODS:
            yield from call.args


def _walk(node: nodes.Node) -> Iterator[nodes.Node]:
    yield node
    for child in node.iter_child_nodes():
        if not (isinstance(child, nodes.Keyword) and child.key == "indent"):  # That number only lays out JSON.
            yield from _walk(child)


def _names_in(node: nodes.Node) -> set[str]:
    return {part.name for part in _walk(node) if isinstance(part, nodes.Name | nodes.NSRef)}


def _texts_in(roots: Iterable[nodes.Node]) -> set[str]:
    values = [part.value for root in roots for part in _walk(root) if isinstance(part, nodes.Const)]
    return {value.strip().lower() for value in values if isinstance(value, str)}


def _has_large_number(node: nodes.Node) -> bool:
    values = [part.value for part in _walk(node) if isinstance(part, nodes.Const)]
    return any(isinstance(value, int | float) and abs(value) > _LARGEST_SMALL_NUMBER for value in values)


def _is_content(node: nodes.Node) -> bool:
    """Returns whether an expression is a message's content, perhaps through filters."""
    if isinstance(node, nodes.Filter) and node.node is not None:
        return _is_content(node.node)
    if isinstance(node, nodes.Getitem):
        return node.arg == nodes.Const("content")
    return "content" in (getattr(node, "attr", None), getattr(node, "name", None))


def _scalars_in(value: Any) -> Iterator[str | float]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _scalars_in(item)
    elif isinstance(value, str | int | float):
        yield value
