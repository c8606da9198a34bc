"""Turns a conversation from the data into the token sequences and masks that supervised training reads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from asyncrl.data.messages import PREFILL
from asyncrl.runtime.errors import ProblemError
from asyncrl.types import Message, ModelInput, common_prefix

if TYPE_CHECKING:
    from asyncrl.rendering.renderer import Renderer


def build_sft_sequences(
    renderer: "Renderer", messages: Sequence[Message], turns: Sequence[int], whole: bool = False
) -> list[tuple[list[int], list[int]]]:
    """Returns (tokens, mask) pairs that train on the assistant's messages at the indices `turns`.

    Each reply follows the prompt that the template gives it. Where the template rewrites the history, for example
    by dropping earlier reasoning, a new sequence begins. With `whole`, the history stays as it was first written,
    and there is one sequence.
    """
    sequences: list[tuple[list[int], list[int]]] = []
    prompt: list[int] = []
    reply: list[int] = []
    previous_turn = 0
    for turn in turns:
        if turn == 0:
            raise ProblemError("it begins with the assistant's message, which so has no prompt.")
        if whole and sequences:
            history = messages[:previous_turn]
            between = messages[previous_turn + 1 : turn]
            prompt = renderer.continue_prompt(ModelInput.from_ints(prompt), reply, history, between).to_ints()
        else:
            prompt = renderer.build_generation_prompt(messages[:turn]).to_ints()
        reply = renderer.encode_reply(messages[:turn], messages[turn])
        previous_turn = turn

        mask: list[int] = []
        if sequences:
            earlier_tokens, earlier_mask = sequences[-1]
            if prompt[: len(earlier_tokens)] == earlier_tokens:  # This turn extends the last sequence.
                mask = earlier_mask
                sequences.pop()
        given = _prefilled_length(renderer, messages[:turn], messages[turn], reply)
        mask += [0] * (len(prompt) - len(mask) + given) + [1] * (len(reply) - given)
        sequences.append((prompt + reply, mask))
    return sequences


def _prefilled_length(renderer: "Renderer", history: Sequence[Message], message: Message, reply: list[int]) -> int:
    """Returns how many of a reply's first tokens the row's prompt gave."""
    if PREFILL not in message:
        return 0
    given = renderer.encode_reply(history, {"role": "assistant", "content": message[PREFILL]})
    return min(common_prefix(given, reply), len(reply) - 1)
