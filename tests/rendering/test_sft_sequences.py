"""Which tokens of a given conversation are trained on, in each family's style."""

from itertools import compress

import pytest

from asyncrl.rendering.renderer import Renderer
from asyncrl.rendering.sft_sequences import build_sft_sequences
from tests.envs.styles import STYLES


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def trained(renderer, sequences):
    """Returns the text of each sequence's trained tokens."""
    return [renderer.tokenizer.decode(list(compress(tokens, mask))) for tokens, mask in sequences]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "form", [{"content": "<think>\nwhy\n</think>\n\nso"}, {"content": "so", "reasoning_content": "why"}]
)
def test_reasoning_of_every_turn_is_trained_on_whatever_the_template_strips(style, form):
    renderer = Renderer(STYLES[style].tokenizer())
    messages = [user("one"), {"role": "assistant", **form}, user("two"), {"role": "assistant", **form}]
    opened = "" if style == "deepseek-r1" else "<think>\n"
    reply = f"{opened}why\n</think>\n\nso{STYLES[style].special[0]}"
    for whole in (False, True):
        assert "".join(trained(renderer, build_sft_sequences(renderer, messages, [1, 3], whole))) == reply * 2
    tokens, mask = build_sft_sequences(renderer, messages, [1, 3])[-1]
    prompt = renderer.build_generation_prompt(messages[:3]).to_ints()
    assert tokens[: len(prompt)] == prompt
    assert all(mask[len(prompt) :])


@pytest.mark.parametrize("style", STYLES)
def test_tool_call_is_trained_as_the_model_writes_it_and_its_result_is_not(style):
    renderer = Renderer(STYLES[style].tokenizer())
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    messages = [
        user("Add."),
        assistant("", tool_calls=[call]),
        {"role": "tool", "content": "RESULT"},
        assistant("five"),
    ]
    text = "".join(trained(renderer, build_sft_sequences(renderer, messages, [1, 3])))
    assert STYLES[style].call in text
    assert text.endswith(f"five{STYLES[style].special[0]}")
    assert "RESULT" not in text
