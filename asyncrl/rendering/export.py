"""Builds the chat template for an exported model, so that a server offers it tools as its training did."""

import json
from collections.abc import Mapping
from typing import Any

from asyncrl.models.image_reader import ImageReader
from asyncrl.rendering.renderer import Renderer
from asyncrl.rendering.tool_format import EXAMPLE_HEADING, TOOLS_HEADING

# This is `ToolCallFormat.template_inputs` in Jinja. It rewrites `messages` for the model's own template, which follows.
# While it does, every content is text, with `image_mark` for each image. A chat without tools passes through unchanged.
_REWRITE_MESSAGES = r"""
{%- macro asyncrl_json(value) -%}
  {{- value if value is string else value | tojson -}}
{%- endmacro -%}
{%- macro asyncrl_text(content) -%}
  {%- if content is string -%}
    {{- content -}}
  {%- else -%}
    {%- for part in content or [] -%}
      {{- part.text if part.type == "text" else asyncrl.image_mark -}}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}

{%- set chat = namespace(messages=[], lines=[], calls=[], parts=[], uses_tools=tools) -%}
{%- for message in messages if message.role == "tool" or message.tool_calls -%}
  {%- set chat.uses_tools = true -%}
{%- endfor -%}
{%- if chat.uses_tools -%}
  {%- for message in messages -%}
    {%- set text = asyncrl_text(message.content) -%}
    {%- if message.tool_calls -%}
      {%- set chat.lines = [text] if text else [] -%}
      {%- set chat.calls = [] -%}
      {%- for tool_call in message.tool_calls -%}
        {%- set call = tool_call.function or tool_call -%}
        {%- set arguments = call.arguments or {} -%}
        {%- if asyncrl.call_style == "native" -%}
          {%- if asyncrl.arguments_as_text and arguments is not string -%}
            {%- set arguments = arguments | tojson(ensure_ascii=true) -%}
          {%- endif -%}
          {%- set function = {"name": call.name, "arguments": arguments} -%}
          {%- set chat.calls = chat.calls + [dict(tool_call, type="function", function=function)] -%}
        {%- elif asyncrl.call_style == "metadata" -%}
          {%- set written = {"role": "assistant", "metadata": call.name, "content": asyncrl_json(arguments)} -%}
          {%- set chat.calls = chat.calls + [written] -%}
        {%- elif asyncrl.call_style == "pythonic" -%}
          {%- set chat.parts = [] -%}
          {%- for name, value in arguments.items() -%}
            {%- set chat.parts = chat.parts + [name ~ "=" ~ value | tojson] -%}
          {%- endfor -%}
          {%- set chat.calls = chat.calls + [call.name ~ "(" ~ chat.parts | join(", ") ~ ")"] -%}
        {%- else -%}
          {%- set written = '{"name": ' ~ call.name | tojson ~ ', "arguments": ' ~ asyncrl_json(arguments) ~ "}" -%}
          {%- set chat.lines = chat.lines + ["<tool_call>" ~ written ~ "</tool_call>"] -%}
        {%- endif -%}
      {%- endfor -%}
      {%- if asyncrl.call_style == "native" -%}
        {%- set content = text if text and asyncrl.writes_text_before_call else asyncrl.empty_content -%}
        {%- set added = [dict(message, content=content, tool_calls=chat.calls)] -%}
      {%- elif asyncrl.call_style == "metadata" -%}
        {%- set added = ([{"role": "assistant", "content": text}] if text else []) + chat.calls -%}
      {%- elif asyncrl.call_style == "pythonic" -%}
        {%- set written = "<|tool_call_start|>[" ~ chat.calls | join(", ") ~ "]<|tool_call_end|>" -%}
        {%- set added = [{"role": "assistant", "content": text ~ written}] -%}
      {%- else -%}
        {%- set added = [{"role": "assistant", "content": chat.lines | join("\n")}] -%}
      {%- endif -%}
    {%- elif message.role == "tool" and asyncrl.result_role == "user" -%}
      {%- set text = "<tool_response>" ~ text ~ "</tool_response>" -%}
      {%- if not loop.first and loop.previtem.role == "tool" -%}
        {%- set text = chat.messages[-1].content ~ "\n" ~ text -%}
        {%- set chat.messages = chat.messages[:-1] -%}
      {%- endif -%}
      {%- set added = [{"role": "user", "content": text}] -%}
    {%- elif message.role == "tool" -%}
      {%- set added = [dict(message, role=asyncrl.result_role, content=text)] -%}
    {%- else -%}
      {%- set added = [dict(message, content=text)] -%}
    {%- endif -%}
    {%- set chat.messages = chat.messages + added -%}
  {%- endfor -%}

  {%- if tools and not asyncrl.lists_tools -%}
    {%- set chat.lines = [] -%}
    {%- for tool in tools -%}
      {%- set chat.lines = chat.lines + [(tool.function or tool) | tojson] -%}
    {%- endfor -%}
    {%- set description = asyncrl.before_schemas ~ chat.lines | join("\n") ~ asyncrl.after_schemas -%}
    {%- set first = chat.messages[0] -%}
    {%- if first.role == "system" -%}
      {%- set chat.messages = [dict(first, content=first.content ~ "\n\n" ~ description)] + chat.messages[1:] -%}
    {%- elif asyncrl.has_system_role -%}
      {%- set chat.messages = [{"role": "system", "content": description}] + chat.messages -%}
    {%- else -%}
      {%- set chat.messages = [dict(first, content=description ~ "\n\n" ~ first.content)] + chat.messages[1:] -%}
    {%- endif -%}
    {%- set tools = none -%}
  {%- endif -%}

  {%- set as_text = chat.messages -%}
  {%- set chat.messages = [] -%}
  {%- for message in as_text -%}
    {%- set chat.parts = message.content -%}
    {%- if message.content and (asyncrl.needs_content_parts or asyncrl.image_mark in message.content) -%}
      {%- set chat.parts = [] -%}
      {%- for text in message.content.split(asyncrl.image_mark) -%}
        {%- set image = [] if loop.first else [{"type": "image"}] -%}
        {%- set chat.parts = chat.parts + image + ([{"type": "text", "text": text}] if text else []) -%}
      {%- endfor -%}
    {%- endif -%}
    {%- set chat.messages = chat.messages + [dict(message, content=chat.parts)] -%}
  {%- endfor -%}
  {%- set messages = chat.messages -%}
{%- endif %}
"""
_JOIN_MESSAGES = r"""{{- messages | map(attribute="content") | join("\n\n") -}}"""
_IMAGE_MARK = "<asyncrl:image>"


def chat_template_to_export(
    tokenizer: Any, images: ImageReader | None = None, template_args: Mapping[str, Any] | None = None
) -> str | None:
    """Returns a template that renders tools, calls and results as asyncrl does, or None if the model's own does."""
    renderer = Renderer(tokenizer, template_args, images=images)
    tool_format = renderer.tool_format
    if tool_format.call_style == "native" and tool_format.lists_tools:
        return None
    settings = {
        "call_style": tool_format.call_style,
        "result_role": tool_format.result_role,
        "lists_tools": tool_format.lists_tools,
        "has_system_role": tool_format.has_system_role,
        "writes_text_before_call": tool_format.writes_text_before_call,
        "empty_content": tool_format.empty_content,
        "arguments_as_text": tool_format.arguments_as_text,
        "before_schemas": TOOLS_HEADING,
        "after_schemas": EXAMPLE_HEADING + tool_format.example_call,
        "needs_content_parts": renderer.template.needs_content_parts,
        "image_mark": _IMAGE_MARK,
    }
    entries = ", ".join(f'"{name}": {_jinja_literal(value)}' for name, value in settings.items())
    return "{%- set asyncrl = {" + entries + "} -%}" + _REWRITE_MESSAGES + _own_template(tokenizer)


def _own_template(tokenizer: Any) -> str:
    """Returns the model's template. Without one, the messages are joined, inside the tokenizer's special tokens."""
    if tokenizer.chat_template:
        return str(tokenizer.get_chat_template())
    text = tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.encode("a")
    start = whole.index(text[0])
    before = _jinja_literal(tokenizer.decode(whole[:start]))
    after = _jinja_literal(tokenizer.decode(whole[start + len(text) :]))
    return "{{- " + before + " -}}" + _JOIN_MESSAGES + "{{- " + after + " -}}"


def _jinja_literal(value: str | bool | None) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
