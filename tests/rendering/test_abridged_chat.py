"""A long chat's prompts are those that rendering all of it gives, whatever its template remembers."""

import random

import pytest

from asyncrl import Renderer
from asyncrl.rendering.abridged_chat import AbridgedChat
from asyncrl.rendering.conversation import Conversation
from asyncrl.rendering.template import IMAGE_MARKER
from asyncrl.rendering.template_traits import TemplateTraits
from asyncrl.rendering.tool_format import result_message
from asyncrl.types import ModelInput
from benchmarks.harness.tiny import make_tokenizer
from tests.rendering.families import assistant, calling, every_family, user
from tests.rendering.test_reasoning import DECLARED, UNKNOWN_FAMILY
from tests.tiny_vision import noise_image, user_message


def random_turns(seed, count, texts=("Go on.",)):
    """Yields replies, each with the messages after it. They come in runs, so that some kinds first appear late."""
    rng = random.Random(seed)
    calls = 0
    for number in range(count):
        if rng.random() < 0.2:
            calls = rng.choice([0, 0, 1, 2])
        if calls:
            results = [result_message("add", f"{number}.{index}", index) for index in range(calls)]
            yield calling(*[{"a": number, "b": 1}] * calls, reasoning_content=f"Hm, {number}."), results
        else:
            text = rng.choice(texts) if rng.random() < 0.2 else f"Question {number}"
            yield assistant(f"Answer {number}"), [user(text)]


def require_as_whole_chat(renderer, turns):
    history = [user("Begin.")]
    chat = AbridgedChat(renderer, history)
    for reply, messages in turns:
        assert chat.add_turn(reply, messages) == renderer.text_after_reply(history, messages)
        history += [reply, *messages]


@every_family
def test_every_family_is_abridged_and_writes_what_it_does_for_the_whole_chat(family):
    renderer = family.renderer()
    assert not TemplateTraits.of(renderer.template).needs_every_turn
    require_as_whole_chat(renderer, random_turns(0, 60))


def template(each="", prompt="", before=""):
    """Returns ChatML with more before each message's content, and more in the generation prompt."""
    return (
        f"{{% set ns = namespace(n=0, on=false, seen=[]) %}}{before}{{% for m in messages %}}"
        f"<|im_start|>{{{{ m.role }}}}\n{each}{{{{ m.content }}}}<|im_end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{prompt}{{% endif %}}"
    )


COUNT_USERS = "{% if m.role == 'user' %}{% set ns.n = ns.n + 1 %}{% endif %}"
REMEMBERING = {
    "numbers its messages": template("{{ loop.index }}"),
    "numbers the user's turns": template(COUNT_USERS + "{{ ns.n if m.role == 'user' }}"),
    "tells a tool how often the user spoke": template(COUNT_USERS + "{{ ns.n if m.role == 'tool' }}"),
    "alternates": template(COUNT_USERS, "{{ 'odd' if ns.n % 2 }}"),
    "reminds now and then": template(COUNT_USERS, "{{ 'Remember.' if ns.n % 23 == 0 }}"),
    "reminds in every third turn": template(
        "{% if m.role == 'user' %}{% set ns.n = 0 if ns.n == 2 else ns.n + 1 %}{% endif %}", "{{ '!' if ns.n == 2 }}"
    ),
    "hurries a long chat": template(prompt="{{ 'Hurry.' if messages | length > 111 }}"),
    "has a limit in a variable": template(
        prompt="{{ 'Hurry.' if count > most }}", before="{% set most = 111 %}{% set count = messages | length %}"
    ),
    "has a limit in an argument": template(prompt="{{ 'Hurry.' if messages | length > limit }}"),
    "obeys the last switch": template(
        "{% if '/on' in m.content %}{% set ns.on = true %}{% elif '/off' in m.content %}{% set ns.on = false %}"
        "{% endif %}",
        "{{ 'On.' if ns.on }}",
    ),
    "obeys a switch that is in a variable": template(
        "{% if m.content.endswith(switch) %}{% set ns.on = true %}{% endif %}",
        "{{ 'On.' if ns.on }}",
        "{% set switch = '/on' %}",
    ),
    "looks for a whole message": template(
        prompt="{{ 'Seen.' if messages | selectattr('content', 'eq', 'Again') | list }}"
    ),
    "notices a repeat": template(
        "{{ 'Repeat.' if m.role == 'user' and m.content in ns.seen }}{% set ns.seen = ns.seen + [m.content] %}"
    ),
    "refuses a gap": template(
        "{{ raise_exception('gap') if m.content.startswith('Answer') and m.content[-1] | int % 2 != ns.n % 2 }}"
        "{% if m.role == 'assistant' %}{% set ns.n = ns.n + 1 %}{% endif %}"
    ),
}


@pytest.mark.parametrize("source", REMEMBERING.values(), ids=REMEMBERING)
@pytest.mark.parametrize("seed", range(3))
def test_template_that_remembers_earlier_messages_writes_what_it_does_for_the_whole_chat(source, seed):
    renderer = Renderer(make_tokenizer(source), {"limit": 111})
    turns = random_turns(seed, 90, ["Think /on", "Stop /off", "Again", "Once more"])
    require_as_whole_chat(renderer, turns)


def test_images_keep_their_numbers_after_many_turns_without_one():
    numbered = (
        "{% if m.content is not string %}{% set ns.n = ns.n + 1 %}Picture {{ ns.n }}{% endif %}"  # As Qwen-VL can.
    )
    shown = [user(IMAGE_MARKER if number % 7 == 0 else "Go on.") for number in range(100)]
    require_as_whole_chat(Renderer(make_tokenizer(template(numbered))), [(assistant("Yes."), [each]) for each in shown])


def test_conversation_with_images_has_the_tokens_of_the_whole_chat(vision_files):
    renderer = Renderer.of(vision_files())
    conversation = Conversation(renderer)
    messages = [user("Begin.")]
    conversation.add_messages(messages)
    reply = [*renderer.tokenizer.encode("5", add_special_tokens=False), renderer.get_stop_sequences()[0]]
    for number in range(20):
        added = user_message(noise_image(number % 3), "And this?") if number % 4 else user("Go on.")
        conversation.add_reply(reply, False)
        messages += [assistant("5"), added]
        assert conversation.add_messages([added]) == renderer.build_generation_prompt(messages)


@pytest.mark.parametrize("begun", ["", "<muse>", "<muse>" + "Hm. " * 100])
def test_response_template_reads_back_to_the_start_of_the_reply_and_no_further(begun, monkeypatch):
    tokenizer = make_tokenizer(UNKNOWN_FAMILY)
    tokenizer.response_template = DECLARED
    renderer = Renderer(tokenizer)
    prompt = tokenizer.encode("<|im_start|>assistant:<muse>Old." * 500 + "<|im_start|>assistant:" + begun)
    expected = renderer._response_template.split("6?</muse>5", tokenizer.decode(prompt))
    decoded = []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda tokens, **how: decoded.extend(tokens) or decode(tokens, **how))
    split, _ = renderer.split_response(tokenizer.encode("6?</muse>5"), ModelInput.from_ints(prompt))
    assert split == expected
    assert (split.answer == "5") == bool(begun)
    assert len(decoded) < len(prompt) / 10
