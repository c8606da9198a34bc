"""A trainer on several ranks. Rank 0 is an ordinary trainer to its caller, and has the others make each call too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any, TypeVar

import numpy as np

from asyncrl.config.schema import Lora, Optimizer
from asyncrl.images.chunks import ImageChunk, numbered, restored
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.training.backend import BackwardResult
from asyncrl.training.loss import Loss
from asyncrl.training.packing import share_out
from asyncrl.training.rank_group import RankGroup
from asyncrl.training.supervised import CROSS_ENTROPY, SQUARED_ERROR, preference_loss
from asyncrl.training.trainer import Trainer
from asyncrl.types import Datum, Floats, ModelInput
from asyncrl.weights.adapter import Adapter, Attribute

T = TypeVar("T")

_SUPERVISED_LOSSES = {loss.name: loss for loss in (CROSS_ENTROPY, SQUARED_ERROR, preference_loss(None))}
_HELD = 2  # snapshots that each rank keeps: the reference, and a probe's


class DistributedTrainer(Trainer):
    def __init__(
        self,
        team: RankGroup,
        files: ModelFiles,
        lora: Lora,
        dtype: str,
        seed: int,
        pack_tokens: int | None,
        attributes: Sequence[Attribute],
        sharded: bool,
    ) -> None:
        self._ranks, self._held = team, dict[str, Adapter]()
        model, heads = (
            [files.name, files.commit, files.images.arguments, files.fingerprint],
            list(map(astuple, attributes)),
        )
        opening, start = [model, lora.model_dump(), dtype, seed, pack_tokens, heads, sharded], super().__init__
        self._order(
            "open",
            lambda _: opening,
            lambda: start(files, lora, dtype, team.device, seed, pack_tokens, attributes, team, sharded),
        )

    def forward(self, data: Sequence[Datum], weights: Adapter | None = None) -> list[Floats]:
        shares, own = self._shares(data), super().forward
        named = weights and [weights.checksum, None if weights.checksum in self._held else weights.data]
        if weights:
            _hold(self._held, weights.checksum, weights)
        answers = self._order(
            "forward",
            lambda rank: [_plain(data, shares[rank]), named],
            lambda: own([data[n] for n in shares[0]], weights),
        )
        return _in_order(shares, answers)

    def forward_backward(self, data: Sequence[Datum], loss: Loss, denominator: float) -> BackwardResult:
        shares, own = self._shares(data), super().forward_backward
        answers = self._order(
            "forward_backward",
            lambda rank: [_plain(data, shares[rank]), loss.name, loss.options, denominator],
            lambda: vars(own([data[n] for n in shares[0]], loss, denominator)),
        )
        sums = {name: sum(each[name] for each in answers) for name in answers[0].keys() - {"logprobs_D"}}
        return BackwardResult(logprobs_D=_in_order(shares, [each["logprobs_D"] for each in answers]), **sums)

    def optim_step(self, settings: Optimizer, learning_rate: float) -> float:
        own = partial(super().optim_step, settings, learning_rate)
        return float(self._order("optim_step", lambda _: [settings.model_dump(), learning_rate], own)[0])

    def start_from(self, adapter: Adapter) -> None:
        self._order("start_from", lambda _: [adapter.data], partial(super().start_from, adapter))

    def load(self, saved: bytes) -> None:
        self._order("load", lambda _: [saved], partial(super().load, saved))

    def _shares(self, data: Sequence[Datum]) -> list[list[int]]:
        bundles = [d.loss_fn_inputs["bundle"][0] if "bundle" in d.loss_fn_inputs else n for n, d in enumerate(data)]
        return share_out([datum.model_input.to_ints() for datum in data], bundles, self._ranks.size)

    def _order(self, name: str, arguments: Callable[[int], list[Any]], own: Callable[[], Any]) -> list[Any]:
        """Gives each rank's result. After a failure the turn stays taken, since the ranks are out of step."""
        self._ranks.turn.acquire()
        self._ranks.bind_thread()
        for rank in (others := range(1, self._ranks.size)):
            self._ranks.send(rank, [name, *arguments(rank)])
        results = [own(), *map(self._ranks.receive, others)]
        self._ranks.turn.release()
        return results


def dismiss(team: RankGroup) -> None:
    for rank in range(1, team.size):
        team.send(rank, ["dismiss"])


def follow(team: RankGroup, policy_losses: Mapping[str, Loss]) -> None:
    """Until rank 0 dismisses it."""
    losses = {**policy_losses, **_SUPERVISED_LOSSES}
    team.bind_thread()
    trainer, held = None, dict[str, Adapter]()
    while True:
        result: Any = None
        match team.receive(0):
            case ["dismiss"]:
                return
            case ["open", [name, commit, image_args, fingerprint], lora, dtype, seed, pack_tokens, heads, sharded]:
                if (files := ModelFiles(name, commit, image_args)).fingerprint != fingerprint:
                    raise UserError(f'"{name}" here is not the model that rank 0 has. Give each machine the same.')
                attributes, held = [Attribute(*each) for each in heads], {}
                trainer = Trainer(files, Lora(**lora), dtype, team.device, seed, pack_tokens, attributes, team, sharded)
            case ["forward", data, named] if trainer:
                weights = named and _hold(held, named[0], held.get(named[0]) or Adapter(named[1]))
                result = trainer.forward(_data(data), weights)
            case ["forward_backward", data, name, options, denominator] if trainer:
                result = vars(trainer.forward_backward(_data(data), losses[name].given(**options), denominator))
            case ["optim_step", settings, learning_rate] if trainer:
                trainer.optim_step(Optimizer(**settings), learning_rate)
            case ["start_from", weights] if trainer:
                trainer.start_from(Adapter(weights))
            case ["load", saved] if trainer:
                trainer.load(saved)
            case _:
                raise UserError("Rank 0 gave an order that this rank does not know. Install the same asyncrl on each.")
        team.send(0, result)


def _hold(held: dict[str, Adapter], checksum: str, weights: Adapter) -> Adapter:
    """Every rank does the same, so rank 0 knows what the others have."""
    held.pop(checksum, None)
    held[checksum] = weights
    if len(held) > _HELD:
        del held[next(iter(held))]
    return weights


def _plain(data: Sequence[Datum], share: Sequence[int]) -> list[Any]:
    images = dict[ImageChunk, int]()
    sequences = [
        [np.array(numbered(datum.model_input.to_ints(), images)), dict(datum.loss_fn_inputs), datum.temperature]
        for datum in map(data.__getitem__, share)
    ]
    return [sequences, list(map(astuple, images))]


def _data(plain: Sequence[Any]) -> list[Datum]:
    sequences, images = plain[0], [ImageChunk(*each) for each in plain[1]]
    return [Datum(ModelInput.from_ints(restored(tokens.tolist(), images)), *rest) for tokens, *rest in sequences]


def _in_order(shares: Sequence[Sequence[int]], answers: Sequence[Sequence[T]]) -> list[T]:
    found = {
        n: each for share, answer in zip(shares, answers, strict=True) for n, each in zip(share, answer, strict=True)
    }
    return [found[n] for n in range(len(found))]
