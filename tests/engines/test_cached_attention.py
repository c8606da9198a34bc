"""Attention over the KV pool, against one plain softmax for each query."""

import numpy as np
import pytest
import torch

from asyncrl.engines.embedded.cached_attention import Run, cached_attention
from asyncrl.models.attention import Scoring, Window, first_visible
from benchmarks.harness.pretend_gpu import pretend_gpu, usage
from benchmarks.harness.tiny import CPU


def make_runs(prompt_length, reply_lengths, new_tokens):
    """Returns replies to one prompt, in shuffled slots, and the number of slots."""
    slots = np.random.default_rng(0).permutation(prompt_length + sum(reply_lengths))
    prompt, *replies = np.split(slots, np.cumsum([prompt_length, *reply_lengths[:-1]]))
    paths = [[*prompt, *reply] for reply in replies]
    return [Run(path, np.arange(len(path))[-count:]) for path, count in zip(paths, new_tokens, strict=True)], len(slots)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [None, Window(7), Window(8, is_chunked=True)])
@pytest.mark.parametrize("prompt_length", [3, 600])
@pytest.mark.parametrize("scoring", [Scoring(0.3), Scoring(0.3, 2.0), Scoring(0.3, None, torch.arange(4.0))])
def test_each_query_sees_just_its_own_sequence(prompt_length, window, scoring, dtype):
    torch.manual_seed(0)
    runs, slot_count = make_runs(prompt_length, [5, 60, 9, 9, 30, 1, 2, 3, 12, 70], [1, 1, 1, 4, 20, 1, 1, 1, 1, 1])
    queries = torch.randn(32, 4, 8).to(dtype)
    keys, values = torch.randn(2, slot_count, 2, 8).to(dtype)
    actual = cached_attention(runs, window, CPU)(queries, keys, values, scoring)

    places = [(run.path, position) for run in runs for position in run.positions_Q]
    for query, output, (path, position) in zip(queries.float(), actual.float(), places, strict=True):
        seen = path[int(first_visible(np.array(position), window)) : position + 1]
        seen_keys, seen_values = (table[seen].float().repeat_interleave(2, 1) for table in (keys, values))
        scores = torch.einsum("hd,khd->hk", query, seen_keys) * scoring.scale
        if scoring.soft_cap:
            scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
        total = scores.exp().sum(1, keepdim=True) + (0 if scoring.sinks_H is None else scoring.sinks_H.exp()[:, None])
        expected = torch.einsum("hk,khd->hd", scores.exp() / total, seen_values)
        torch.testing.assert_close(output, expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.04)


def test_gpu_reads_little_more_than_each_replys_own_keys_and_makes_the_host_wait_for_nothing():
    lengths = list(range(1000, 8000, 110))
    runs, _ = make_runs(300, lengths, [1] * len(lengths))
    with pretend_gpu() as device:
        usage.clear()
        blocks = cached_attention(runs, None, device).blocks.blocks
        assert not usage.waits
    assert sum(block._keys_B_K.numel() for block in blocks) < 1.25 * sum(len(run.path) for run in runs)
