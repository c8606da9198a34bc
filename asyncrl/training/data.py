"""Builds data for the trainer, and validates the data that a user built.

Every datum that reaches the trainer has "target_tokens" and a "mask" among its `loss_fn_inputs`. The tokens where
the mask is on are the scored tokens: only they get a logprob and a loss term.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from asyncrl.images.chunks import IMAGE_TOKENS_BELOW
from asyncrl.model_input import as_model_input
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.types import Datum, ModelInput

RANKING_ID = "bundle"
"""The loss input that says which ranking a sequence belongs to. A preference loss compares the sequences of one."""


def weighted_datum(tokens: Sequence[int], weights: Sequence[float]) -> Datum:
    """Returns the next-token datum for a whole sequence, given a loss weight for each of its tokens."""
    target_weights = np.array(weights[1:], np.float32)
    inputs = {"target_tokens": np.array(tokens[1:]), "weights": target_weights, "mask": target_weights != 0}
    return Datum(ModelInput.from_ints(tokens[:-1]), inputs)


def ranking_ids(data: Sequence[Datum]) -> list[int] | None:
    """Returns the ranking that each datum belongs to, or None if these data are not ranked."""
    if not data or RANKING_ID not in data[0].loss_fn_inputs:
        return None
    return [datum.loss_fn_inputs[RANKING_ID][0] for datum in data]


def validate_data(data: Sequence[Any], needed: Collection[str], files: ModelFiles) -> list[Datum]:
    """Returns validated copies of a user's data, which keep only the targets, a mask and the `needed` loss inputs.

    A datum without a mask of its own is scored wherever one of the `needed` inputs is not zero.
    """
    copies = []
    for index, datum in enumerate(data):
        try:
            copies.append(validate_datum(datum, needed, files))
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"Datum {index} is not a Datum of a ModelInput and lists of numbers: {error}") from None
        except UserError as error:
            raise UserError(f"Datum {index}: {error}") from None
    return copies


def validate_datum(original: Any, needed: Collection[str], files: ModelFiles) -> Datum:
    """Returns what `validate_data` does for one datum. Its errors do not say which datum that is."""
    # Tinker's own Datum is accepted too, and it has no temperature.
    datum = Datum(original.model_input, original.loss_fn_inputs, getattr(original, "temperature", 1.0))
    tokens = files.images.measure(as_model_input(datum.model_input)).to_ints()
    if len(tokens) > files.context:
        raise UserError(f"it has {len(tokens)} tokens, and the model's context {files.context}. Shorten it.")
    if fault := files.prompt_error(tokens, files.context + 1):
        raise UserError(fault)
    if not 0 < datum.temperature < np.inf:
        raise UserError("its temperature must be above 0.")

    names = ["target_tokens", *needed]
    if "mask" in datum.loss_fn_inputs:
        names.append("mask")
    inputs: dict[str, np.ndarray] = {name: _read_input(datum, name, len(tokens)) for name in names}

    if "mask" in inputs:
        mask = inputs["mask"] != 0
    elif needed:
        mask = np.any([inputs[name] != 0 for name in needed], axis=0)
    else:
        mask = np.ones(len(tokens), bool)
    targets = inputs["target_tokens"].astype(np.int64)
    mask &= targets > IMAGE_TOKENS_BELOW  # An image's tokens have no logprob.
    in_vocabulary = (targets >= 0) & (targets < files.vocab_size)
    if not in_vocabulary[mask].all():
        raise UserError(f"a target token is outside the model's vocabulary of {files.vocab_size}.")

    inputs["target_tokens"] = targets
    inputs["mask"] = mask
    return Datum(ModelInput.from_ints(tokens), inputs, datum.temperature)


def _read_input(datum: Datum, name: str, length: int) -> np.ndarray:
    """Returns a copy of one loss input, which must hold a finite number for each token."""
    if name not in datum.loss_fn_inputs:
        found = ", ".join(datum.loss_fn_inputs) or "none"
        raise UserError(f'loss_fn_inputs has no "{name}" (found: {found}).')
    values = np.array(datum.loss_fn_inputs[name], np.float64)
    if values.shape != (length,):
        raise UserError(f'"{name}" has the shape {values.shape}. Give one for each of its {length} tokens.')
    if not np.isfinite(values).all():
        raise UserError(f'"{name}" holds a number that is not finite.')
    return values
