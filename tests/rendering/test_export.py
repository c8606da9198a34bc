"""The exported chat template gives a server the prompts that we trained on."""

import copy

import pytest
from tokenizers.processors import TemplateProcessing

from asyncrl import Renderer
from asyncrl.rendering.export import chat_template_to_export
from asyncrl.rendering.sft_sequences import build_sft_sequences
from asyncrl.rendering.tool_format import result_message
from benchmarks.harness.tiny import make_tokenizer
from tests.envs.styles import DEEPSEEK_R1, SMOLLM2
from tests.rendering.families import FAMILIES, SCHEMAS, assistant, calling, new_tokenizer, user


def without_template():
    tokenizer = make_tokenizer(None)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 0)])
    return tokenizer


TOKENIZERS = {
    **{name: FAMILIES[name].tokenizer for name in ("gemma3", "phi3", "glm4", "lfm2", "deepseek_v3")},
    "no system role": lambda: new_tokenizer("gemma"),
    "smollm2": SMOLLM2.tokenizer,
    "deepseek-r1": DEEPSEEK_R1.tokenizer,
    "no template": without_template,
}
CHAT = [
    user("2 + 3?"),
    calling({"a": 'é "<\n', "b": [None, True]}, {}, text="Wait."),
    result_message("add", "5"),
    result_message("add", "0", 1),
    calling(),
    result_message("add", "5"),
    assistant("5"),
    user("Sure?"),
]


def served(tokenizer, messages, tools):
    template = chat_template_to_export(tokenizer)
    prompt = tokenizer.apply_chat_template(messages, tools, chat_template=template, add_generation_prompt=True)
    return prompt["input_ids"]


@pytest.mark.parametrize("make", TOKENIZERS.values(), ids=TOKENIZERS)
def test_exported_template_gives_our_tokens(make):
    tokenizer = make()
    renderer = Renderer(tokenizer)
    cases = [(CHAT[:1], SCHEMAS), (CHAT[:4], SCHEMAS * 2), (CHAT, SCHEMAS), (CHAT, None), (CHAT[:1], None)]
    if renderer.tool_format.has_system_role:
        cases.append(([{"role": "system", "content": "Be brief."}, *CHAT], SCHEMAS))
    for messages, tools in cases:
        assert (
            served(tokenizer, messages, tools) == renderer.with_tools(tools).build_generation_prompt(messages).to_ints()
        )


def test_content_in_parts_keeps_its_images_in_place():
    tokenizer = FAMILIES["gemma3"].tokenizer()
    parts = [{"type": "text", "text": "This:"}, {"type": "image"}, {"type": "text", "text": "Add."}]
    text = tokenizer.decode(served(tokenizer, [user(parts)], SCHEMAS))
    assert "Adds two numbers." in text
    assert "This:<start_of_image>Add." in text


@pytest.mark.parametrize("name", ["gemma3", "glm4", "lfm2", "deepseek_v3"])
def test_exported_model_is_prompted_as_before_when_it_is_trained_again(name):
    tokenizer = FAMILIES[name].tokenizer()
    exported = copy.deepcopy(tokenizer)
    exported.chat_template = chat_template_to_export(tokenizer)
    before, after = (Renderer(each).with_tools(SCHEMAS) for each in (tokenizer, exported))
    assert build_sft_sequences(after, CHAT, [1, 4, 6]) == build_sft_sequences(before, CHAT, [1, 4, 6])
    assert after.tool_format.parse(FAMILIES[name].call.removesuffix("<|observation|>"))[0].name == "add"


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "gemma4"])
def test_template_that_knows_tools_is_left_alone(name):
    assert chat_template_to_export(FAMILIES[name].tokenizer()) is None
