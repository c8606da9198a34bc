"""Reasoning, calls and end tokens, with each family's own chat template."""

import json
from itertools import compress

import pytest

from asyncrl import ProblemError, Renderer, get_renderer
from asyncrl.envs.aux_models.local import LocalModel
from asyncrl.rendering.conversation import Conversation
from asyncrl.rendering.sft_sequences import build_sft_sequences
from asyncrl.rendering.tool_format import result_message
from asyncrl.types import Completion
from benchmarks.harness.tiny import save_model
from tests.envs.scripted import env_keys, play
from tests.envs.styles import wide
from tests.rendering.families import (
    FAMILIES,
    SCHEMAS,
    assistant,
    calling,
    every_family,
    every_thinking_family,
    new_tokenizer,
    user,
)

QUESTION = user("2 + 3?")
RESULT = result_message("add", "It is five.")
GPT_OSS = FAMILIES["gpt_oss"]


def reply_to_question(family, text):
    """Returns the reply that this text is read as, and its calls."""
    conversation = Conversation(family.renderer())
    conversation.add_messages([QUESTION])
    return conversation.add_reply(family.tokenizer().encode(text), False), conversation.last_calls


def trained_texts(renderer, messages):
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    sequences = build_sft_sequences(renderer, messages, turns)
    return [renderer.tokenizer.decode(list(compress(tokens, mask))) for tokens, mask in sequences]


def as_served(family, messages):
    return family.tokenizer().apply_chat_template(
        messages, tools=SCHEMAS, add_generation_prompt=True, tokenize=False, **family.arguments
    )


@every_family
def test_sampling_stops_at_the_end_of_a_call_or_an_answer_and_not_before(family):
    stops = family.renderer().get_stop_sequences()
    for text in (family.call, family.answer):
        tokens = family.tokenizer().encode(family.thinking("Hm.") + text)
        assert [token in stops for token in tokens] == [False] * (len(tokens) - 1) + [True]


@every_family
def test_call_is_read(family):
    _, [call] = reply_to_question(family, family.thinking("Hm.") + family.call)
    assert call.name == "add"
    assert {name: int(value) for name, value in call.arguments.items()} == {"a": 2, "b": 3}


@every_thinking_family
def test_answer_has_no_reasoning(family):
    reply, _ = reply_to_question(family, family.thinking("Is it 6?") + family.answer)
    assert (reply.text, reply.reasoning) == ("5", "Is it 6?")


@every_thinking_family
def test_reasoning_that_is_cut_off_is_no_answer(family):
    opening, _, _ = family.thought.partition("{}")
    reply, _ = reply_to_question(family, f"{opening}It is 5")
    assert (reply.text, reply.reasoning) == ("", "It is 5")


@every_thinking_family
def test_call_inside_reasoning_is_not_made(family):
    tokenizer = family.tokenizer()
    call = tokenizer.decode(tokenizer.encode(family.call)[:-1])
    reply, calls = reply_to_question(family, family.thinking(call) + family.answer)
    assert (reply.text, calls) == ("5", [])


@pytest.mark.parametrize("history", ["exact", "template"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "glm4_moe", "mistral", "gpt_oss", "gemma4"])
def test_prompt_after_two_calls_is_what_the_template_renders(name, history):
    family = FAMILIES[name]
    conversation = Conversation(family.renderer(history=history))
    conversation.add_messages([QUESTION])
    for _ in range(2):
        conversation.add_reply(family.tokenizer().encode(family.thinking("Hm.") + family.call), False)
        prompt = conversation.add_messages([RESULT])
    call = calling(thinking="Hm.", reasoning_content="Hm.")
    assert family.tokenizer().decode(prompt.to_ints()) == as_served(family, [QUESTION, call, RESULT, call, RESULT])


@every_family
def test_episode_with_a_call_and_a_second_question_extends_its_own_tokens(family):
    conversation = Conversation(family.renderer())
    tokens = conversation.add_messages([QUESTION]).to_ints()
    for text, message in [(family.call, RESULT), (family.answer, user("Sure?")), (family.call, RESULT)]:
        action = family.tokenizer().encode(family.thinking("Hm.") + text)
        conversation.add_reply(action, False)
        before = tokens + action
        tokens = conversation.add_messages([message]).to_ints()
        assert tokens[: len(before)] == before
        assert tokens[len(before)] != action[-1]
        assert message["content"] in family.tokenizer().decode(tokens[len(before) :])


@pytest.mark.parametrize(
    ("name", "text", "message", "expected"),
    [
        ("gpt_oss", GPT_OSS.answer, user("Sure?"), "<|start|>user<|message|>Sure?<|end|>"),
        ("gpt_oss", "<|channel|>analysis<|message|>Cut", user("Sure?"), "<|end|><|start|>user"),
        ("glm4_moe", "5<|observation|>", user("Sure?"), "<|user|>\nSure?"),
        ("glm4", FAMILIES["glm4"].call, RESULT, "\nIt is five.<|assistant|>"),
        ("gemma4", "<|tool_call>call:{<turn|>", result_message("", "No."), "<|tool_response>response:unknown{"),
    ],
)
def test_turn_is_closed_once_and_the_next_is_opened_once(name, text, message, expected):
    family = FAMILIES[name]
    renderer = family.renderer()
    prompt = renderer.build_generation_prompt([QUESTION])
    action = family.tokenizer().encode(text)
    tokens = renderer.continue_prompt(prompt, action, [QUESTION], [message]).to_ints()
    assert family.tokenizer().decode(tokens[len(prompt.to_ints()) + len(action) :]).startswith(expected)


def test_reasoning_that_gemma_4s_prompt_opens_after_a_result_is_no_answer():
    renderer = Renderer(new_tokenizer("gemma4_v10"), {"enable_thinking": True})
    prompt = renderer.build_generation_prompt([QUESTION, calling(), RESULT])
    message, _ = renderer.parse_response(renderer.tokenizer.encode("It is 5"), prompt)
    assert message == assistant("", reasoning_content="It is 5")


@pytest.mark.parametrize(("reasoning", "expected"), [("Hm.", "Hm.\n<channel|>5<turn|>"), ("", "\n<channel|>5<turn|>")])
def test_sft_closes_the_reasoning_that_gemma_4s_prompt_opens(reasoning, expected):
    renderer = Renderer(new_tokenizer("gemma4_v10"), {"enable_thinking": True})
    messages = [QUESTION, calling(), RESULT, assistant("5", reasoning=reasoning)]
    tokens, weights = renderer.build_supervised_example(messages)
    assert renderer.tokenizer.decode(list(compress(tokens.to_ints(), weights))) == expected


def test_call_that_deepseek_r1s_template_leaves_open_is_trained_with_an_end_token():
    renderer = Renderer(new_tokenizer("deepseek_r1_distill"))
    [text] = trained_texts(renderer, [QUESTION, calling()])
    assert text.endswith(wide("<|tool~call~end|><|end~of~sentence|>"))


@every_family
def test_sft_trains_on_what_the_model_would_sample(family):
    reasoning = {"reasoning": "Hm."} if family.thought else {}
    messages = [QUESTION, calling(**reasoning), RESULT, assistant("5", **reasoning)]
    expected = family.thinking("Hm.") + family.call + family.thinking("Hm.") + family.answer
    assert "".join(trained_texts(family.renderer(), messages)) == expected


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "mistral"])
@pytest.mark.parametrize(
    "reply",
    [
        assistant("5", reasoning_content="Hm."),
        assistant("5", thinking="Hm.", tool_calls=None),
        assistant("<think>Hm.</think>5"),
        assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "5"}]),
        None,
    ],
    ids=["reasoning_content", "thinking", "think tags", "content parts", "own form"],
)
def test_reasoning_in_any_form_is_trained_in_the_models_own(name, reply):
    family = FAMILIES[name]
    expected = family.tokenizer().encode(family.thinking("Hm.") + family.answer)
    reply = reply or assistant(family.tokenizer().decode(expected[:-1]))
    tokens, weights = family.renderer().build_supervised_example([QUESTION, reply])
    assert list(compress(tokens.to_ints(), weights)) == expected


def test_text_beside_a_call_is_trained_before_it_where_the_template_would_move_it():
    family = FAMILIES["gemma4"]
    assert trained_texts(family.renderer(), [QUESTION, calling(text="Wait.")]) == [f"Wait.{family.call}"]


def test_calls_that_the_template_would_drop_are_refused():
    with pytest.raises(ProblemError, match="tool_calls"):
        trained_texts(GPT_OSS.renderer(), [QUESTION, calling({"a": 1}, {"a": 2})])


def test_result_finds_its_call_by_the_id_in_the_data():
    reply = calling({"a": 1}, {"a": 2})
    reply["tool_calls"][0]["id"] = "x"
    reply["tool_calls"][1] |= {"id": "y", "function": {"name": "negate", "arguments": {}}}
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "yx"]
    renderer = FAMILIES["gemma4"].renderer()
    text = renderer.tokenizer.decode(renderer.build_generation_prompt([QUESTION, reply, *results]).to_ints())
    assert 'response:negate{value:<|"|>y' in text
    assert 'response:add{value:<|"|>x' in text


@pytest.mark.parametrize("name", ["qwen3", "mistral", "gpt_oss", "gemma4", "lfm2_5"])
def test_parse_response_gives_calls_in_openais_form(name):
    family = FAMILIES[name]
    tokens = family.tokenizer().encode(family.thinking("Hm.") + family.call)
    assert family.renderer().parse_response(tokens) == (calling(reasoning_content="Hm."), True)


def test_parse_response_says_why_a_call_is_malformed():
    tokens = GPT_OSS.tokenizer().encode(GPT_OSS.call.replace("}", ""))
    message, _ = GPT_OSS.renderer().parse_response(tokens)
    assert "tool_calls" not in message
    assert "JSON" in message["tool_call_errors"][0]


def test_get_renderer_stops_where_the_generation_config_does(tmp_path):
    tokenizer = new_tokenizer("qwen3", ["<|endoftext|>"])
    tokenizer.name_or_path = str(tmp_path)
    tokens = tokenizer.encode("5<|endoftext|>")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[-1:]}))
    assert get_renderer(tokenizer).parse_response(tokens) == (assistant("5"), True)


@pytest.mark.parametrize(
    ("name", "ending"), [("gpt_oss", "assistant<|channel|>final<|message|>Verdict: "), ("gemma4", "model\nVerdict: ")]
)
async def test_judges_verdict_is_read_where_its_answer_begins(name, ending):
    renderer = FAMILIES[name].renderer().for_judging()
    prompts = []

    async def sampler(prompt, params):
        prompts.append(renderer.tokenizer.decode(prompt.to_ints()))
        return Completion([0], [0.0], [0], "length", watched=[-1.0, -1.0])

    await LocalModel(1, 0.0, renderer, sampler).choice_probs([QUESTION], ["Verdict: A", "Verdict: B"])
    assert prompts[0].endswith(ending)


async def test_episode_with_a_tool_is_graded_on_its_answer_and_trained_as_one_sequence(project, tmp_path):
    family = GPT_OSS
    tokenizer = family.tokenizer()
    model = save_model(tmp_path / "model", vocab_size=len(tokenizer), max_position_embeddings=4096)
    tokenizer.save_pretrained(model)
    project.write_code(
        'def add(a: int, b: int):\n    "Adds."\n    return f"sum={a + b}"\n'
        'def reward(completion):\n    return float(completion == "5")\n'
    )

    def say(episode, turn, prompt):
        return tokenizer.encode(family.thinking("6?") + (family.answer if "sum=5" in prompt else family.call))

    keys = env_keys('tools=["reward.py:add"]', "sampling.max_turns=3")
    group = await play(project, say, f"model={model}", "group_size=2", *keys)
    assert [(episode.reward, list(episode.ends_sequence)) for episode in group.episodes] == [(1.0, [False, True])] * 2
