"""Builds the messages and the tools of a `ChatRequest`, so that the same chat is the same in every API."""

import json
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

from asyncrl.gateway.chat import ApiError, tool_call
from asyncrl.images.messages import MARK
from asyncrl.rendering.tool_calls import call_from_json
from asyncrl.types import Message

# Claude Code begins its system prompt with this line. It is meant for the server, and changes with every request.
_BILLING_HEADER = "x-anthropic-billing-header:"


def message_of(role: str, content: Any) -> Message:
    """Returns a message whose content is given as None, as text, or as the text and image parts of any API."""
    if not isinstance(content, list):
        content = [] if content is None else [content]
    text = ""
    images = []
    for part in content:
        match part:
            case (
                str(piece)
                | {"type": "text" | "input_text" | "output_text", "text": str(piece)}
                | {"type": "refusal", "refusal": str(piece)}
            ):
                if role == "system" and piece.startswith(_BILLING_HEADER):
                    piece = piece.partition("\n")[2]
                follows_text = text and piece and not text.endswith(MARK)
                text += "\n" if follows_text else ""
                text += piece.replace(MARK, "")
            case {"type": "image" | "image_url" | "input_image"}:
                text += MARK
                images.append(_data_url(part))
            case {"type": str(kind)}:
                raise ApiError(f'A content part of the type "{kind:.40}" cannot be read. Send text or an image.')
            case _:
                raise ApiError("A message's content is neither text nor a list of parts.")
    message: Message = {"role": role, "content": text}
    if images:
        message["images"] = images
    return message


def _data_url(part: Message) -> str:
    """Returns an image's data URL. Any other source would have this process read a file or fetch an address."""
    match part:
        case {"source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return f"data:{media_type};base64,{data}"
        case {"image_url": {"url": str(url)} | str(url)} if url.startswith("data:"):
            return url
    raise ApiError("An image must be in the request itself, in base64. None is fetched.")


def parsed_call(call_id: Any, name: Any, arguments: Any) -> Message:
    """Returns an item of `tool_calls` whose arguments are an object, though they may be given as JSON."""
    call = call_from_json({"name": name, "arguments": arguments or {}})
    if call.fault:
        raise ApiError(f"A tool call in the history cannot be read: {call.fault}")
    return tool_call(None if call_id is None else str(call_id), call.name, call.arguments)


def tool_of(name: str, description: Any, parameters: Any) -> Message:
    parameters = parameters or {"type": "object", "properties": {}}
    if not isinstance(parameters, dict):
        raise ApiError(f'The parameters of the tool "{name:.64}" are not a JSON schema.')
    function = {"name": name, "description": str(description or ""), "parameters": parameters}
    return {"type": "function", "function": function}


def unsupported_tool() -> ApiError:
    return ApiError("Only function tools with a name and a JSON schema are supported. The server runs no hosted tool.")


def with_json_asked_for(messages: list[Message], schema: Any) -> list[Message]:
    """Asks for JSON in the system prompt. The learner can account for a prompt, but not for constrained decoding."""
    instruction = "Give your final answer as JSON, with no other text."
    if schema:
        instruction += f" It must fit this schema: {json.dumps(schema, ensure_ascii=False, sort_keys=True)}"
    system = list(takewhile(_is_system, messages))
    return [*system, {"role": "system", "content": instruction}, *messages[len(system) :]]


def normalized(messages: Sequence[Message]) -> list[Message]:
    """Returns the chat with one system message first, one message for each reply, and results in their calls' order."""
    system = list(takewhile(_is_system, messages))
    if len(system) == len(messages):
        raise ApiError("The request has no message besides the system prompt.")
    if any(message.get("images") for message in messages if message["role"] in ("system", "assistant")):
        raise ApiError("Only the user's messages and the tools' results can hold images.")
    system_text = "\n\n".join(message["content"] for message in system if message["content"])
    chat: list[Message] = [{"role": "system", "content": system_text}] if system_text else []
    for role, run in groupby(messages[len(system) :], key=lambda message: message["role"]):
        if role == "tool":
            chat += _in_order_of_calls(list(run), chat[-1].get("tool_calls", []) if chat else [])
        elif role == "assistant":
            chat += _whole_replies(list(run))
        else:
            chat += run
    return chat


def _is_system(message: Message) -> bool:
    return bool(message["role"] == "system")


def _whole_replies(pieces: list[Message]) -> list[Message]:
    """Joins the pieces in which a client sends one reply: its reasoning, its text and each of its calls."""
    replies = pieces[:1]
    for piece in pieces[1:]:
        last = replies[-1]
        if last["content"].strip() and piece["content"].strip():
            replies.append(piece)
            continue
        joined = piece | last | {"content": last["content"] + piece["content"]}
        if "tool_calls" in last and "tool_calls" in piece:
            joined["tool_calls"] = [*last["tool_calls"], *piece["tool_calls"]]
        replies[-1] = joined
    return replies


def _in_order_of_calls(results: list[Message], calls: list[Message]) -> list[Message]:
    """Gives each result its tool's name. Many templates write no ids, so the model knows a result only by its place."""
    places = {call["id"]: place for place, call in enumerate(calls)}
    if len(places) == len(calls) and all(result["tool_call_id"] in places for result in results):
        results = sorted(results, key=lambda result: places[result["tool_call_id"]])
        calls = [calls[places[result["tool_call_id"]]] for result in results]
    named = [result | {"name": call["function"]["name"]} for result, call in zip(results, calls, strict=False)]
    return [*named, *results[len(named) :]]
