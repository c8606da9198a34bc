"""The supervised stages' losses and metrics. A batch is a list of rows, and each row is a list of `Datum`.

A suffix names an array's axis: D is for data, C for comparisons between two replies, and N for ratings.
"""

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
from asyncrl.training.backend import TrainerBackend
from asyncrl.training.data import RANKING_ID
from asyncrl.training.loss import LossFunction, ScoredTokens
from asyncrl.training.scored import to_scored_tokens
from asyncrl.training.supervised import CROSS_ENTROPY, SQUARED_ERROR, compare_pairs, preference_loss
from asyncrl.training.throughput import speed_metrics
from asyncrl.types import Datum
from asyncrl.weights.adapter import Adapter, Attribute

Batch: TypeAlias = list[list[Datum]]


@dataclass
class SFTObjective:
    """The mean negative logprob of a step's trained tokens.

    The other supervised objectives override `loss`, `_prepare`, `_denominator` and `_metrics`.
    """

    optimizer: Optimizer

    @property
    def loss(self) -> LossFunction:
        return CROSS_ENTROPY

    def step(self, trainer: TrainerBackend, reference: Adapter, batch: Batch, learning_rate: float) -> Figures:
        data = self._prepare(trainer, reference, batch)
        if not data:
            return {"loss": None, "grad_norm": None, "computed_tokens": 0, "skipped_updates": 0}
        backward = trainer.forward_backward(data, self.loss, self._denominator(data))
        grad_norm = trainer.optim_step(self.optimizer, learning_rate)
        return {
            "loss": backward.loss,
            **self._metrics([to_scored_tokens(data, backward.logprobs_D)]),
            "grad_norm": grad_norm,
            "computed_tokens": backward.computed_tokens,
            **speed_metrics([backward]),
            "skipped_updates": 0 if math.isfinite(grad_norm) else 1,
        }

    def evaluate(self, trainer: TrainerBackend, reference: Adapter, batches: Iterator[Batch]) -> Figures:
        scored_batches: list[ScoredTokens] = []
        denominator = 0.0
        rows = 0
        for batch in batches:
            if data := self._prepare(trainer, reference, batch):
                scored_batches.append(to_scored_tokens(data, trainer.forward(data)))
                denominator += self._denominator(data)
                rows += len(batch)
        loss = None
        if denominator:
            loss = sum(self.loss.terms(scored).loss.sum().item() for scored in scored_batches) / denominator
        return {"loss": loss, **self._metrics(scored_batches), "problems": rows}

    def _prepare(self, trainer: TrainerBackend, reference: Adapter, batch: Batch) -> list[Datum]:
        """Returns the batch as one list, with every input that the loss needs."""
        return [datum for row in batch for datum in row if datum.loss_fn_inputs["mask"].any()]

    def _denominator(self, data: Sequence[Datum]) -> float:
        """Returns what the summed loss is divided by."""
        return float(sum(np.abs(datum.loss_fn_inputs["weights"]).sum() for datum in data))

    def _metrics(self, scored_batches: Sequence[ScoredTokens]) -> Figures:
        """Returns the metrics other than the loss."""
        return {}


@dataclass
class PreferenceObjective(SFTObjective):
    """The Bradley-Terry loss, averaged over rows. With `beta` it is DPO, and without, it trains a reward head."""

    beta: float | None

    @property
    def loss(self) -> LossFunction:
        return preference_loss(self.beta)

    def _prepare(self, trainer: TrainerBackend, reference: Adapter, batch: Batch) -> list[Datum]:
        data = []
        for row_index, row in enumerate(batch):
            for datum in row:
                ranking_id = np.full(datum.model_input.length, row_index)
                data.append(datum.with_inputs(**{RANKING_ID: ranking_id}))
        if self.beta is None:
            return data
        reference_logprobs_D = trainer.forward(data, reference)
        pairs = zip(data, reference_logprobs_D, strict=True)
        return [datum.with_inputs(reference=logprobs) for datum, logprobs in pairs]

    def _denominator(self, data: Sequence[Datum]) -> float:
        return len({datum.loss_fn_inputs[RANKING_ID][0] for datum in data})

    def _metrics(self, scored_batches: Sequence[ScoredTokens]) -> Figures:
        """Returns the margin and accuracy over the comparisons that are not ties. A margin of 0 is half right."""
        by_batch = [compare_pairs(scored, self.beta) for scored in scored_batches]
        margins_C, tied_C, weights_C = map(torch.cat, zip(*by_batch, strict=True))
        if tied_C.all():
            return {"margin": None, "accuracy": None}
        margins_C = margins_C[~tied_C]
        weights_C = weights_C[~tied_C] / weights_C[~tied_C].sum()
        return {"margin": float(weights_C @ margins_C), "accuracy": float(weights_C @ (margins_C.sign() + 1) / 2)}


@dataclass
class RegressionObjective(SFTObjective):
    """The mean squared error of a step's ratings, each measured in standard deviations of its attribute."""

    attributes: Sequence[Attribute]
    binary_names: set[str]
    """The attributes that are only ever rated 0 or 1."""

    @property
    def loss(self) -> LossFunction:
        return SQUARED_ERROR

    def _prepare(self, trainer: TrainerBackend, reference: Adapter, batch: Batch) -> list[Datum]:
        return [self._standardize(datum) for row in batch for datum in row]

    def _standardize(self, datum: Datum) -> Datum:
        attribute_index = datum.loss_fn_inputs["target_tokens"][-1]
        attribute = self.attributes[attribute_index]
        ratings = (datum.loss_fn_inputs["ratings"] - attribute.mean) / attribute.spread
        return datum.with_inputs(ratings=ratings, attribute=np.full(len(ratings), attribute_index))

    def _denominator(self, data: Sequence[Datum]) -> float:
        return len(data)

    def _metrics(self, scored_batches: Sequence[ScoredTokens]) -> Figures:
        """Returns the root mean squared error and the accuracy, averaged and, if there are several, by attribute."""
        outputs_N = _concatenate([scored.logprobs for scored in scored_batches])
        ratings_N = _concatenate([scored.inputs["ratings"] for scored in scored_batches])
        attribute_index_N = _concatenate([scored.inputs["attribute"] for scored in scored_batches])
        errors = {}
        accuracies = {}
        for index, attribute in enumerate(self.attributes):
            selected_N = attribute_index_N == index
            if not selected_N.any():
                continue
            predicted = attribute.mean + attribute.spread * outputs_N[selected_N]
            true = attribute.mean + attribute.spread * ratings_N[selected_N]
            squared_errors = (predicted - true) ** 2
            errors[attribute.name] = float(np.sqrt(squared_errors.mean()))
            if attribute.name in self.binary_names:
                accuracies[attribute.name] = float(np.mean((predicted > 0.5) == (true > 0.5)))
            elif len(set(true)) > 1:
                accuracies[attribute.name] = _concordance(predicted, true)

        metrics: Figures = {"error": _mean_value(errors), "accuracy": _mean_value(accuracies)}
        if len(self.attributes) > 1:
            metrics |= {f"error/{name}": error for name, error in errors.items()}
            metrics |= {f"accuracy/{name}": accuracy for name, accuracy in accuracies.items()}
        return metrics


def _concatenate(tensors: list[torch.Tensor]) -> np.ndarray:
    return torch.cat(tensors).double().numpy()


def _mean_value(by_attribute: dict[str, float]) -> float | None:
    values = list(by_attribute.values())
    return float(np.mean(values)) if values else None


def _concordance(predicted_N: np.ndarray, true_N: np.ndarray) -> float:
    """Returns the share of differently rated pairs that are predicted in order. A predicted tie counts as half."""
    untied_true = _count_untied_pairs(true_N)
    untied_predicted = _count_untied_pairs(predicted_N)
    if not untied_predicted:
        return 0.5
    # Kendall's tau-b gives this without a loop over all pairs.
    tau = scipy.stats.kendalltau(predicted_N, true_N).statistic
    concordant_minus_discordant = tau * math.sqrt(untied_true * untied_predicted)
    return float(1 + concordant_minus_discordant / untied_true) / 2


def _count_untied_pairs(values_N: np.ndarray) -> int:
    tied = sum(math.comb(count, 2) for count in Counter(values_N.tolist()).values())
    return math.comb(len(values_N), 2) - tied
