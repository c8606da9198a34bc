"""Reads gpt-oss's harmony format, in which one reply is several messages, each on a channel.

<|end|> closes a message, and the reply goes on. <|return|> ends the reply after an answer, and <|call|> after a call.
"""

import re
from dataclasses import dataclass

CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END_OF_MESSAGE = "<|end|>"

_BOUNDARY = re.compile(r"<\|(?:start|end|call|return)\|>")
_OPENING = re.compile(r"\s*+(?:<\|start\|>assistant)?\s*(?:to=[^\s<]+\s*)?<\|channel\|>")


@dataclass(frozen=True)
class HarmonyMessage:
    """One message of a reply. `source` is its whole text, with the header."""

    channel: str
    recipient: str
    body: str
    source: str

    @property
    def is_call(self) -> bool:
        """Whether it calls a tool. A call on the analysis channel is part of the reasoning, and does not count."""
        return self.recipient not in ("", "assistant") and self.channel != "analysis"

    @property
    def is_answer(self) -> bool:
        return self.channel == "final" and not self.is_call


def begins_with_header(text: str) -> bool:
    return _OPENING.match(text) is not None


def parse_messages(text: str) -> list[HarmonyMessage]:
    """Returns a reply's messages. One that was cut off in its header is left out."""
    messages = []
    for source in _BOUNDARY.split(text):
        header, separator, body = source.partition(MESSAGE)
        if not separator:
            continue
        channel = re.search(r"<\|channel\|>\s*(\w+)", header)
        recipient = re.search(r"\bto=([^\s<]+)", header)  # It may come before or after the channel.
        body, _, _ = body.partition(CHANNEL)  # What follows a stray header is not on this channel.
        messages.append(HarmonyMessage(channel[1] if channel else "", recipient[1] if recipient else "", body, source))
    return messages
