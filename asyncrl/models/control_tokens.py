"""Keeping text from being read as the tokens that give a conversation its structure."""

import re
import secrets
from collections.abc import Collection
from typing import Any

_BREAK = f"BREAK{secrets.token_hex(8)}"


class ControlTokens:
    """The special tokens, and the other added tokens that the template writes: DeepSeek's roles are not special."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, template = tokenizer, str(tokenizer.chat_template or "")
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        names = [token.content for token in added if token.special or token.content in template]
        self._starts = re.compile(f"(?=({'|'.join(map(re.escape, names)) or '(?!)'})).", re.DOTALL)

    def guard(self, text: str, allowed: Collection[str] = ()) -> str:
        """Marks a break after the first character of each, which passes through a template and `encode` removes."""
        text = text.encode(errors="replace").decode()  # a tokenizer refuses half a surrogate pair
        return self._starts.sub(lambda match: match[0] + _BREAK * (match[1] not in allowed), text)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        first, *rest = text.split(_BREAK)
        tokens: list[int] = self._tokenizer.encode(first, add_special_tokens=add_special_tokens)
        return tokens + [token for piece in rest for token in self._tokenizer.encode(piece, add_special_tokens=False)]
