import pytest

from asyncrl import ProblemError, Renderer
from benchmarks.harness.tiny import CHATML, END, make_tokenizer

QUESTION = [{"role": "user", "content": "Hi"}]
THINKING = CHATML + "{% if add_generation_prompt and enable_thinking %}<think>\n{% endif %}"


def prompt_text(renderer, messages=QUESTION):
    return renderer.tokenizer.decode(renderer.build_generation_prompt(messages).to_ints())


@pytest.mark.parametrize("ending", [[END], []], ids=["stopped", "cut"])
def test_three_turns_keep_the_sampled_ids_and_decode_to_the_templates_text(ending):
    tokenizer = make_tokenizer()
    renderer = Renderer(tokenizer)
    messages = list(QUESTION)
    action = [*tokenizer.encode("a"), *tokenizer.encode("b"), *ending]
    assert tokenizer.encode("ab") != action[:2]
    prompt = renderer.build_generation_prompt(messages)
    for text in ("More", "Again"):
        before = prompt.to_ints()
        question = {"role": "user", "content": text}
        prompt = renderer.continue_prompt(prompt, action, messages, [question])
        assert prompt.to_ints()[: len(before) + len(action)] == before + action
        messages += [{"role": "assistant", "content": "ab"}, question]
    assert tokenizer.decode(prompt.to_ints()) == prompt_text(renderer, messages)


def test_template_arguments_reach_the_template():
    for thinking in (True, False):
        renderer = Renderer(make_tokenizer(THINKING), {"enable_thinking": thinking})
        assert prompt_text(renderer).endswith("<think>\n") == thinking


@pytest.mark.parametrize(
    ("opened", "text", "reasoning", "answer"),
    [
        (False, "42", None, "42"),
        (False, "<think>7?</think>\n42", "7?", "42"),
        (True, "7?</think>42", "7?", "42"),
        (True, "maybe 42", "maybe 42", ""),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(opened, text, reasoning, answer):
    renderer = Renderer(make_tokenizer(THINKING), {"enable_thinking": opened})
    message, ended = renderer.parse_response([*renderer.tokenizer.encode(text), END])
    assert message.get("reasoning_content") == reasoning
    assert message["content"] == answer
    assert ended


def test_stop_string_is_not_part_of_the_answer():
    renderer = Renderer(make_tokenizer(), stop=["\nQ:"])
    assert renderer.parse_response(renderer.tokenizer.encode("4\nQ:")) == ({"role": "assistant", "content": "4"}, True)


def test_model_without_a_template_gets_plain_text():
    assert prompt_text(Renderer(make_tokenizer(None), system_prompt="Be brief.")) == "Be brief.\n\nHi"


def test_rows_own_system_message_wins():
    renderer = Renderer(make_tokenizer(), system_prompt="config's")
    assert "config's" in prompt_text(renderer)
    assert "config's" not in prompt_text(renderer, [{"role": "system", "content": "row's"}, *QUESTION])


def test_templates_refusal_is_a_problem_error():
    renderer = Renderer(
        make_tokenizer("{% if messages[0].role == 'critic' %}{{ raise_exception('no') }}{% endif %}" + CHATML)
    )
    with pytest.raises(ProblemError, match="refuses"):
        renderer.build_generation_prompt([{"role": "critic", "content": "x"}])
