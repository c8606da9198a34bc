"""A conversation as a reward model reads it, in training and when it is served."""

from collections.abc import Sequence

import jinja2

from asyncrl.models.control_tokens import ControlTokens
from asyncrl.models.files import PretrainedFiles
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message


class ChatReader:
    def __init__(self, files: PretrainedFiles) -> None:
        self._tokenizer, self._controls = files.tokenizer, ControlTokens(files.tokenizer)
        self._padding = getattr(files.config.get_text_config(), "pad_token_id", None)

    def tokens(self, messages: Sequence[Message]) -> list[int]:
        guarded = [message | {"content": self._controls.guard(message["content"])} for message in messages]
        if not self._tokenizer.chat_template:
            return self._controls.encode("\n\n".join(message["content"] for message in guarded), True)
        try:
            return self._controls.encode(self._tokenizer.apply_chat_template(guarded, tokenize=False))
        except jinja2.TemplateError as error:
            raise ProblemError(f"the reward model's chat template refuses these messages: {error}") from None

    def up_to_its_score(self, tokens: list[int]) -> list[int]:
        """transformers reads a score at the last token that is not the padding, which may also be the end token."""
        end = len(tokens)
        while end > 1 and tokens[end - 1] == self._padding:
            end -= 1
        return tokens[:end]
