"""The supervised stages' steps and evaluations. A batch is a list of rows, and a row a list of data."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import scipy.stats
import torch

from asyncrl.config.schema import Optimizer
from asyncrl.stages.plan import Figures
from asyncrl.training.loss import Loss, Scored
from asyncrl.training.scored import as_scored
from asyncrl.training.supervised import CROSS_ENTROPY, SQUARED_ERROR, comparisons, preference_loss
from asyncrl.training.trainer import Trainer
from asyncrl.types import Datum
from asyncrl.weights.adapter import Adapter, Attribute

Batch: TypeAlias = list[list[Datum]]


@dataclass
class SFTObjective:
    """The mean of -logprob over a step's trained tokens. The others differ in their loss and in what they report."""

    optimizer: Optimizer

    @property
    def loss(self) -> Loss:
        return CROSS_ENTROPY

    def step(self, trainer: Trainer, reference: Adapter, batch: Batch, learning_rate: float) -> Figures:
        if not (data := self._data(trainer, reference, batch)):
            return {"loss": None, "grad_norm": None, "computed_tokens": 0, "skipped_updates": 0}
        backward = trainer.forward_backward(data, self.loss, self._size(data))
        norm = trainer.optim_step(self.optimizer, learning_rate)
        figures = {"loss": backward.loss, **self._figures([as_scored(data, backward.logprobs_D)]), "grad_norm": norm}
        return figures | {"computed_tokens": backward.computed_tokens, "skipped_updates": int(not math.isfinite(norm))}

    def evaluate(self, trainer: Trainer, reference: Adapter, batches: Iterator[Batch]) -> Figures:
        scored, size, rows = list[Scored](), 0.0, 0
        for batch in batches:
            if data := self._data(trainer, reference, batch):
                scored.append(as_scored(data, trainer.forward(data)))
                size, rows = size + self._size(data), rows + len(batch)
        loss = sum(self.loss.terms(each).loss.sum().item() for each in scored) / size if size else None
        return {"loss": loss, **self._figures(scored), "problems": rows}

    def _data(self, trainer: Trainer, reference: Adapter, batch: Batch) -> list[Datum]:
        return [datum for row in batch for datum in row if datum.loss_fn_inputs["mask"].any()]

    def _size(self, data: Sequence[Datum]) -> float:
        return float(sum(np.abs(datum.loss_fn_inputs["weights"]).sum() for datum in data))

    def _figures(self, scored: Sequence[Scored]) -> Figures:
        return {}


@dataclass
class Preference(SFTObjective):
    """The mean over rows of Bradley-Terry's loss: on a reward head, or with `beta` as DPO."""

    beta: float | None

    @property
    def loss(self) -> Loss:
        return preference_loss(self.beta)

    def _data(self, trainer: Trainer, reference: Adapter, batch: Batch) -> list[Datum]:
        data = [d.with_inputs(bundle=np.full(d.model_input.length, n)) for n, row in enumerate(batch) for d in row]
        if self.beta is None:
            return data
        return [d.with_inputs(reference=p) for d, p in zip(data, trainer.forward(data, reference), strict=True)]

    def _size(self, data: Sequence[Datum]) -> float:
        return len({datum.loss_fn_inputs["bundle"][0] for datum in data})

    def _figures(self, scored: Sequence[Scored]) -> Figures:
        """Of the comparisons that are no ties. A margin of nothing is half right."""
        margins_C, tied_C, weights_C = map(torch.cat, zip(*(comparisons(t, self.beta) for t in scored), strict=True))
        if tied_C.all():
            return {"margin": None, "accuracy": None}
        margins_C, weights_C = margins_C[~tied_C], weights_C[~tied_C] / weights_C[~tied_C].sum()
        return {"margin": float(weights_C @ margins_C), "accuracy": float(weights_C @ (margins_C.sign() + 1) / 2)}


@dataclass
class Regression(SFTObjective):
    """The mean squared error over a step's ratings, each in standard deviations of its attribute."""

    attributes: Sequence[Attribute]
    labels: set[str]  # the attributes that are only ever good or bad

    @property
    def loss(self) -> Loss:
        return SQUARED_ERROR

    def _data(self, trainer: Trainer, reference: Adapter, batch: Batch) -> list[Datum]:
        data = []
        for datum in (datum for row in batch for datum in row):
            inputs = datum.loss_fn_inputs
            attribute = self.attributes[number := inputs["target_tokens"][-1]]
            ratings = (inputs["ratings"] - attribute.mean) / attribute.spread
            data.append(datum.with_inputs(ratings=ratings, attribute=np.full(len(ratings), number)))
        return data

    def _size(self, data: Sequence[Datum]) -> float:
        return len(data)

    def _figures(self, scored: Sequence[Scored]) -> Figures:
        columns = ([t.p, t.inputs["ratings"], t.inputs["attribute"]] for t in scored)
        said_N, true_N, number_N = (torch.cat(each).double().numpy() for each in zip(*columns, strict=True))
        found: dict[str, dict[str, float]] = {"error": {}, "accuracy": {}}
        for number, attribute in enumerate(self.attributes):
            if (own_N := number_N == number).any():
                said, true = (attribute.mean + attribute.spread * each[own_N] for each in (said_N, true_N))
                found["error"][attribute.name] = float(np.sqrt(np.mean((said - true) ** 2)))
                if attribute.name in self.labels:
                    found["accuracy"][attribute.name] = float(np.mean((said > 0.5) == (true > 0.5)))
                elif len(set(true)) > 1:
                    found["accuracy"][attribute.name] = _concordance(said, true)
        figures: Figures = {name: float(np.mean(list(each.values()))) if each else None for name, each in found.items()}
        if len(self.attributes) > 1:
            figures |= {f"{kind}/{name}": value for kind, each in found.items() for name, value in each.items()}
        return figures


def _concordance(said_N: np.ndarray, true_N: np.ndarray) -> float:
    """Of all pairs whose ratings differ, the share that is put in the right order. Equal outputs are half right."""
    pairs = math.comb(len(true_N), 2)
    differing, told_apart = (
        pairs - sum(math.comb(n, 2) for n in Counter(x.tolist()).values()) for x in (true_N, said_N)
    )
    if not told_apart:
        return 0.5
    lead = scipy.stats.kendalltau(said_N, true_N).statistic * math.sqrt(differing * told_apart)
    return float(1 + lead / differing) / 2
