"""Making data for the trainer, and checking those that a user made."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from asyncrl.images.chunks import IMAGE_TOKENS_BELOW
from asyncrl.models.files import ModelFiles
from asyncrl.runtime.errors import UserError
from asyncrl.types import Datum, ModelInput, as_model_input


def weighted(tokens: Sequence[int], weights: Sequence[float]) -> Datum:
    """From a whole sequence, and a weight for each of its tokens."""
    shifted = np.array(weights[1:], np.float32)
    inputs = {"target_tokens": np.array(tokens[1:]), "weights": shifted, "mask": shifted != 0}
    return Datum(ModelInput.from_ints(tokens[:-1]), inputs)


def checked(data: Sequence[Any], needed: Collection[str], files: ModelFiles) -> list[Datum]:
    """Copies, each with a mask: its own, or else wherever one of the `needed` inputs is not zero."""
    found = []
    for number, datum in enumerate(data):
        try:
            found.append(_checked(datum, needed, files))
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"Datum {number} is no Datum of a ModelInput and lists of numbers: {error}") from None
        except UserError as error:
            raise UserError(f"Datum {number}: {error}") from None
    return found


def _checked(datum: Any, needed: Collection[str], files: ModelFiles) -> Datum:
    given = Datum(datum.model_input, datum.loss_fn_inputs, getattr(datum, "temperature", 1.0))
    tokens = files.images.measure(as_model_input(given.model_input)).to_ints()
    if len(tokens) > files.context:
        raise UserError(f"it has {len(tokens)} tokens, and the model's context {files.context}. Shorten it.")
    if fault := files.prompt_fault(tokens, files.context + 1):
        raise UserError(fault)
    if not 0 < given.temperature < np.inf:
        raise UserError("its temperature must be above 0.")
    inputs = {}
    for name in ("target_tokens", *needed, *given.loss_fn_inputs.keys() & {"mask"}):
        if name not in given.loss_fn_inputs:
            raise UserError(f'loss_fn_inputs has no "{name}" (found: {", ".join(given.loss_fn_inputs) or "none"}).')
        inputs[name] = values = np.array(given.loss_fn_inputs[name], np.float64)
        if values.shape != (len(tokens),):
            raise UserError(f'"{name}" has the shape {values.shape}. Give one for each of its {len(tokens)} tokens.')
        if not np.isfinite(values).all():
            raise UserError(f'"{name}" holds a number that is not finite.')
    counts = np.any([inputs[name] != 0 for name in needed], axis=0) if needed else np.ones(len(tokens), bool)
    mask, targets = inputs.get("mask", counts) != 0, inputs["target_tokens"].astype(np.int64)
    mask &= targets > IMAGE_TOKENS_BELOW  # an image has no logprob
    if not ((targets >= 0) & (targets < files.vocab_size))[mask].all():
        raise UserError(f"a target token is outside the model's vocabulary of {files.vocab_size}.")
    return Datum(ModelInput.from_ints(tokens), inputs | {"target_tokens": targets, "mask": mask}, given.temperature)
