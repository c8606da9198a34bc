"""The tool calls in a model's reply. An input is one reply, which every parser reads."""

import warnings

from asyncrl.rendering import harmony, tool_calls
from benchmarks.fuzz.mutator import Mutator

_CALL = '{"name": "f", "arguments": {"x": [1, "a\\n"]}}'
_DEEPSEEK = "<|tool▁call▁begin|>function<|tool▁sep|>f\n```json\n{}\n```<|tool▁call▁end|>"
_REPLIES = [
    _CALL,
    f"So: <tool_call>{_CALL}; {_CALL}</tool_call>",
    f"<|python_tag|>{_CALL}",
    f'[TOOL_CALLS][{_CALL}][TOOL_CALLS]f[CALL_ID]1[ARGS]{{"x": 1}}',
    _DEEPSEEK.replace("|", "\N{FULLWIDTH VERTICAL LINE}"),
    "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter></function></tool_call>",
    "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value></tool_call>",
    f"<TOOLCALL>[{_CALL}]</TOOLCALL>",
    ' <|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"x": 1}<|call|>',
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
    '<|tool_call>call:f{x:<|"|>a<|"|>,y:[None,{z:"b\\"c"}]}<tool_call|>',
    "<|tool_call_start|>[f(x='a\\'\n', y=[true, None, -1]), a.g()]<|tool_call_end|>",
    '<function_calls>f(x="1")\nf(x="""1""", y={"k": (0x1, 2.5)})</function_calls>',
    '<|python_start|>[f(x="1"), g()]<|python_end|>',
    'f\n{"x": "1"}<|assistant|>g\n{}',
]
SEEDS = [reply.encode() for reply in _REPLIES]


def mutate(data: bytes, mutator: Mutator) -> bytes:
    return mutator.change_bytes(data, SEEDS)


def check(data: bytes) -> None:
    text = data.decode(errors="replace")
    harmony.begins_with_header(text)
    with warnings.catch_warnings(action="ignore"):  # Python's parser warns of odd literals.
        for parse in (*tool_calls.PARSERS, tool_calls.glm4):
            assert all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in parse(text))
