"""Data-parallel training on several ranks, behind the interface of a single trainer.

Rank 0 holds a `DistributedTrainer`, and every other rank runs `serve_requests`. Each rank has a local `Trainer`.
Rank 0 sends each call to the others with their part of the data, makes the call itself, and merges the replies.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from statistics import fmean
from typing import Any, TypeAlias, TypeVar

import numpy as np

from asyncrl.config.schema import Lora, Optimizer
from asyncrl.images.chunks import ImageChunk, restored, with_image_indices
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.training.backend import BackwardResult
from asyncrl.training.data import ranking_ids
from asyncrl.training.loss import LossFunction
from asyncrl.training.packing import split_among_ranks
from asyncrl.training.rank_group import RankGroup
from asyncrl.training.supervised import CROSS_ENTROPY, SQUARED_ERROR, preference_loss
from asyncrl.training.trainer import Trainer
from asyncrl.types import Datum, Floats, KeptSets, ModelInput
from asyncrl.weights.adapter import Adapter, Attribute

T = TypeVar("T")

Request: TypeAlias = list[Any]
"""The name of a call, followed by its arguments as plain data."""

_SUPERVISED_LOSSES = {loss.name: loss for loss in (CROSS_ENTROPY, SQUARED_ERROR, preference_loss(None))}
_CACHED_SNAPSHOTS = 2  # The reference policy, and the version that a probe checks.


class _SnapshotCache:
    """The snapshots that `forward` used most recently, so that the reference policy is not sent with every call.

    Every rank makes the same calls to its cache, so rank 0's cache tells it what the others hold.
    """

    def __init__(self) -> None:
        self._by_checksum: dict[str, Adapter] = {}

    def get(self, checksum: str) -> Adapter | None:
        return self._by_checksum.get(checksum)

    def put(self, checksum: str, weights: Adapter) -> None:
        self._by_checksum.pop(checksum, None)  # This moves it to the end.
        self._by_checksum[checksum] = weights
        if len(self._by_checksum) > _CACHED_SNAPSHOTS:
            oldest = next(iter(self._by_checksum))
            del self._by_checksum[oldest]


class DistributedTrainer:
    """Rank 0's `MultiAdapterBackend`. It wraps a local `Trainer`, and has the other ranks repeat each call.

    Every rank holds the whole adapter and optimizer, so the calls that only read those stay on rank 0.
    """

    def __init__(
        self,
        rank_group: RankGroup,
        files: ModelFiles,
        lora: Lora,
        dtype: str,
        seed: int,
        pack_tokens: int | None,
        attributes: Sequence[Attribute],
        sharded: bool,
    ) -> None:
        self._rank_group = rank_group
        self._snapshots = _SnapshotCache()

        def open_local_trainer() -> Trainer:
            return Trainer(files, lora, dtype, rank_group.device, seed, pack_tokens, attributes, rank_group, sharded)

        model = [files.name, files.commit, files.images.arguments, files.fingerprint]
        attribute_fields = [astuple(attribute) for attribute in attributes]
        request = ["open", model, lora.model_dump(), dtype, seed, pack_tokens, attribute_fields, sharded]
        self._local = self._broadcast(request, open_local_trainer)

    @property
    def peft_config(self) -> str:
        return self._local.peft_config

    @property
    def target_network(self) -> Adapter | None:
        return self._local.target_network

    @target_network.setter
    def target_network(self, weights: Adapter | None) -> None:
        self._local.target_network = weights

    def forward(self, data: Sequence[Datum], weights: Adapter | None = None) -> list[Floats]:
        return self._forward("forward", data, weights)

    def forward_with_logits(self, data: Sequence[Datum], weights: Adapter) -> list[Floats]:
        return self._forward("forward_with_logits", data, weights)

    def _forward(self, method: str, data: Sequence[Datum], weights: Adapter | None) -> list[Floats]:
        indices_by_rank = self._split(data)
        data_by_rank = _select(data, indices_by_rank)
        snapshot = None
        if weights is not None:
            is_cached = self._snapshots.get(weights.checksum) is not None
            snapshot = [weights.checksum, None if is_cached else weights.data]
            self._snapshots.put(weights.checksum, weights)
        local_logprobs, replies = self._call_all_ranks(
            lambda rank: [method, _encode_data(data_by_rank[rank]), snapshot],
            lambda: getattr(self._local, method)(data_by_rank[0], weights),
        )
        return _in_original_order([local_logprobs, *replies], indices_by_rank)

    def forward_backward(self, data: Sequence[Datum], loss: LossFunction, denominator: float) -> BackwardResult:
        indices_by_rank = self._split(data)
        data_by_rank = _select(data, indices_by_rank)
        local_result, replies = self._call_all_ranks(
            lambda rank: ["forward_backward", _encode_data(data_by_rank[rank]), loss.name, loss.options, denominator],
            lambda: self._local.forward_backward(data_by_rank[0], loss, denominator),
        )
        results = [local_result, *(BackwardResult(**reply) for reply in replies)]
        at_peak = [result.seconds_at_peak for result in results if result.seconds_at_peak is not None]
        return BackwardResult(
            loss=sum(result.loss for result in results),
            logprobs_D=_in_original_order([result.logprobs_D for result in results], indices_by_rank),
            entropy=sum(result.entropy for result in results),
            clipped=sum(result.clipped for result in results),
            computed_tokens=sum(result.computed_tokens for result in results),
            replayed_routes=sum(result.replayed_routes for result in results),
            changed_routes=sum(result.changed_routes for result in results),
            seconds=max(result.seconds for result in results),
            seconds_at_peak=fmean(at_peak) if len(at_peak) == len(results) else None,
            failed_fast_paths=max(result.failed_fast_paths for result in results),
        )

    def optim_step(self, settings: Optimizer, learning_rate: float) -> float:
        request = ["optim_step", settings.model_dump(), learning_rate]
        return self._broadcast(request, lambda: self._local.optim_step(settings, learning_rate))

    def drop_gradients(self) -> None:
        self._broadcast(["drop_gradients"], self._local.drop_gradients)

    def snapshot(self, dtype: str = "float32") -> Adapter:
        return self._local.snapshot(dtype)

    def save(self) -> bytes:
        return self._local.save()

    def load(self, saved: bytes) -> None:
        self._broadcast(["load", saved], lambda: self._local.load(saved))

    def start_from(self, adapter: Adapter) -> None:
        self._broadcast(["start_from", adapter.data], lambda: self._local.start_from(adapter))

    def add_adapter(self, number: int, lora: Lora, seed: int) -> None:
        request = ["add_adapter", number, lora.model_dump(), seed]
        self._broadcast(request, lambda: self._local.add_adapter(number, lora, seed))

    def select_adapter(self, number: int) -> None:
        self._broadcast(["select_adapter", number], lambda: self._local.select_adapter(number))

    def remove_adapter(self, number: int) -> None:
        self._broadcast(["remove_adapter", number], lambda: self._local.remove_adapter(number))

    def _split(self, data: Sequence[Datum]) -> list[list[int]]:
        """Returns the indices of each rank's data."""
        sequences = [datum.model_input.to_ints() for datum in data]
        rankings = ranking_ids(data) or range(len(data))  # Unranked data may be separated anywhere.
        return split_among_ranks(sequences, rankings, self._rank_group.size)

    def _broadcast(self, request: Request, local_call: Callable[[], T]) -> T:
        """Sends one request to all other ranks, and returns rank 0's own result once they have all finished."""
        result, _ = self._call_all_ranks(lambda rank: request, local_call)
        return result

    def _call_all_ranks(
        self, request_for: Callable[[int], Request], local_call: Callable[[], T]
    ) -> tuple[T, list[Any]]:
        """Runs a call on every rank at once. Returns rank 0's result, and the replies of the others in rank order.

        On failure the lock stays held: the ranks are out of sync, and no later collective may start.
        """
        group = self._rank_group
        group.request_lock.acquire()
        group.set_thread_device()
        for rank in range(1, group.size):
            group.send(rank, request_for(rank))
        result = local_call()
        replies = [group.receive(rank) for rank in range(1, group.size)]
        group.request_lock.release()
        return result, replies


def stop_other_ranks(rank_group: RankGroup) -> None:
    """Makes `serve_requests` return on every other rank."""
    for rank in range(1, rank_group.size):
        rank_group.send(rank, ["dismiss"])


def serve_requests(rank_group: RankGroup, policy_losses: Mapping[str, LossFunction]) -> None:
    """Repeats rank 0's calls on a local trainer until `stop_other_ranks`. Every rank but 0 runs this."""
    rank_group.set_thread_device()
    losses = {**policy_losses, **_SUPERVISED_LOSSES}
    trainer: Trainer | None = None
    snapshots = _SnapshotCache()
    while True:
        reply: Any = None
        match rank_group.receive(0):
            case ["dismiss"]:
                return
            case ["open", model, lora, dtype, seed, pack_tokens, attribute_fields, sharded]:
                files = _open_same_model(*model)
                attributes = [Attribute(*fields) for fields in attribute_fields]
                trainer = Trainer(
                    files, Lora(**lora), dtype, rank_group.device, seed, pack_tokens, attributes, rank_group, sharded
                )
                snapshots = _SnapshotCache()
            case ["forward", data, None] if trainer:
                reply = trainer.forward(_decode_data(data))
            case ["forward" | "forward_with_logits" as method, data, [checksum, weights_data]] if trainer:
                weights = snapshots.get(checksum) or Adapter(weights_data)
                snapshots.put(checksum, weights)
                reply = getattr(trainer, method)(_decode_data(data), weights)
            case ["forward_backward", data, loss_name, options, denominator] if trainer:
                loss = losses[loss_name].with_options(**options)
                result = trainer.forward_backward(_decode_data(data), loss, denominator)
                reply = vars(result)
            case ["optim_step", settings, learning_rate] if trainer:
                trainer.optim_step(Optimizer(**settings), learning_rate)
            case ["drop_gradients"] if trainer:
                trainer.drop_gradients()
            case ["load", saved] if trainer:
                trainer.load(saved)
            case ["start_from", weights_data] if trainer:
                trainer.start_from(Adapter(weights_data))
            case ["add_adapter", number, lora, seed] if trainer:
                trainer.add_adapter(number, Lora(**lora), seed)
            case ["select_adapter", number] if trainer:
                trainer.select_adapter(number)
            case ["remove_adapter", number] if trainer:
                trainer.remove_adapter(number)
            case _:
                raise UserError("Rank 0 sent a request that this rank does not know. Install the same asyncrl on each.")
        rank_group.send(0, reply)


def _open_same_model(name: str, commit: str | None, image_args: Mapping[str, Any], fingerprint: str) -> ModelFiles:
    files = ModelFiles(name, commit, image_args)
    if files.fingerprint != fingerprint:
        raise UserError(f'"{name}" here is not the model that rank 0 has. Give each machine the same.')
    return files


def _encode_data(data: Sequence[Datum]) -> list[Any]:
    """Returns the data in a form that `RankGroup.send` takes. An image that occurs several times is sent once."""
    image_numbers: dict[ImageChunk, int] = {}
    sequences = []
    for datum in data:
        tokens = with_image_indices(datum.model_input.to_ints(), image_numbers)
        kept_arrays = astuple(datum.kept_sets) if datum.kept_sets else None
        sequences.append([np.array(tokens), dict(datum.loss_fn_inputs), datum.temperature, datum.routes, kept_arrays])
    image_fields = [astuple(image) for image in image_numbers]
    return [sequences, image_fields]


def _decode_data(encoded: Sequence[Any]) -> list[Datum]:
    sequences, image_fields = encoded
    images = [ImageChunk(*fields) for fields in image_fields]
    data = []
    for numbered_tokens, loss_fn_inputs, temperature, routes, kept_arrays in sequences:
        tokens = restored(numbered_tokens.tolist(), images)
        kept_sets = KeptSets(*kept_arrays) if kept_arrays else None
        data.append(Datum(ModelInput.from_ints(tokens), loss_fn_inputs, temperature, routes, kept_sets))
    return data


def _select(data: Sequence[Datum], indices_by_rank: Sequence[Sequence[int]]) -> list[list[Datum]]:
    return [[data[index] for index in indices] for indices in indices_by_rank]


def _in_original_order(values_by_rank: Sequence[Sequence[T]], indices_by_rank: Sequence[Sequence[int]]) -> list[T]:
    """Undoes `_select`: it returns the ranks' values in the order of the data that they came from."""
    by_index: dict[int, T] = {}
    for indices, values in zip(indices_by_rank, values_by_rank, strict=True):
        by_index.update(zip(indices, values, strict=True))
    return [by_index[index] for index in range(len(by_index))]
