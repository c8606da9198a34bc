"""Turns Tinker's `train_mlp` and `train_attn` into the names of `lora.targets`."""

import re

from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import EXPERTS, AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import short_name
from asyncrl.runtime.errors import UserError

_MLP_PATH = re.compile(r"mlp|feed_forward|moe|expert|\.(up_proj|down_proj|fc\d\w*)$")


def chosen_targets(files: ModelFiles, lora: Lora, *, train_mlp: bool, train_attn: bool) -> list[str]:
    """Returns those of the targets of `lora` that the flags keep. A recurrent layer counts as attention."""
    spec = AdapterSpec(files, lora)
    if train_mlp and train_attn:
        return spec.targets
    in_mlp = {short_name(path) for path in spec.layers if _MLP_PATH.search(path)} | {EXPERTS}
    elsewhere = {short_name(path) for path in spec.layers if not _MLP_PATH.search(path)}
    kept = (in_mlp if train_mlp else set()) | (elsewhere if train_attn else set())
    targets = [target for target in spec.targets if target in kept]
    if not targets:
        raise UserError("That leaves nothing to train: the output layer gets no adapter. Set train_mlp and train_attn.")
    if both := in_mlp & elsewhere:
        raise UserError(f'This model has a "{min(both)}" in its attention and its MLP. Set train_mlp and train_attn.')
    return targets
