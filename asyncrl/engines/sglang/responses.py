"""Reads tokens and logprobs from the answers of /generate.

An answer that lacks any of them raises `Unavailable`, so the request is retried and nothing is trained on a guess.
SGLang gives each logprob as a list that starts with the logprob and the token id.
"""

import math
from typing import Any

import numpy as np

from asyncrl.engines import PromptAlternatives
from asyncrl.engines.generation import SampledToken
from asyncrl.engines.sglang.client import Unavailable
from asyncrl.runtime.errors import UserError


def sampled_tokens(answer: dict[str, Any]) -> list[SampledToken]:
    """Returns each token that was sampled, with its logprob."""
    meta_info = answer["meta_info"]
    entries = meta_info.get("output_token_logprobs") or []
    sampled = [(token, logprob) for logprob, token, *_ in entries]
    if not sampled or [token for token, _ in sampled] != answer["output_ids"]:
        raise Unavailable(f"a reply came without its tokens or logprobs ({meta_info.get('finish_reason')})")
    if not all(logprob is not None and math.isfinite(logprob) for _, logprob in sampled):
        raise Unavailable("a reply's logprobs are not finite")
    return [SampledToken(token, logprob) for token, logprob in sampled]


def with_kept_sets(answer: dict[str, Any], sampled: list[SampledToken]) -> list[SampledToken]:
    """Returns the tokens with their kept sets, and with their logprobs renormalised over those."""
    meta_info = answer["meta_info"]
    if "output_token_sampling_mask" not in meta_info:
        raise UserError("This SGLang does not say which tokens it sampled from. Upgrade it, or remove top_p and top_k.")
    kept_sets = meta_info["output_token_sampling_mask"] or []
    logprobs = meta_info.get("output_token_sampling_logprobs") or []
    if not len(sampled) == len(kept_sets) == len(logprobs):
        raise Unavailable("a reply came without the kept set of each token")
    renormalised = list(map(SampledToken, [each.token for each in sampled], logprobs, kept_sets))
    for token, logprob, kept_set in renormalised:
        if token not in (kept_set or ()) or logprob is None or not math.isfinite(logprob):
            raise Unavailable("a reply has a token that is not in its kept set")
    return renormalised


def watched_logprobs(answer: dict[str, Any], watched: list[int]) -> list[float]:
    """Returns the logprob that each watched token had at the completion's first position."""
    positions = answer["meta_info"].get("output_token_ids_logprobs")
    entries = positions[0] if positions else []
    if [token for logprob, token, *_ in entries if logprob is not None] != watched:
        raise Unavailable("a reply came without the logprobs that were asked for")
    return [logprob for logprob, *_ in entries]


def prompt_logprob_fields(start: int) -> dict[str, Any]:
    """Returns the fields that ask for the prompt's logprobs from index `start` on. What comes before may be cached."""
    return {"sampling_params": {"max_new_tokens": 1}, "return_logprob": True, "logprob_start_len": start - 1}


def is_echo_of(echoed: int, sent: int, vocab_size: int) -> bool:
    """Returns whether a token that SGLang echoed is the one that was sent. It echoes the vocabulary's last as 0."""
    return echoed == sent or (echoed == 0 and sent == vocab_size - 1)


def prompt_logprobs(answer: dict[str, Any], prompt: list[int], vocab_size: int) -> list[float]:
    """Returns the logprob of each token of `prompt` but the first. An image's token may get 0.

    `prompt` begins at the request's `logprob_start_len`.
    """
    entries = (answer["meta_info"].get("input_token_logprobs") or [])[1:]
    missing = Unavailable("a prompt came back without its logprobs")
    if len(entries) != len(prompt) - 1:
        raise missing
    for (logprob, token, *_), sent_token in zip(entries, prompt[1:], strict=True):
        is_text = sent_token >= 0
        if is_text and (logprob is None or not is_echo_of(token, sent_token, vocab_size)):
            raise missing
    return [logprob or 0.0 for logprob, *_ in entries]


def prompt_alternatives(answer: dict[str, Any], positions: int, top_k: int, watched: list[int]) -> PromptAlternatives:
    """Returns the likeliest tokens and the watched tokens' logprobs at each of the prompt's tokens but the first."""
    top_T_K_2 = _entries_by_position(answer, "input_top_logprobs", positions, top_k)
    watched_T_W_2 = _entries_by_position(answer, "input_token_ids_logprobs", positions, len(watched))
    if (watched_T_W_2[..., 1] != watched).any():
        raise Unavailable("a prompt came back with the logprobs of other tokens than were asked for")
    return PromptAlternatives(
        top_tokens_T_K=top_T_K_2[..., 1].astype(np.int32),
        top_logprobs_T_K=top_T_K_2[..., 0].astype(np.float32),
        watched_logprobs_T_W=watched_T_W_2[..., 0].astype(np.float32),
    )


def _entries_by_position(answer: dict[str, Any], field: str, positions: int, width: int) -> np.ndarray:
    """Returns `width` pairs of a logprob and a token for each position."""
    if not positions or not width:
        return np.zeros((positions, width, 2))
    rows = (answer["meta_info"].get(field) or [])[1:]
    if len(rows) != positions or any(len(row or ()) != width for row in rows):
        raise Unavailable(f"a prompt came back without its {field}")
    return np.array([[entry[:2] for entry in row] for row in rows], np.float64)
