"""Computes what a sampling request asks to know of its prompt, in the layout that the SDK reads.

Shape suffixes: T is the prompt's tokens, K the likeliest tokens at a position, and N the entries of a table of targets.
"""

import numpy as np

from asyncrl.client.sampling import SamplingClient, prompt_alternatives
from asyncrl.runtime.errors import UserError
from asyncrl.tinker_server.messages import Sample, TargetTokens
from asyncrl.tinker_server.protobuf import PromptScores
from asyncrl.types import MAX_KEPT_TOKENS, Floats, Ints, ModelInput

_NO_LOGPROB = -99999.0  # With token 0, this is how the SDK knows an empty place among the likeliest tokens.
_MAX_CELLS = 1 << 24


async def score_prompt(client: SamplingClient, prompt: ModelInput, request: Sample, vocab_size: int) -> PromptScores:
    is_scored_T = np.array([token >= 0 for token in prompt.to_ints()], bool)  # An image's tokens are negative.
    is_scored_T[:1] = False
    if request.prompt_logprobs_last_n:
        is_scored_T[: -min(request.prompt_logprobs_last_n, prompt.length)] = False

    logprobs_T = None
    if request.prompt_logprobs:
        logprobs_T = np.array(await client.compute_logprobs_async(prompt), np.float32)  # None becomes NaN.
        logprobs_T[~is_scored_T] = np.nan
    top = None
    if request.topk_prompt_logprobs:
        top = await _likeliest(client, prompt, min(request.topk_prompt_logprobs, vocab_size), is_scored_T)
    targets = None
    if table := request.target_prompt_logprobs:
        targets = (table, await _target_logprobs(client, prompt, table, vocab_size))
    return PromptScores(logprobs_T, top, targets)


async def _likeliest(
    client: SamplingClient, prompt: ModelInput, top_k: int, is_scored_T: np.ndarray
) -> tuple[Ints, Floats]:
    _require_few_cells(prompt, top_k)
    alternatives = await prompt_alternatives(client, prompt, top_k, watched=())
    tokens_T_K = np.pad(alternatives.top_tokens_T_K, ((1, 0), (0, 0)))
    logprobs_T_K = np.pad(alternatives.top_logprobs_T_K, ((1, 0), (0, 0)))
    tokens_T_K[~is_scored_T] = 0
    logprobs_T_K[~is_scored_T] = _NO_LOGPROB
    return tokens_T_K, logprobs_T_K


async def _target_logprobs(client: SamplingClient, prompt: ModelInput, table: TargetTokens, vocab_size: int) -> Floats:
    if table.shape[0] != prompt.length - 1:
        raise UserError(f"target_prompt_logprobs needs {prompt.length - 1} rows: one for each token but the first.")
    rows_N = table.rows
    tokens_N = np.array(table.data, np.int64)
    is_asked_N = tokens_N >= 0
    watched, columns = np.unique(tokens_N[is_asked_N], return_inverse=True)
    if len(watched) > MAX_KEPT_TOKENS or (watched >= vocab_size).any():
        raise UserError(f"target_prompt_logprobs may have {MAX_KEPT_TOKENS} distinct tokens, each below {vocab_size}.")
    _require_few_cells(prompt, len(watched))
    alternatives = await prompt_alternatives(client, prompt, 0, watched.tolist())
    logprobs_N = np.zeros(len(tokens_N), np.float32)
    logprobs_N[is_asked_N] = alternatives.watched_logprobs_T_W[rows_N[is_asked_N], columns]
    return logprobs_N


def _require_few_cells(prompt: ModelInput, width: int) -> None:
    if prompt.length * width > _MAX_CELLS:
        raise UserError(f"That asks for more than {_MAX_CELLS} logprobs. Ask for fewer at each position.")
