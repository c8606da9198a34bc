"""The bodies of the gateway's requests. An input's first byte chooses the API."""

import json

from pydantic import ValidationError

from asyncrl.gateway.apis.chat_completions import ChatCompletion
from asyncrl.gateway.apis.messages import Messages
from asyncrl.gateway.apis.responses import Response
from asyncrl.gateway.chat import ApiError, ChatReply, ReplyCall
from benchmarks.fuzz.mutator import Mutator

_SCHEMA = {"type": "object", "properties": {"x": {"type": "string"}}}
_IMAGE = "data:image/png;base64,AAAA"
_CHAT_COMPLETION = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": _IMAGE}]},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"x": "1"}'}}]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
    "stream_options": {"include_usage": True},
    "stop": ["\n"],
    "max_tokens": 5,
    "top_p": 0.5,
    "logit_bias": {},
}
_THOUGHT = {"type": "thinking", "thinking": "Hm."}
_SOURCE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
_MESSAGES = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": [{"type": "image", "source": _SOURCE}]},
        {"role": "assistant", "content": [_THOUGHT, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "2"}]},
        {"role": "assistant", "content": "So"},
    ],
    "tools": [{"name": "f", "description": "Adds.", "input_schema": _SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "output_config": {"format": {"schema": _SCHEMA}},
    "stop_sequences": ["\n"],
    "temperature": 1,
}
_RESPONSE = {
    "instructions": "Be brief.",
    "previous_response_id": "earlier",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"text": "Hm."}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "2"},
    ],
    "tools": [{"type": "function", "name": "f", "parameters": _SCHEMA}],
    "tool_choice": "required",
    "text": {"format": {"type": "json_object"}},
}
_APIS = [ChatCompletion, Messages, Response]
_BODIES = [_CHAT_COMPLETION, _MESSAGES, _RESPONSE]
_REPLY = ChatReply("Yes.", "Hm.", (ReplyCall("c", "f", {"x": "1"}),))
_STORED = {"earlier": [{"role": "user", "content": "Hi"}, _REPLY.as_message()]}
SEEDS = [bytes([index]) + json.dumps(body).encode() for index, body in enumerate(_BODIES)]


def mutate(data: bytes, mutator: Mutator) -> bytes:
    return data[:1] + mutator.change_json(data[1:], _BODIES)


def check(data: bytes) -> None:
    try:
        call = _APIS[data[0] % len(_APIS)].model_validate_json(data[1:])
        call.to_request(_STORED)
    except (ValidationError, ApiError):  # The server answers either with a 400.
        return
    call.chat_to_store(_STORED, _REPLY)
    json.dumps(list(call.events(call.response(_REPLY))))
