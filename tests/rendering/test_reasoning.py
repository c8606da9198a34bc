"""What counts as reasoning, and what as the answer."""

import pytest

from asyncrl import Renderer, UserError
from asyncrl.rendering.reasoning import GEMMA, HARMONY, MISTRAL, THINK, split_reply
from asyncrl.rendering.tool_calls import Call, gpt_oss
from benchmarks.harness.tiny import make_tokenizer
from tests.rendering.families import FAMILIES, SCHEMAS, assistant, calling, every_thinking_family, new_tokenizer

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("form", "text", "answer", "reasoning"),
    [
        (THINK, "<think>a</think>\nb\n<think>c</think>\nd", "b\nd", "a\n\nc"),
        (THINK, "Well.\n<think>It is 5", "Well.\n", "It is 5"),
        (THINK, "<think>a</think>Write <think> first.", "Write <think> first.", "a"),
        (THINK, "<think>a</think>```\n<think>\n```", "```\n<think>\n```", "a"),
        (THINK, "a[/THINK]b<channel|>c", "a[/THINK]b<channel|>c", None),
        (MISTRAL, "5 [THINK]or 6", "5 ", "or 6"),
        (MISTRAL, "<think>a</think>b", "b", "a"),
        (MISTRAL, "[THINK]a</think>b[/THINK]c", "c", "a</think>b"),
        (GEMMA, "<|channel>", "", ""),
        (GEMMA, "<|channel>thought\n<channel|>    x = 1", "    x = 1", ""),
        (HARMONY, "<|channel|>anal", "", None),
        (HARMONY, f"{ANALYSIS}a{NEXT}<|channel|>fin", "", "a"),
        (HARMONY, f"<|channel|>commentary<|message|>a{NEXT}<|channel|>final<|message|>b", "b", "a"),
        (HARMONY, f"<|channel|>final<|message|>a{NEXT}{ANALYSIS}b", "a", "b"),
        (HARMONY, "5", "5", None),
    ],
)
def test_reply_is_split(form, text, answer, reasoning):
    assert split_reply(text, form=form)[:2] == (answer, reasoning)


@every_thinking_family
def test_reply_of_an_unknown_model_is_split_by_how_it_begins(family):
    text = family.tokenizer().decode(family.tokenizer().encode(family.thinking("6?") + family.answer)[:-1])
    assert split_reply(text)[:2] == ("5", "6?")


@pytest.mark.parametrize(("channel", "calls"), [("commentary", [Call("add", {"a": 2})]), ("analysis", [])])
def test_gpt_oss_calls_a_tool_only_outside_its_analysis(channel, calls):
    text = f'{ANALYSIS}Hm.{NEXT}<|channel|>{channel} to=functions.add <|constrain|>json<|message|>{{"a":2}}'
    split = split_reply(text, form=HARMONY)
    assert (split.answer, gpt_oss(split.actions)) == ("", calls)


UNKNOWN_FAMILY = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<do {{ call.function.name }}>{{ call.function.arguments | tojson }}</do>"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
DECLARED = {
    "start_anchor": "<|im_start|>assistant:",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"<do (?P<name>\w+)>",
            "close": "</do>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def parsed_with(tokenizer, response_template, text):
    tokenizer.response_template = response_template
    message, _ = Renderer(tokenizer).with_tools(SCHEMAS).parse_response(tokenizer.encode(text))
    return message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<muse>6?</muse>5", assistant("5", reasoning_content="6?")),
        ("<muse>It is 5", assistant("", reasoning_content="It is 5")),
        ("    x = 1\n", assistant("    x = 1\n")),
        ('<muse>6?</muse><do add>{"a": 2, "b": 3}</do>', calling(reasoning_content="6?")),
        ("<muse><do add>{}</do></muse>5", assistant("5", reasoning_content="<do add>{}</do>")),
    ],
)
def test_unknown_family_is_read_by_its_tokenizers_response_template(text, expected):
    assert parsed_with(make_tokenizer(UNKNOWN_FAMILY), DECLARED, text) == expected


def test_call_that_the_response_template_cannot_parse_leaves_the_reasoning_apart():
    message = parsed_with(make_tokenizer(UNKNOWN_FAMILY), DECLARED, "<muse>6?</muse><do add>{</do>")
    assert message["reasoning_content"] == "6?"
    assert message["tool_call_errors"]


def test_call_that_the_response_template_misses_is_read_by_our_parser():
    call = DECLARED["fields"]["tool_calls"] | {
        "open_pattern": r"to=functions\.(?P<name>\w+)<\|channel\|>commentary json<\|message\|>",
        "close": "<|call|>",
    }
    declared = {"start_anchor": "<|start|>assistant", "fields": {"tool_calls": call}}
    text = '<|channel|>commentary to=functions.add<|message|>{"a": 2, "b": 3}<|call|>'
    assert parsed_with(new_tokenizer(FAMILIES["gpt_oss"].template), declared, text) == calling()


def test_invalid_response_template_is_refused():
    with pytest.raises(UserError, match="response_template"):
        parsed_with(make_tokenizer(), {"fields": {}}, "5")
