"""Plans how the new tokens of a step attend to the KV pool.

Usually each sequence is a row of its own, which reads only that sequence's keys. Rows of a similar length are batched,
and their mask is made on the device. On a CPU, sequences that consist mostly of a common prompt share a row instead, so
that the prompt is read once.

Shape suffixes: Q is the queries, K the keys that they read, and B the rows of a block.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.attention import (
    GPU_MASK_ALIGNMENT,
    Attention,
    Block,
    Blocks,
    Scoring,
    Window,
    first_visible,
)
from asyncrl.models.device import upload
from asyncrl.types import Indices

_RUNS_PER_SHARED_ROW = 8
_MAX_SHARED_ROW_SHARE = 0.25  # A shared row may have at most this share of the keys that separate rows would.

# A row is padded to the longest of its block, by at most a fifth of that plus what costs less than another call.
_MIN_ROW_SHARE = 0.8
_CPU_FREE_PADDING = 16
_GPU_FREE_PADDING = 256
# A block's keys are copied out of the pool. On a CPU the copy should stay in the processor's cache.
_CPU_BLOCK_KEYS = 1 << 13
GPU_BLOCK_KEYS = 1 << 17


class Run(NamedTuple):
    """The queries of one sequence, whose tokens are in the slots `path`. Their positions ascend."""

    path: Sequence[int]
    positions_Q: Indices


class _Span(NamedTuple):
    """A run with what it sees: the slots from position `start` on, and each query's first and last one among those."""

    queries: range
    start: int
    slots_K: Indices
    first_Q: Indices
    last_Q: Indices


@dataclass(frozen=True)
class _Reordered:
    """An `Attention` whose blocks take the queries in another order."""

    blocks: Blocks
    order_Q: Tensor
    inverse_Q: Tensor

    def __call__(self, queries_Q_H_D: Tensor, keys_K_G_D: Tensor, values_K_G_D: Tensor, scoring: Scoring) -> Tensor:
        outputs = self.blocks(queries_Q_H_D.index_select(0, self.order_Q), keys_K_G_D, values_K_G_D, scoring)
        return outputs.index_select(0, self.inverse_Q)


def cached_attention(runs: Sequence[Run], window: Window | None, device: torch.device) -> Attention:
    """Returns the attention of a pass whose queries are those of the runs, end to end."""
    bounds = accumulate((len(run.positions_Q) for run in runs), initial=0)
    spans = [_span(run, range(*bound), window) for run, bound in zip(runs, pairwise(bounds), strict=True)]
    blocks = []
    ordered = []
    separate = []
    for start in range(0, len(spans), _RUNS_PER_SHARED_ROW):
        neighbours = spans[start : start + _RUNS_PER_SHARED_ROW]
        # Sequences of other adapters stay out of a shared row: if one has diverged, no mask would hide its NaNs.
        has_one_root = len({run.path[0] for run in runs[start : start + _RUNS_PER_SHARED_ROW]}) == 1
        if device.type == "cpu" and has_one_root and _is_mostly_shared(neighbours):
            blocks.append(_shared_row(neighbours))
            ordered += neighbours
        else:
            separate += neighbours
    for batch in _similar_spans(separate, device):
        blocks.append(_separate_rows(batch, device))
        ordered += batch

    order_Q = np.concatenate([span.queries for span in ordered])
    if (np.diff(order_Q) == 1).all():
        return Blocks(blocks)
    return _Reordered(Blocks(blocks), upload(order_Q, device), upload(np.argsort(order_Q), device))


def _span(run: Run, queries: range, window: Window | None) -> _Span:
    first_Q = first_visible(run.positions_Q, window)
    start = int(first_Q[0])
    slots_K = np.asarray(run.path[start : run.positions_Q[-1] + 1])
    return _Span(queries, start, slots_K, first_Q - start, run.positions_Q - start)


def _is_mostly_shared(spans: Sequence[_Span]) -> bool:
    total = sum(len(span.slots_K) for span in spans)
    shared = sum(_common_keys(before, after) for before, after in pairwise(spans))
    return total - shared <= _MAX_SHARED_ROW_SHARE * total


def _common_keys(one: _Span, other: _Span) -> int:
    """Counts the slots that two spans share. In a tree, paths that have parted never meet again."""
    start = max(one.start, other.start)
    slots = one.slots_K[start - one.start :]
    other_slots = other.slots_K[start - other.start :]
    return bisect_left(range(min(len(slots), len(other_slots))), True, key=lambda at: slots[at] != other_slots[at])


def _shared_row(spans: Sequence[_Span]) -> Block:
    """Returns a block of one row, on the CPU. Its keys are the slots that any of the spans sees, each read once."""
    slots_K = np.unique(np.concatenate([span.slots_K for span in spans]))
    visible = []
    for span in spans:
        place_K = np.full(len(slots_K), -1)  # Where each key is within the span.
        place_K[np.searchsorted(slots_K, span.slots_K)] = np.arange(len(span.slots_K))
        visible.append((span.first_Q[:, None] <= place_K) & (place_K <= span.last_Q[:, None]))
    return Block(torch.from_numpy(slots_K[None]), torch.from_numpy(np.concatenate(visible)[None]))


def _similar_spans(spans: Sequence[_Span], device: torch.device) -> Iterator[list[_Span]]:
    """Yields the spans in batches, longest first. Those of a batch have as many queries, and nearly as many keys."""
    free_padding = _CPU_FREE_PADDING if device.type == "cpu" else _GPU_FREE_PADDING
    max_keys = _CPU_BLOCK_KEYS if device.type == "cpu" else GPU_BLOCK_KEYS

    def fits(span: _Span, batch: list[_Span]) -> bool:
        width = len(batch[0].slots_K)
        is_similar = len(span.slots_K) + free_padding >= _MIN_ROW_SHARE * width
        return is_similar and len(span.queries) == len(batch[0].queries) and (len(batch) + 1) * width <= max_keys

    batch: list[_Span] = []
    for span in sorted(spans, key=lambda span: (len(span.queries), -len(span.slots_K))):
        if batch and not fits(span, batch):
            yield batch
            batch = []
        batch.append(span)
    if batch:
        yield batch


def _separate_rows(spans: Sequence[_Span], device: torch.device) -> Block:
    """Returns a block with a row for each span. The first span is the longest."""
    width = len(spans[0].slots_K)
    if device.type != "cpu":
        width += -width % GPU_MASK_ALIGNMENT
    slots_B_K = np.empty((len(spans), width), np.int32)
    for slots_K, span in zip(slots_B_K, spans, strict=True):
        slots_K[: len(span.slots_K)] = span.slots_K
        slots_K[len(span.slots_K) :] = span.slots_K[-1]  # An unused slot could hold NaN, which no mask hides.
    first_B_Q, last_B_Q = upload([[span.first_Q for span in spans], [span.last_Q for span in spans]], device)
    columns_K = torch.arange(width, device=device)
    visible_B_Q_K = (first_B_Q[:, :, None] <= columns_K) & (columns_K <= last_B_Q[:, :, None])
    return Block(upload(slots_B_K, device), visible_B_Q_K)
