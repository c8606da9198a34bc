"""Whatever a client re-serialises, retries or forks, each sampled token is trained once, after its exact prompt."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl.algorithms.sequences import build_sequences
from asyncrl.config.env import Sampling
from asyncrl.envs.agents.record import transitions_of
from asyncrl.gateway.apis.chat_completions import ChatCompletion
from asyncrl.gateway.apis.messages import Messages
from asyncrl.gateway.apis.responses import Response
from asyncrl.gateway.call_tree import CallTree
from asyncrl.gateway.session import AgentSession
from asyncrl.protocol.group import Group
from asyncrl.rendering.renderer import Renderer
from asyncrl.rollout.routes import RouteTrimmer
from asyncrl.rollout.serialization import to_group
from asyncrl.types import Completion, ModelInput, Trajectory, TrajectoryGroup
from benchmarks.harness.tiny import END, make_tokenizer

TOKENIZER = make_tokenizer()
RENDERER = Renderer(TOKENIZER)
SCHEMA = {"type": "object", "properties": {"a": {}, "b": {}}}
CALL = '<tool_call>{"name":"add", "arguments":{"b": 2.0,"a":"é"}}</tool_call>'
REPLIES = ["ab", " ab\n", "", "<think>Hm.</think>er", CALL, f"Wait.\n{CALL}{CALL}", "<tool_call>{"]
SPELT_REPLIES = [[token for character in reply for token in TOKENIZER.encode(character)] for reply in REPLIES]
HARMLESS = ["continue", "retry", "give up and retry"]
FORKING = ["ask again", "ask twice at once", "edit", "go back", "sub-agent", "drop the reply"]


class Policy:
    """Samples replies byte by byte, so a tokenizer would choose other tokens. Each logprob is a serial number."""

    def __init__(self, rng):
        self.rng = rng
        self.contexts = {}  # By each sampled token's serial number: its prompt and reply, and its position.
        self.trimmer = RouteTrimmer()

    async def __call__(self, branch, turn, prompt, stop, max_tokens):
        for _ in range(self.rng.randint(2, 5)):
            await asyncio.sleep(0)
        tokens = list(self.rng.choice(SPELT_REPLIES))
        tokens += self.rng.choice([[END], [END], [200]])  # The last is half of a character, as in a reply that is cut.
        whole = [*prompt.to_ints(), *tokens]
        serials = range(len(self.contexts) + 1, len(self.contexts) + len(tokens) + 1)
        self.contexts |= {serial: (whole, place) for place, serial in enumerate(serials, prompt.length)}
        completion = Completion(tokens, [-float(serial) for serial in serials], [1] * len(tokens), "stop")
        return self.trimmer.trim(branch, prompt, replace(completion, routes=routes_of(whole[:-1])))


def routes_of(tokens):
    """Returns made-up routes, each of which depends on all the tokens up to its own."""
    return (np.cumsum(tokens) % 100).astype(np.int16).reshape(-1, 1, 1)


def reserialised(history, rng):
    """Returns the request for a history, in any API and with any of the changes that clients make."""
    api = rng.choice([as_chat_completion, as_response, as_messages])
    messages = []
    for turn in history:
        if isinstance(turn, str):
            messages.append({"role": "user", "text": rng.choice([turn, f"{turn}\n"])})
            continue
        if not (turn.text or turn.calls) and rng.drops_empty_replies:
            continue
        calls = []
        for call in turn.calls:
            arguments = dict(rng.sample(list(call.arguments.items()), 2)) | rng.choice([{}, {"b": 2}, {"c": None}])
            calls.append((rng.choice([call.id, f"id{rng.random()}"]), call.name, arguments))
        texts = [turn.text, turn.text.strip(), f"<think>{turn.reasoning}</think>\n{turn.text}"]
        text = "" if calls and rng.drops_text_beside_calls else rng.choice(texts)
        messages.append({"role": "assistant", "text": text, "calls": calls})
        results = [{"role": "tool", "id": call[0], "text": f"Result {n}."} for n, call in enumerate(calls)]
        messages += rng.sample(results, len(results))
    return api(messages, rng).to_request({})


def as_chat_completion(messages, rng):
    written = [{"role": rng.choice(["system", "developer"]), "content": "Be brief."}]
    for message in messages:
        content = rng.choice([message["text"] or None, [{"type": "text", "text": message["text"]}]])
        calls = [
            {
                "id": call_id,
                "function": {"name": name, "arguments": json.dumps(arguments, indent=rng.choice([None, 1]))},
            }
            for call_id, name, arguments in message.get("calls", [])
        ]
        fields = {"content": content, "tool_calls": calls, "tool_call_id": message.get("id"), "refusal": None}
        written.append({"role": message["role"], **fields})
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA, "strict": rng.random() < 0.5}}]
    return ChatCompletion(messages=written, tools=tools)


def as_response(messages, rng):
    items = []
    for message in messages:
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["id"], "output": message["text"]})
            continue
        if message["role"] == "assistant" and rng.random() < 0.5:
            items.append({"type": "reasoning", "summary": []})
        items.append({"role": message["role"], "content": [{"type": "output_text", "text": message["text"]}]})
        for call_id, name, arguments in message.get("calls", []):
            items.append(
                {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
            )
    tools = [{"type": "function", "name": "add", "parameters": SCHEMA}]
    return Response(input=items, instructions="Be brief.", tools=tools)


def as_messages(messages, rng):
    written = []
    for message in messages:
        blocks = [{"type": "text", "text": message["text"], "cache_control": {"type": "ephemeral"}}]
        if message["role"] == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": message["id"], "content": blocks}]
        for call_id, name, arguments in message.get("calls", []):
            blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
        written.append({"role": "assistant" if message["role"] == "assistant" else "user", "content": blocks})
    system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {rng.random()}", "Be brief.")]
    return Messages(messages=written, system=system, tools=[{"name": "add", "input_schema": SCHEMA}])


async def act(session, history, action, rng):
    """Does one thing that an agent or its client may do. Returns the history with which the agent goes on."""
    # This is fixed within an action, because a retry that brought the text back would ask for another prompt.
    rng.drops_text_beside_calls = rng.random() < 0.5
    if action == "edit":
        history = [f"Summary {rng.random()}", *history[1:]]
    if action == "go back":
        history = history[: rng.randrange(1, len(history) + 1, 2)]
    if action == "sub-agent":
        await session.reply(reserialised(["Another task."], rng))
    if action == "ask twice at once":
        await asyncio.gather(*(session.reply(reserialised(history, rng)) for _ in range(2)))
    if action == "give up and retry":
        attempt = asyncio.create_task(session.reply(reserialised(history, rng)))
        await asyncio.sleep(0)
        attempt.cancel()
        for _ in range(rng.randint(1, 10)):
            await asyncio.sleep(0)
    reply = await session.reply(reserialised(history, rng))
    if action == "retry":
        assert await session.reply(replace(reserialised(history, rng), is_retry=True)) == reply
    if action == "ask again":
        reply = rng.choice([reply, await session.reply(reserialised(history, rng))])
    if action == "drop the reply":
        return [*history[:-1], "That was wrong."]
    return [*history, reply, "Go on."]


async def play(actions, rng):
    """Returns the policy, and the sequences that the learner builds from a group of two such episodes."""
    policy = Policy(rng)
    rng.drops_empty_replies = rng.random() < 0.5
    trajectories = []
    for _ in range(2):
        policy.trimmer = RouteTrimmer()
        session = AgentSession(CallTree(RENDERER), policy, Sampling(max_tokens=999), 10**6, lambda warning: None)
        history = ["Begin."]
        for action in actions:
            history = await act(session, history, action, rng)
        await session.close()
        trajectories.append(Trajectory(transitions_of(session.tree), ModelInput()))
    group = to_group(TrajectoryGroup(trajectories, [0.0, 1.0], [{}, {}]), ["", ""], [], 1.0, TOKENIZER.decode)
    received = Group.model_validate(group.model_dump())
    return policy, received, build_sequences(received, [1.0, 1.0])


@settings(max_examples=50, deadline=None)
@given(st.lists(st.sampled_from(HARMLESS + FORKING), min_size=1, max_size=8), st.integers())
def test_each_sampled_token_is_trained_once_after_the_tokens_that_it_was_sampled_from(actions, seed):
    policy, _, sequences = asyncio.run(play(actions, random.Random(seed)))
    trained = Counter()
    for sequence in sequences:
        inputs = sequence.datum.loss_fn_inputs
        tokens = sequence.datum.model_input.to_ints()
        assert np.array_equal(sequence.datum.routes, routes_of(tokens))
        for position in np.flatnonzero(inputs["mask"]):
            serial = -int(inputs["logprobs"][position])
            trained[serial] += 1
            whole, place = policy.contexts[serial]
            assert (tokens[: position + 1], inputs["target_tokens"][position]) == (whole[:place], whole[place])
    assert trained == Counter(policy.contexts.keys())


@settings(max_examples=50, deadline=None)
@given(st.lists(st.sampled_from(HARMLESS), min_size=1, max_size=8), st.integers())
def test_history_that_is_only_reserialised_or_retried_is_one_sequence(actions, seed):
    _, group, sequences = asyncio.run(play(actions, random.Random(seed)))
    assert [len(episode.turns) for episode in group.episodes] == [len(actions)] * 2
    assert len(sequences) == 2
