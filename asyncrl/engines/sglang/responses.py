"""Reads tokens and logprobs from the answers of /generate.

An answer that lacks any of them raises `Unavailable`, so the request is retried and nothing is trained on a guess.
SGLang gives each logprob as a list that starts with the logprob and the token id.
"""

import math
from typing import Any

from asyncrl.engines.sglang.client import Unavailable


def sampled_tokens(answer: dict[str, Any]) -> list[tuple[int, float]]:
    """Returns each token that was sampled, with its logprob."""
    meta_info = answer["meta_info"]
    entries = meta_info.get("output_token_logprobs") or []
    sampled = [(token, logprob) for logprob, token, *_ in entries]
    if not sampled or [token for token, _ in sampled] != answer["output_ids"]:
        raise Unavailable(f"a reply came without its tokens or logprobs ({meta_info.get('finish_reason')})")
    if not all(logprob is not None and math.isfinite(logprob) for _, logprob in sampled):
        raise Unavailable("a reply's logprobs are not finite")
    return sampled


def watched_logprobs(answer: dict[str, Any], watched: list[int]) -> list[float]:
    """Returns the logprob that each watched token had at the completion's first position."""
    positions = answer["meta_info"].get("output_token_ids_logprobs")
    entries = positions[0] if positions else []
    if [token for logprob, token, *_ in entries if logprob is not None] != watched:
        raise Unavailable("a reply came without the logprobs that were asked for")
    return [logprob for logprob, *_ in entries]


def prompt_logprobs(answer: dict[str, Any], prompt: list[int]) -> list[float]:
    """Returns the logprob of each token of the prompt but the first. An image's token may get 0."""
    entries = (answer["meta_info"].get("input_token_logprobs") or [])[1:]
    missing = Unavailable("a prompt came back without its logprobs")
    if len(entries) != len(prompt) - 1:
        raise missing
    for (logprob, token, *_), sent_token in zip(entries, prompt[1:], strict=True):
        is_text = sent_token >= 0
        if is_text and (logprob is None or token != sent_token):
            raise missing
    return [logprob or 0.0 for logprob, *_ in entries]
