"""Validates the data and the loss of a forward or backward pass, as Tinker's clients give them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from asyncrl.algorithms.losses import LOSSES, RATIO_MASK, make_loss
from asyncrl.config import schema
from asyncrl.config.validation import parameters
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError, suggestion
from asyncrl.training.data import validate_datum
from asyncrl.training.loss import LossFunction
from asyncrl.training.supervised import CROSS_ENTROPY
from asyncrl.types import MAX_KEPT_TOKENS, Datum, Floats, TensorData

Options: TypeAlias = Mapping[str, float | str] | None

# The loss inputs that a datum may have under any loss. Only a loss of whole sequences has a ratio to mask.
_ALWAYS_ACCEPTED_INPUTS = ("target_tokens", "mask", RATIO_MASK)

_UNPUBLISHED_LOSSES = {
    "stable_reinforce": 'Its formula is not published. Set loss_fn to "ppo" or "cispo", which also clip stale samples.',
    "custom": "Pass your function to forward_backward_custom.",
}


@dataclass(frozen=True)
class Batch:
    """Validated data. A datum with K targets at each position has become K data, which share one pass."""

    data: list[Datum]
    loss: LossFunction
    target_counts: list[int | None]
    """For each of the caller's data, its K, or None if its targets have one dimension."""

    def joined(self, values: Sequence[Floats]) -> list[Floats]:
        """Takes an array for each of `data`, and returns one in the shape of the targets for each of the caller's."""
        remaining = iter(values)
        joined = []
        for count in self.target_counts:
            joined.append(next(remaining) if count is None else np.stack([next(remaining) for _ in range(count)], 1))
        return joined

    def split(self, values: Sequence[Floats]) -> list[Floats]:
        """Undoes `joined`."""
        return [column for array in values for column in array.reshape(len(array), -1).T]


def validate_batch(
    data: Sequence[Any], loss_name: str, options: Options, files: ModelFiles, *, for_backward: bool
) -> Batch:
    """Returns the data with the inputs that the loss reads. A backward pass refuses any input that it would ignore."""
    options = dict(options or {})
    temperature = options.pop("temperature", None)
    loss, inputs = _find_loss(loss_name, options)
    if loss.per_sequence and any(RATIO_MASK in getattr(datum, "loss_fn_inputs", ()) for datum in data):
        inputs = (*inputs, RATIO_MASK)
    batch = _validate(data, loss, inputs, files)
    given_inputs = {name for datum in data for name in datum.loss_fn_inputs}
    unread = given_inputs - {*_ALWAYS_ACCEPTED_INPUTS, *inputs}
    if for_backward and unread:
        raise UserError(f'{loss_name} does not read "{min(unread)}". Remove it. A "mask" chooses the tokens.')
    if temperature is None:
        return batch
    if isinstance(temperature, str) or not 0 < temperature < np.inf:
        raise UserError("The temperature in loss_fn_config must be a number above 0.")
    return replace(batch, data=[replace(datum, temperature=temperature) for datum in batch.data])


def validate_custom_batch(data: Sequence[Any], files: ModelFiles) -> Batch:
    """Returns the data for a loss of the user's own, whose backward pass is a cross-entropy."""
    return _validate(data, CROSS_ENTROPY, (), files)


def _validate(data: Sequence[Any], loss: LossFunction, inputs: tuple[str, ...], files: ModelFiles) -> Batch:
    validated = []
    target_counts = []
    for index, datum in enumerate(data):
        try:
            count = _target_count(datum, loss)
            columns = [datum] if count is None else _one_for_each_target(datum, count)
            validated += [_validate_column(column, inputs, files) for column in columns]
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"Datum {index} is not a Datum of a ModelInput and lists of numbers: {error}") from None
        except UserError as error:
            raise UserError(f"Datum {index}: {error}") from None
        target_counts.append(count)
    return Batch(validated, loss, target_counts)


def _validate_column(datum: Any, inputs: tuple[str, ...], files: ModelFiles) -> Datum:
    copy = validate_datum(datum, inputs, files)
    if RATIO_MASK in inputs and copy.loss_fn_inputs[RATIO_MASK][~copy.loss_fn_inputs["mask"]].any():
        raise UserError(f'"{RATIO_MASK}" has a token that "mask" leaves out. Make them agree.')
    return copy


def _target_count(datum: Any, loss: LossFunction) -> int | None:
    """Returns how many targets each position has, or None if the targets do not have two dimensions."""
    targets = TensorData(datum.loss_fn_inputs.get("target_tokens", ()))
    if targets.ndim != 2:
        return None
    if loss is not CROSS_ENTROPY:
        raise UserError(f"{loss.name} takes one target at each position. Only cross_entropy takes several.")
    if not 1 <= targets.shape[1] <= MAX_KEPT_TOKENS:
        raise UserError(f"it has {targets.shape[1]} targets at each position. Give from 1 to {MAX_KEPT_TOKENS}.")
    return int(targets.shape[1])


def _one_for_each_target(original: Any, count: int) -> list[Datum]:
    datum = Datum(original.model_input, original.loss_fn_inputs, getattr(original, "temperature", 1.0))
    shape = datum.loss_fn_inputs["target_tokens"].shape
    tables = {name: values for name, values in datum.loss_fn_inputs.items() if values.shape == shape}
    if "weights" in datum.loss_fn_inputs and "weights" not in tables:
        raise UserError(f'"weights" must have the shape of "target_tokens", which is {shape}.')
    return [datum.with_inputs(**{name: table[:, column] for name, table in tables.items()}) for column in range(count)]


def _find_loss(name: str, options: Options) -> tuple[LossFunction, tuple[str, ...]]:
    """Returns the named loss with its options bound, and the names of the loss inputs that it reads."""
    known = [CROSS_ENTROPY.name, *LOSSES]
    if name not in known:
        advice = _UNPUBLISHED_LOSSES.get(name) or suggestion(name, known)
        raise UserError(f'There is no loss "{name}". {advice}')
    # The [loss] table's own keys, such as kl_coef, are applied by the learner, so here they would have no effect.
    taken = {"temperature", *parameters(LOSSES.get(name, CROSS_ENTROPY).terms)} - {"tokens"}
    if unknown := (options or {}).keys() - taken:
        raise UserError(f'{name} does not take the option "{min(unknown)}". {suggestion(min(unknown), taken)}')
    if name == CROSS_ENTROPY.name:
        return CROSS_ENTROPY, ("weights",)
    settings = schema.Loss.model_validate({"name": name, **(options or {})})
    return make_loss(settings), ("logprobs", "advantages")
