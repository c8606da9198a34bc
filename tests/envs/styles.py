"""Chat templates that imitate those of four model families, each with a tokenizer that has the family's tokens."""

from dataclasses import dataclass

from benchmarks.harness.tiny import make_tokenizer


def wide(text):
    """Writes "|" and "~" as the wide characters that DeepSeek's tokens have."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "▁")


@dataclass(frozen=True)
class Style:
    """One family's chat template and tokens, and how its models write a tool call."""

    template: str
    special: tuple[str, ...]  # The first of them ends a turn.
    added: tuple[str, ...]  # These tokens are not special.
    call: str  # A call of add(a=2, b=3), as such a model writes it.
    result: str  # What follows that call, if its result is 5.

    def tokenizer(self):
        tokenizer = make_tokenizer(self.template)
        tokenizer.add_special_tokens({"eos_token": self.special[0], "extra_special_tokens": list(self.special[1:])})
        tokenizer.add_tokens(list(self.added))
        return tokenizer


# It knows nothing of tools, and has a system prompt of its own.
SMOLLM2 = Style(
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou help.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content + '<|im_end|>' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ("<|im_end|>", "<|im_start|>"),
    (),
    '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>',
    "\n<|im_start|>user\n<tool_response>5</tool_response><|im_end|>\n<|im_start|>assistant\n",
)
# It keeps reasoning only after the user's last message, and gives results as the user.
QWEN3 = Style(
    "{% set asked = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index %}{% endif %}"
    "{% endfor %}"
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>"
    "{% else %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > asked.last and (loop.last or m.reasoning_content) %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
    ("<|im_end|>", "<|im_start|>"),
    ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>',
    "\n<|im_start|>user\n<tool_response>\n5\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
)
# It opens the thinking itself, but not after a result; drops all reasoning; lists no tools; and its roles are not
# special tokens. It wants a call's arguments as text, and no content beside it.
DEEPSEEK_R1 = Style(
    wide(
        "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
        "{% elif m.role == 'user' %}<|User|>{{ m.content }}"
        "{% elif m.role == 'tool' %}<|tool~output~begin|>{{ m.content }}<|tool~output~end|>"
        "{% else %}{% if loop.previtem.role != 'tool' %}<|Assistant|>{% endif %}"
        "{% if m.content is none %}{% for call in m.tool_calls %}<|tool~call~begin|>function<|tool~sep|>"
        "{{ call.function.name + '\n```json\n' + call.function.arguments }}\n```<|tool~call~end|>{% endfor %}"
        "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}<|end~of~sentence|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|Assistant|><think>\n{% endif %}"
    ),
    (wide("<|end~of~sentence|>"),),
    tuple(
        wide(
            "<|User|> <|Assistant|> <think> </think> <|tool~call~begin|> <|tool~call~end|> <|tool~sep|> "
            "<|tool~output~begin|> <|tool~output~end|>"
        ).split()
    ),
    wide('<|tool~call~begin|>function<|tool~sep|>add\n```json\n{"a": 2, "b": 3}\n```<|tool~call~end|>'),
    wide("<|tool~output~begin|>5<|tool~output~end|>"),
)
# A call is bare JSON, which may end with a token of its own, and a result is quoted.
LLAMA3 = Style(
    "<|begin_of_text|>{% if tools %}<|start_header_id|>system<|end_header_id|>\n\n{{ tools | tojson }}<|eot_id|>"
    "{% endif %}{% for m in messages %}"
    "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
    "{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
    "{{ {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}"
    "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif %}"
    "{{ '<|eom_id|>' if m.tool_calls and builtin_tools else '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
    ("<|eot_id|>", "<|eom_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"),
    (),
    '{"name": "add", "parameters": {"a": 2, "b": 3}}',
    '<|start_header_id|>ipython<|end_header_id|>\n\n"5"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n',
)
STYLES = {"smollm2": SMOLLM2, "qwen3": QWEN3, "deepseek-r1": DEEPSEEK_R1, "llama3": LLAMA3}
