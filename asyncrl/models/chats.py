"""Tokenises a conversation for a reward model, in the same way when it is trained and when it is served."""

from collections.abc import Sequence

import jinja2

from asyncrl.models.control_tokens import ControlTokens
from asyncrl.models.files import PretrainedFiles
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message


class ChatTokenizer:
    def __init__(self, files: PretrainedFiles) -> None:
        self._tokenizer = files.tokenizer
        self._control_tokens = ControlTokens(files.tokenizer)
        self._pad_token = getattr(files.config.get_text_config(), "pad_token_id", None)

    def tokens(self, messages: Sequence[Message]) -> list[int]:
        """Returns the conversation's tokens. Without a chat template, a blank line parts the messages."""
        guarded = [message | {"content": self._control_tokens.guard(message["content"])} for message in messages]
        if not self._tokenizer.chat_template:
            text = "\n\n".join(message["content"] for message in guarded)
            return self._control_tokens.encode(text, add_special_tokens=True)
        try:
            text = self._tokenizer.apply_chat_template(guarded, tokenize=False)
        except jinja2.TemplateError as error:
            raise ProblemError(f"the reward model's chat template refuses these messages: {error}") from None
        return self._control_tokens.encode(text)

    def without_trailing_padding(self, tokens: list[int]) -> list[int]:
        """Cuts the tokens where transformers reads the score. The pad token may also be the end token."""
        end = len(tokens)
        while end > 1 and tokens[end - 1] == self._pad_token:
            end -= 1
        return tokens[:end]
