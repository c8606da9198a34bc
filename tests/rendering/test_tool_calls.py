import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.rendering import harmony, tool_calls
from asyncrl.rendering.tool_calls import Call
from tests.envs.styles import wide

F = Call("f", {"x": "1"})


@pytest.mark.parametrize(
    ("read", "text", "expected"),
    [
        (tool_calls.tagged_json, 'So: <tool_call>{"name": "f", "arguments": {"x": "1"}}</tool_call>' * 2, [F, F]),
        (tool_calls.tagged_json, '<tool_call>[{"name": "f", "arguments": "{\\"x\\": \\"1\\"}"}]', [F]),
        (tool_calls.tagged_json, '<tool_call>{"name": "f", "arguments": {"x": "a\nb"}}', [Call("f", {"x": "a\nb"})]),
        (tool_calls.tagged_json, '{"name": "f", "arguments": {}}', []),
        (tool_calls.bare_json, '{"name": "f", "parameters": {"x": "1"}}; {"name": "g"}', [F, Call("g")]),
        (tool_calls.bare_json, '{"name": "Ada", "age": 36}', []),
        (tool_calls.mistral, '[TOOL_CALLS] [{"name": "f", "arguments": {"x": "1"}}]', [F]),
        (tool_calls.mistral, '[TOOL_CALLS]f[ARGS]{"x": "1"}' * 2, [F, F]),
        (tool_calls.deepseek, wide('<|tool~call~begin|>f<|tool~sep|>{"x": "1"}<|tool~call~end|>'), [F]),
        (
            tool_calls.function_tags,
            "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter></function></tool_call>",
            [F],
        ),
        (tool_calls.key_tags, "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value></tool_call>", [F]),
        (tool_calls.nemotron, '<TOOLCALL>[{"name": "f", "arguments": {"x": "1"}}]</TOOLCALL>', [F]),
        (
            tool_calls.gemma,
            '<|tool_call>call:f{x:<|"|>{a:"b",\nc:None}<|"|>,y:[None,{z w:-1.5}]}<tool_call|>',
            [Call("f", {"x": '{a:"b",\nc:None}', "y": [None, {"z w": -1.5}]})],
        ),
        (
            tool_calls.lfm2,
            "<|tool_call_start|>[f(x='a\n), g(', y=[true, None, -1]), g()]<|tool_call_end|>Checking.",
            [Call("f", {"x": "a\n), g(", "y": [True, None, -1]}), Call("g")],
        ),
        (tool_calls.lfm2, '<|tool_call_start|>[{"name": "f", "arguments": {"x": "1"}}]', [F]),
        (tool_calls.olmo, '<function_calls>f(x="1")\nf(x="""1""")</function_calls>', [F, F]),
        (tool_calls.llama4, '[f(x="1"), g()]', [F, Call("g")]),
        (tool_calls.llama4, '<|python_start|>{"name": "f", "parameters": {"x": "1"}}<|python_end|>', [F]),
        (tool_calls.llama4, "[sqrt(2), 1]", []),
        (tool_calls.glm4, '\nWait.<|assistant|>f\n{"x": "1"}', [F]),
        (tool_calls.glm4, '\nResult\n{"x": "1"}', []),
    ],
)
def test_each_way_to_write_a_call_is_read(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize("call", ["f(1)", "f(x=g())", "f(x=1", "f(**{})", "f(x=b'')", "f(x={[]: 1})", "import os"])
def test_python_that_is_not_a_call_with_named_literals_is_a_fault(call):
    [parsed] = tool_calls.olmo(f"<function_calls>{call}")
    assert parsed.fault


PIECES = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|python_tag|>",
    '"name"',
    '"arguments"',
    "[" * 3000,
]
PIECES += [*'{}[]:,"; 1', "null", "<function=f>", *wide("<|tool~call~begin|> <|tool~sep|> function").split()]
PIECES += ["<|tool_call>call:f", '<|"|>', "<|tool_call_start|>", "[f(x=", *")'\\\0-", " to=f<|channel|>", "<|message|>"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_reply_breaks_a_parser(text):
    for read in tool_calls.PARSERS:
        assert all(call.fault or isinstance(call.arguments, dict) for call in read(text))


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (tool_calls.function_tags, "<tool_call><function=f>" + "<parameter=x>\n1" * 8000 + "</tool_call>"),
        (tool_calls.key_tags, "<tool_call>f<arg_key>" + "</arg_key><arg_value>" * 8000 + "</tool_call>"),
        (tool_calls.gemma, "<|tool_call>call:f{x:" + '"b\\' * 15_000),
        (tool_calls.olmo, "<function_calls>f(x=" + "'b\\" * 15_000),
    ],
    ids=["parameters", "values", "quotes in Gemma's syntax", "quotes in Python"],
)
def test_reply_that_repeats_an_unclosed_piece_is_a_fault_at_once(read, text):
    started = time.thread_time()
    [call] = read(text)
    assert time.thread_time() - started < 1
    assert call.fault


def test_reply_of_only_spaces_is_seen_to_have_no_header_at_once():
    started = time.thread_time()
    assert not harmony.begins_with_header(" " * 60_000)
    assert time.thread_time() - started < 1
